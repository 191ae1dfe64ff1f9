//! Fixed texts in an output, in which special tokens stand for themselves.

use super::TokenTable;

/// One step of an output: a byte of ordinary text, or a token that is only ever taken whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Symbol {
    Byte(u8),
    Token(u32),
}

impl Symbol {
    pub(crate) fn is_space(self) -> bool {
        matches!(self, Self::Byte(b' ' | b'\t' | b'\n' | b'\r'))
    }
}

/// A fixed run of symbols, which can be searched for one symbol at a time.
///
/// A search keeps only one number: how many of the marker's first symbols the output ends with. This is the method of
/// Knuth, Morris and Pratt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Marker {
    symbols: Vec<Symbol>,
    /// The number of bytes in the text of the symbols up to and including each one.
    ends: Vec<usize>,
    /// For each symbol, the length of the longest shorter start of the marker that also ends at that symbol.
    fallbacks: Vec<usize>,
}

impl Marker {
    /// The marker for `text`, in which the text of each special token has to be that token.
    pub(crate) fn with_special_tokens(text: &str, table: &TokenTable) -> Self {
        let mut marker = Self::default();
        let mut rest = text.as_bytes();
        while let [byte, ..] = *rest {
            let (symbol, len) = match table.special_token_starting(rest) {
                Some(id) => (Symbol::Token(id), table.bytes_of(id).len()),
                None => (Symbol::Byte(byte), 1),
            };
            marker.push(symbol, len);
            rest = &rest[len..];
        }
        marker
    }

    /// The marker for `text`, whichever tokens spell it.
    pub(crate) fn of_bytes(text: &str) -> Self {
        let mut marker = Self::default();
        for byte in text.bytes() {
            marker.push(Symbol::Byte(byte), 1);
        }
        marker
    }

    /// The marker for exactly these tokens. Without a `table` they have no text.
    pub(crate) fn of_tokens(tokens: &[u32], table: Option<&TokenTable>) -> Self {
        let mut marker = Self::default();
        for &id in tokens {
            marker.push(Symbol::Token(id), table.map_or(0, |table| table.bytes_of(id).len()));
        }
        marker
    }

    fn push(&mut self, symbol: Symbol, len: usize) {
        let fallback = self.fallbacks.last().map_or(0, |&matched| self.advance(matched, symbol));
        self.ends.push(self.byte_len(self.len()) + len);
        self.symbols.push(symbol);
        self.fallbacks.push(fallback);
    }

    pub(crate) fn symbols(&self) -> &[Symbol] {
        &self.symbols
    }

    pub(crate) fn len(&self) -> usize {
        self.symbols.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.symbols.is_empty()
    }

    /// The tokens among the marker's symbols.
    pub(crate) fn tokens(&self) -> impl Iterator<Item = u32> {
        self.symbols.iter().filter_map(|symbol| match *symbol {
            Symbol::Token(id) => Some(id),
            Symbol::Byte(_) => None,
        })
    }

    /// The number of bytes in the text of the first `count` symbols.
    pub(crate) fn byte_len(&self, count: usize) -> usize {
        count.checked_sub(1).map_or(0, |last| self.ends[last])
    }

    /// Given that an output ends with `matched` of the marker's first symbols, returns how many it ends with after
    /// `symbol`. The marker has been found when that is all of them.
    pub(crate) fn advance(&self, mut matched: usize, symbol: Symbol) -> usize {
        loop {
            if self.symbols.get(matched) == Some(&symbol) {
                return matched + 1;
            }
            if matched == 0 {
                return 0;
            }
            matched = self.fallbacks[matched - 1];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_finds_the_longest_start_of_the_marker_that_a_text_ends_with() {
        for marker in ["aab", "abab", "aaa", "b"] {
            let search = Marker::of_bytes(marker);
            // Each number stands for a text of eight letters, with a bit for each.
            for bits in 0..1 << 8 {
                let text: String = (0..8).map(|at| ['a', 'b'][bits >> at & 1]).collect();
                let found = text
                    .bytes()
                    .fold(0, |matched, byte| search.advance(matched, Symbol::Byte(byte)));
                let longest = (0..=marker.len()).rfind(|&len| text.ends_with(&marker[..len]));
                assert_eq!(Some(found), longest, "{marker} in {text}");
            }
        }
    }
}
