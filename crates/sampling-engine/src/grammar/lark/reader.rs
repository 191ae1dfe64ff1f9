//! Reading a grammar in Lark into its syntax tree, by recursive descent.

use llguidance::earley::ParamCond;

use super::imports::common_terminal;
use super::scanner::{Scanner, is_rule_name, unquote};
use super::syntax::{Attributes, Author, Document, Ending, Options, Rule, Term};
use crate::grammar::allowance::Allowance;

/// The most brackets and sub-grammars around a term.
const DEEPEST_NESTING: usize = 30;

/// The memory of one term in the tree, with the spare room of its list.
const STEPS_PER_TERM: usize = 2 * size_of::<Term<'_>>();

/// The memory of one definition in the tree, apart from its terms.
const STEPS_PER_DEFINITION: usize = 128;

/// Reads a whole grammar. An error of syntax gives the line and the column of the fault.
pub(in crate::grammar) fn read<'a>(
    text: &'a str,
    author: Author,
    allowance: &Allowance,
) -> Result<Document<'a>, String> {
    let mut reader = LarkReader { scanner: Scanner::new(text), author, allowance };
    let document = reader.document(0).and_then(|document| match reader.scanner.rest {
        "" => Ok(document),
        _ => Err("expected a rule, a terminal or a directive".into()),
    });
    document.map_err(|fault| {
        if author == Author::Library {
            return fault;
        }
        let before = &text[..text.len() - reader.scanner.rest.len()];
        let line = 1 + before.matches('\n').count();
        let column = 1 + before.chars().rev().take_while(|&character| character != '\n').count();
        format!("{fault}, at line {line}, column {column}")
    })
}

/// The `depth` that its methods take is the number of brackets and sub-grammars around what they read.
struct LarkReader<'a, 'b> {
    scanner: Scanner<'a>,
    author: Author,
    allowance: &'b Allowance,
}

/// Returns the only one of `terms`, or else all of them joined by `make`.
fn joined<'a>(mut terms: Vec<Term<'a>>, make: fn(Vec<Term<'a>>) -> Term<'a>) -> Term<'a> {
    if terms.len() == 1 {
        return terms.remove(0);
    }
    terms.shrink_to_fit();
    make(terms)
}

fn define_terminal<'a>(
    document: &mut Document<'a>,
    name: &'a str,
    body: Term<'a>,
) -> Result<(), String> {
    match document.terminals.insert(name, body) {
        Some(_) => Err(format!("{name:.60} is defined twice")),
        None => Ok(()),
    }
}

fn deeper(depth: usize) -> Result<usize, String> {
    if depth == DEEPEST_NESTING {
        return Err(format!("brackets nest past the limit of {DEEPEST_NESTING}"));
    }
    Ok(depth + 1)
}

