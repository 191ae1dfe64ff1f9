//! Taking the words and literals of Lark from the front of a text.

use std::str::FromStr;

use serde::de::IgnoredAny;

/// The part of a grammar's text that has not been read.
pub(super) struct Scanner<'a> {
    /// It never starts with a blank or a comment, but can start with a line break. After an error, it starts at the fault.
    pub(super) rest: &'a str,
}

/// Returns `text` without the blanks at its start, and without a comment after them.
fn skip_blanks(text: &str) -> &str {
    let text = text.trim_start_matches([' ', '\t', '\r']);
    if text.starts_with('#') || text.starts_with("//") {
        text.trim_start_matches(|character| character != '\n')
    } else {
        text
    }
}

/// Whether a name is of a rule, and not of a terminal.
pub(super) fn is_rule_name(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(|first: char| first.is_ascii_lowercase())
}

/// Returns the text of a string in quotation marks, whose escapes are JSON's and `\xHH`.
pub(super) fn unquote(quoted: &str) -> Result<String, String> {
    let mut json = String::with_capacity(quoted.len());
    let mut is_escaped = false;
    for character in quoted.chars() {
        if is_escaped && character == 'x' {
            json.push_str("u00");
        } else {
            json.push(character);
        }
        is_escaped = !is_escaped && character == '\\';
    }
    serde_json::from_str(&json).map_err(|_| format!("{quoted:.80} is not a valid string"))
}

impl<'a> Scanner<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { rest: skip_blanks(text) }
    }

    /// Takes the next `len` bytes, and the blanks after them.
    fn advance(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = skip_blanks(rest);
        taken
    }

    /// The number of bytes from the offset `start` on that all pass `test`, which only ASCII may pass.
    fn run_len(&self, start: usize, test: impl Fn(u8) -> bool) -> usize {
        self.rest.bytes().skip(start).take_while(|&byte| test(byte)).count()
    }

    /// Takes `symbol` if it comes next, and returns whether it did.
    pub(super) fn take(&mut self, symbol: &str) -> bool {
        let is_next = self.rest.starts_with(symbol);
        if is_next {
            self.advance(symbol.len());
        }
        is_next
    }

    pub(super) fn expect(&mut self, symbol: &str) -> Result<(), String> {
        if self.take(symbol) { Ok(()) } else { Err(format!("expected {symbol}")) }
    }

    pub(super) fn skip_line_breaks(&mut self) {
        while self.take("\n") {}
    }

    /// Takes a `|`, which can also be the start of a later line.
    pub(super) fn take_bar(&mut self) -> bool {
        let before = self.rest;
        self.skip_line_breaks();
        let is_next = self.take("|");
        if !is_next {
            self.rest = before;
        }
        is_next
    }

    /// Takes a `~` that is followed by a count, and so is no negation.
    pub(super) fn take_count_sign(&mut self) -> bool {
        let after = self.rest.strip_prefix('~').map(skip_blanks);
        after.is_some_and(|after| after.starts_with(|it: char| it.is_ascii_digit()))
            && self.take("~")
    }

    /// Takes a name, whose letters are all small for a rule and all capitals for a terminal.
    pub(super) fn name(&mut self) -> Result<&'a str, String> {
        let start = usize::from(self.rest.starts_with('_'));
        let is_letter = match self.rest.as_bytes().get(start) {
            Some(b'a'..=b'z') => u8::is_ascii_lowercase,
            Some(b'A'..=b'Z') => u8::is_ascii_uppercase,
            _ => return Err("expected a name".into()),
        };
        let len = self.run_len(start, |byte| is_letter(&byte) || b"0123456789_-".contains(&byte));
        if self.rest.as_bytes().get(start + len).is_some_and(u8::is_ascii_alphabetic) {
            return Err("a name must be all in small letters, or all in capitals".into());
        }
        Ok(self.advance(start + len))
    }

    /// Takes the name of a grammar, which follows an `@`.
    pub(super) fn grammar_name(&mut self) -> &'a str {
        self.advance(self.run_len(0, |byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)))
    }

    /// Takes a whole number that fits `T`.
    pub(super) fn count<T: FromStr>(&mut self) -> Result<T, String> {
        let len = self.run_len(0, |byte| byte.is_ascii_digit());
        let count = self.rest[..len].parse().map_err(|_| "expected a number that is in range")?;
        self.advance(len);
        Ok(count)
    }

    /// Takes a whole number, which can be hexadecimal after `0x`.
    pub(super) fn bits(&mut self) -> Result<u64, String> {
        if !self.rest.starts_with("0x") && !self.rest.starts_with("0X") {
            return self.count();
        }
        let len = 2 + self.run_len(2, |byte| byte.is_ascii_hexdigit());
        let bits = u64::from_str_radix(&self.rest[2..len], 16).map_err(|_| "expected 64 bits")?;
        self.advance(len);
        Ok(bits)
    }

    /// Takes a literal that is between two of the next byte, and then any of the letters in `flags`.
    pub(super) fn delimited(&mut self, flags: &str) -> Result<&'a str, String> {
        let bytes = self.rest.as_bytes();
        let mut end = 1;
        loop {
            match bytes.get(end) {
                None => return Err("a string or a regex is never closed".into()),
                Some(b'\\') => end += 2,
                Some(&byte) if byte == bytes[0] => break,
                Some(_) => end += 1,
            }
        }
        let flags_len = self.run_len(end + 1, |byte| flags.as_bytes().contains(&byte));
        Ok(self.advance(end + 1 + flags_len))
    }

    /// Takes a string that has no flag, and returns its text.
    pub(super) fn string(&mut self) -> Result<String, String> {
        if !self.rest.starts_with('"') {
            return Err("expected a string".into());
        }
        unquote(self.delimited("")?)
    }

    /// Takes tokens in angle brackets, the first of which comes next.
    pub(super) fn tokens(&mut self) -> Result<&'a str, String> {
        let ends_name = |character: char| character.is_whitespace() || "<>".contains(character);
        match self.rest[1..].find(ends_name) {
            Some(len) if len > 0 && self.rest[1 + len..].starts_with('>') => {
                Ok(self.advance(len + 2))
            }
            _ => Err("expected a token and >".into()),
        }
    }

    /// Takes one JSON value.
    pub(super) fn json(&mut self) -> Result<&'a str, String> {
        let mut values = serde_json::Deserializer::from_str(self.rest).into_iter::<IgnoredAny>();
        match values.next() {
            Some(Ok(_)) => Ok(self.advance(values.byte_offset())),
            Some(Err(error)) => Err(format!("expected JSON ({error})")),
            None => Err("expected JSON".into()),
        }
    }
}