impl<'a> LarkReader<'a, '_> {
    /// Reads definitions and directives, up to the end of the text or a `}`.
    fn document(&mut self, depth: usize) -> Result<Document<'a>, String> {
        let mut document = Document::default();
        loop {
            self.scanner.skip_line_breaks();
            if self.scanner.rest.is_empty() || self.scanner.rest.starts_with('}') {
                return Ok(document);
            }
            self.allowance.spend(STEPS_PER_DEFINITION)?;
            if self.scanner.take("%ignore") {
                document.ignored.push(self.alternatives(depth)?);
            } else if self.scanner.take("%import") {
                self.import(&mut document)?;
            } else if self.scanner.take("%llguidance") {
                self.options(&mut document.options)?;
            } else if self.scanner.rest.starts_with('%') {
                return Err("only %ignore, %import and %llguidance can start a line".into());
            } else {
                self.definition(&mut document, depth)?;
            }
        }
    }

    /// Reads the JSON after `%llguidance`, and turns on the `options` that it names.
    fn options(&mut self, options: &mut Options) -> Result<(), String> {
        let named: Options = serde_json::from_str(self.scanner.json()?)
            .map_err(|error| format!("the options are invalid ({error})"))?;
        options.allow_invalid_utf8 |= named.allow_invalid_utf8;
        options.allow_initial_skip |= named.allow_initial_skip;
        options.ignore_once |= named.ignore_once;
        Ok(())
    }

    /// Reads `common.NAME`, `common.NAME -> OTHER` or `common (NAME, …)`.
    fn import(&mut self, document: &mut Document<'a>) -> Result<(), String> {
        let mut import = |name: &str, own_name: &'a str| {
            let regex = common_terminal(name).ok_or(format!("there is no common.{name:.60}"))?;
            define_terminal(document, own_name, Term::Regex(regex))
        };
        self.scanner.expect("common").map_err(|_| "only the module common can be imported")?;
        if self.scanner.take(".") {
            let name = self.scanner.name()?;
            return import(name, if self.scanner.take("->") { self.scanner.name()? } else { name });
        }
        self.scanner.expect("(")?;
        loop {
            let name = self.scanner.name()?;
            import(name, name)?;
            if !self.scanner.take(",") {
                return self.scanner.expect(")");
            }
        }
    }

    /// Reads one rule or terminal.
    fn definition(&mut self, document: &mut Document<'a>, depth: usize) -> Result<(), String> {
        // These two marks shape the tree that Lark's parser builds, and so mean nothing here.
        self.scanner.take("!");
        self.scanner.take("?");
        let name = self.scanner.name()?;
        if self.scanner.rest.starts_with(['.', '{']) {
            return Err("priorities and templates are not supported".into());
        }
        if !is_rule_name(name) {
            self.scanner.expect(":")?;
            return define_terminal(document, name, self.alternatives(depth)?);
        }
        if document.rules.contains_key(name) {
            return Err(format!("{name:.60} is defined twice"));
        }
        let is_parametric = self.scanner.take("::");
        if is_parametric {
            self.scanner.expect("_")?;
        }
        let attributes = if self.scanner.take("[") { Some(self.attributes(depth)?) } else { None };
        self.scanner.expect(":")?;
        let body = self.alternatives(depth)?;
        document.rules.insert(name, Rule { body, is_parametric, attributes });
        Ok(())
    }

    /// Reads the attributes of a rule, whose `[` has been read.
    fn attributes(&mut self, depth: usize) -> Result<Box<Attributes<'a>>, String> {
        let mut attributes = Attributes::default();
        while !self.scanner.take("]") {
            let name = self.scanner.name()?;
            let has_value = self.scanner.take("=");
            match (name, has_value) {
                ("capture", false) => {}
                ("capture" | "stop_capture", true) => drop(self.scanner.string()?),
                ("lazy", false) => {
                    attributes.ending.get_or_insert(Ending::Suffix(Term::Sequence(Vec::new())));
                }
                ("stop" | "suffix", true) if attributes.ending.is_some() => {
                    return Err("a rule can have only one of stop, suffix and lazy".into());
                }
                ("stop", true) => attributes.ending = Some(Ending::Stop(self.value(depth)?)),
                ("suffix", true) => attributes.ending = Some(Ending::Suffix(self.value(depth)?)),
                ("max_tokens", true) => {
                    attributes.max_tokens = Some(self.scanner.count::<u32>()? as usize);
                }
                ("temperature", _) => {
                    return Err("a rule cannot have a temperature of its own".into());
                }
                _ => return Err(format!("the attribute {name:.60} is not known in this form")),
            }
            if !self.scanner.take(",") && !self.scanner.rest.starts_with(']') {
                return Err("expected ]".into());
            }
        }
        Ok(attributes.into())
    }

    /// Reads alternatives that are separated by `|`.
    fn alternatives(&mut self, depth: usize) -> Result<Term<'a>, String> {
        let mut alternatives = vec![self.alternative(depth)?];
        while self.scanner.take_bar() {
            alternatives.push(self.alternative(depth)?);
        }
        Ok(joined(alternatives, Term::Choice))
    }

    /// Reads sequences that are separated by `&`, and then any alias and condition.
    fn alternative(&mut self, depth: usize) -> Result<Term<'a>, String> {
        let mut operands = vec![self.sequence(depth)?];
        while self.scanner.take("&") {
            operands.push(self.sequence(depth)?);
        }
        let alternative = joined(operands, Term::Intersection);
        if self.scanner.take("->") {
            self.scanner.name()?;
        }
        if !self.scanner.take("%if") {
            return Ok(alternative);
        }
        let len_before = self.scanner.rest.len();
        let condition = self.scanner.condition(0)?;
        self.allowance
            .spend(size_of::<ParamCond>() * (len_before - self.scanner.rest.len()) / 4)?;
        Ok(Term::Conditional((alternative, condition).into()))
    }

    fn sequence(&mut self, depth: usize) -> Result<Term<'a>, String> {
        const ENDS: [&str; 8] = ["\n", "|", "&", ")", "]", "}", "->", "%if"];
        let mut terms = Vec::new();
        while !self.scanner.rest.is_empty()
            && !ENDS.iter().any(|end| self.scanner.rest.starts_with(end))
        {
            self.allowance.spend(STEPS_PER_TERM)?;
            terms.push(self.term(depth)?);
        }
        if terms.len() != 1 {
            self.allowance.spend(STEPS_PER_TERM)?;
        }
        Ok(joined(terms, Term::Sequence))
    }

    /// Reads an atom, with any `~` before it and any repetition after it.
    fn term(&mut self, depth: usize) -> Result<Term<'a>, String> {
        let is_negated = self.scanner.take("~");
        let mut term = if self.scanner.take("(") {
            let inner = self.alternatives(deeper(depth)?)?;
            self.scanner.expect(")")?;
            inner
        } else if self.scanner.take("[") {
            let inner = self.alternatives(deeper(depth)?)?;
            self.scanner.expect("]")?;
            Term::Repeat(inner.into(), 0, Some(1))
        } else {
            self.value(depth)?
        };
        if is_negated {
            term = Term::Not(term.into());
        }
        match self.repetition()? {
            None => Ok(term),
            Some((fewest, Some(most))) if most < fewest => Err("a range runs backwards".into()),
            Some((fewest, most)) => Ok(Term::Repeat(term.into(), fewest, most)),
        }
    }

    /// Reads `*`, `+`, `?`, `~n`, `~n..m` or counts in braces, if one of them comes next.
    fn repetition(&mut self) -> Result<Option<(u32, Option<u32>)>, String> {
        let scanner = &mut self.scanner;
        let counts = if scanner.take("*") {
            (0, None)
        } else if scanner.take("+") {
            (1, None)
        } else if scanner.take("?") {
            (0, Some(1))
        } else if scanner.take_count_sign() {
            let fewest = scanner.count()?;
            (fewest, Some(if scanner.take("..") { scanner.count()? } else { fewest }))
        } else if scanner.take("{") {
            let fewest = if scanner.rest.starts_with(',') { 0 } else { scanner.count()? };
            let most = if !scanner.take(",") {
                Some(fewest)
            } else if scanner.rest.starts_with('}') {
                None
            } else {
                Some(scanner.count()?)
            };
            scanner.expect("}")?;
            (fewest, most)
        } else {
            return Ok(None);
        };
        Ok(Some(counts))
    }

    /// Reads a literal, a name or a sub-grammar.
    fn value(&mut self, depth: usize) -> Result<Term<'a>, String> {
        let scanner = &mut self.scanner;
        Ok(if scanner.rest.starts_with('"') {
            self.text_or_range()?
        } else if scanner.rest.starts_with('/') {
            Term::Regex(scanner.delimited("imslux")?)
        } else if scanner.rest.starts_with('<') {
            Term::Tokens(scanner.tokens()?)
        } else if scanner.take("@") {
            Term::Reference(scanner.grammar_name())
        } else if scanner.take("%json") {
            Term::Json(scanner.json()?)
        } else if scanner.take("%regex") {
            Term::Substrings(scanner.json()?)
        } else if self.author == Author::Library && scanner.take("%multiples") {
            Term::Multiples(scanner.count()?, scanner.count()?)
        } else if scanner.take("%lark") {
            scanner.expect("{")?;
            // Even one entry in each of a document's two maps takes this much memory.
            self.allowance.spend(16 * STEPS_PER_DEFINITION)?;
            let document = self.document(deeper(depth)?)?;
            self.scanner.expect("}")?;
            Term::Nested(document.into())
        } else {
            if !scanner.rest.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
            {
                return Err("expected a string, a regex, a name or a bracket".into());
            }
            let name = scanner.name()?;
            if scanner.take("::") {
                Term::Call(name, scanner.argument()?)
            } else {
                Term::Name(name)
            }
        })
    }

    /// Reads a string, or a range of characters such as `"a".."z"`.
    fn text_or_range(&mut self) -> Result<Term<'a>, String> {
        let first = self.scanner.delimited("i")?;
        if !self.scanner.take("..") {
            return Ok(Term::Text(first));
        }
        let ends = (unquote(first)?.parse::<char>(), self.scanner.string()?.parse::<char>());
        match ends {
            (Ok(first), Ok(last)) if first <= last => Ok(Term::Range(first, last)),
            (Ok(_), Ok(_)) => Err("a range runs backwards".into()),
            _ => Err("each end of a range must be one character".into()),
        }
    }
}
