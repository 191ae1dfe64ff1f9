//! Turning the rules of a grammar in Lark, and of its sub-grammars, into llguidance's symbols.
//!
//! A rule gets its symbol when it is first used, and its body waits in a list until then. So nothing here recurses
//! from one rule into another, and a rule that is never used costs nothing.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use llguidance::api::{SkipSpec, TopLevelGrammar};
use llguidance::derivre::{ExprRef, RegexAst};
use llguidance::earley::{ParamCond, ParamExpr, SymIdx};
use serde_json::Value;

use super::expressions::TerminalScope;
use super::reader::read;
use super::symbols::{Lowered, Part, Symbols};
use super::syntax::{Attributes, Author, Document, Ending, Term};
use crate::grammar::allowance::{Allowance, STEPS_PER_JSON_BYTE};
use crate::grammar::index::Index;
use crate::grammar::terminals::Terminals;
use crate::grammar::values;
use crate::schema::WorkLimit;

/// Builds one grammar. Each of its public methods does the whole job, for one form of input.
pub(in crate::grammar) struct Lowering<'a> {
    symbols: Symbols<'a>,
    index: &'a Index,
    allowance: &'a Allowance,
    /// The start of each grammar that `@name` can refer to.
    listed: HashMap<String, SymIdx>,
    /// The work that all the grammar's schemas share.
    schema_work: WorkLimit,
}

/// What is known while one document is lowered.
struct Scope<'a> {
    document: &'a Document<'a>,
    terminals: TerminalScope<'a>,
    /// The symbol of each rule that has been used.
    rules: HashMap<&'a str, SymIdx>,
    /// The rules that have a symbol and no productions yet.
    unlowered: Vec<(&'a str, SymIdx)>,
    /// The uses of `%lark` and `%json`, with their starts. They wait because llguidance's lexer has a current grammar.
    nested: Vec<(&'a Term<'a>, SymIdx)>,
}

impl<'a> Lowering<'a> {
    /// Prepares to lower a request's grammar, whose text has `source_bytes`.
    pub(in crate::grammar) fn new(
        index: &'a Index,
        allowance: &'a Allowance,
        source_bytes: usize,
    ) -> Result<Self, String> {
        Ok(Self {
            symbols: Symbols::new(allowance)?,
            index,
            allowance,
            listed: HashMap::new(),
            schema_work: WorkLimit::for_bytes(source_bytes),
        })
    }

    /// Makes a grammar of the one terminal that `build` returns.
    pub(in crate::grammar) fn one_terminal(
        mut self,
        build: impl FnOnce(&mut Terminals<'_>) -> Result<ExprRef, String>,
    ) -> Result<Lowered, String> {
        let start = self.symbols.add_lasting("start", false)?;
        self.symbols.enter_grammar(start, SkipSpec::unbounded(RegexAst::NoMatch))?;
        let terminal = build(&mut self.symbols.terminals)?;
        let body = self.symbols.terminal(terminal)?;
        let body = self.symbols.choice(vec![(ParamCond::True, body)])?;
        self.symbols.produce(start, ParamCond::True, vec![body])?;
        self.symbols.finish()
    }

    /// Makes the grammar of a text in Lark.
    pub(in crate::grammar) fn lark(
        mut self,
        text: &str,
        author: Author,
    ) -> Result<Lowered, String> {
        let start = self.symbols.add_lasting("start", false)?;
        self.lower_text(text, author, start)?;
        self.symbols.finish()
    }

    /// Makes the first grammar of llguidance's JSON list, which can use the others.
    pub(in crate::grammar) fn list(mut self, json: &str) -> Result<Lowered, String> {
        self.allowance.spend(STEPS_PER_JSON_BYTE * json.len())?;
        let list: TopLevelGrammar =
            serde_json::from_str(json).map_err(|error| error.to_string())?;
        if list.grammars.is_empty() {
            return Err("its list of grammars is empty".into());
        }
        let mut starts = Vec::new();
        for grammar in &list.grammars {
            let start = self.symbols.add_lasting("start", false)?;
            if let Some(name) = &grammar.name
                && self.listed.insert(name.clone(), start).is_some()
            {
                return Err(format!("two grammars have the name {name:.60}"));
            }
            starts.push(start);
        }
        for (grammar, start) in list.grammars.iter().zip(starts) {
            match (&grammar.lark_grammar, &grammar.json_schema) {
                (Some(lark), None) => self.lower_text(lark, Author::Request, start)?,
                (None, Some(schema)) => self.lower_schema(schema, start)?,
                _ => return Err("a grammar must have either lark_grammar or json_schema".into()),
            }
        }
        self.symbols.finish()
    }

    fn lower_text(&mut self, text: &str, author: Author, start: SymIdx) -> Result<(), String> {
        self.allowance.spend(text.len())?;
        self.lower_document(&read(text, author, self.allowance)?, start)
    }

    fn lower_schema(&mut self, schema: &Value, start: SymIdx) -> Result<(), String> {
        let lark = values::nested_json_to_lark(
            schema,
            &self.index.table,
            &mut self.schema_work,
            self.allowance,
        )?;
        self.lower_text(&lark, Author::Library, start)
    }

    /// Makes `start` match the document's rule of that name.
    fn lower_document(&mut self, document: &Document<'_>, start: SymIdx) -> Result<(), String> {
        let mut scope = Scope {
            document,
            terminals: TerminalScope::new(document, self.allowance),
            rules: HashMap::new(),
            unlowered: Vec::new(),
            nested: Vec::new(),
        };
        let mut ignored = Vec::new();
        for term in &document.ignored {
            ignored.push(scope.terminals.build(&mut self.symbols.terminals, term)?);
        }
        let ignored = RegexAst::ExprRef(self.symbols.terminals.choice(&ignored)?);
        let skip = if document.options.ignore_once { SkipSpec::once } else { SkipSpec::unbounded };
        self.symbols.enter_grammar(start, skip(ignored))?;
        self.symbols.terminals.spec.allow_initial_skip |= document.options.allow_initial_skip;

        let first = self.rule(&mut scope, "start", ParamExpr::Null)?;
        self.symbols.produce(start, ParamCond::True, vec![first])?;
        while let Some((name, symbol)) = scope.unlowered.pop() {
            self.lower_rule(&mut scope, name, symbol)?;
        }
        for (term, start) in scope.nested {
            match term {
                Term::Nested(document) => self.lower_document(document, start)?,
                Term::Json(json) => {
                    self.allowance.spend(STEPS_PER_JSON_BYTE * json.len())?;
                    let schema = serde_json::from_str(json).map_err(|error| error.to_string())?;
                    self.lower_schema(&schema, start)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns a use of the rule `name`.
    fn rule<'d>(
        &mut self,
        scope: &mut Scope<'d>,
        name: &'d str,
        argument: ParamExpr,
    ) -> Result<Part, String> {
        let rule = scope.document.rules.get(name);
        let rule = rule.ok_or_else(|| format!("the rule {name:.60} is not defined"))?;
        if rule.is_parametric == argument.is_null() {
            let demand = if rule.is_parametric { "needs an" } else { "takes no" };
            return Err(format!("the rule {name:.60} {demand} argument"));
        }
        if let Some(&known) = scope.rules.get(name) {
            return Ok((known, argument));
        }
        let symbol = if rule.is_parametric {
            self.symbols.add_lasting(name, true)?
        } else {
            self.symbols.add(name, false)?
        };
        scope.rules.insert(name, symbol);
        scope.unlowered.push((name, symbol));
        Ok((symbol, argument))
    }

    /// Gives `symbol` the productions of the rule `name`.
    fn lower_rule<'d>(
        &mut self,
        scope: &mut Scope<'d>,
        name: &'d str,
        symbol: SymIdx,
    ) -> Result<(), String> {
        let rule = &scope.document.rules[name];
        let attributes = rule
            .attributes
            .as_deref()
            .filter(|attributes| attributes.ending.is_some() || attributes.max_tokens.is_some());
        let alternatives = match attributes {
            None => self.alternatives(scope, &rule.body)?,
            Some(Attributes { max_tokens: Some(0), .. }) => vec![(ParamCond::True, Vec::new())],
            Some(attributes) => {
                let whole = self.whole_body(scope, &rule.body, attributes)?;
                vec![(ParamCond::True, vec![(whole, ParamExpr::Null)])]
            }
        };
        for (condition, parts) in alternatives {
            self.symbols.produce(symbol, condition, parts)?;
        }
        Ok(())
    }

    /// Lowers the body of a rule whose `attributes` demand that it is one terminal or one sub-grammar.
    fn whole_body<'d>(
        &mut self,
        scope: &mut Scope<'d>,
        body: &'d Term<'d>,
        attributes: &'d Attributes<'d>,
    ) -> Result<SymIdx, String> {
        let max_tokens = attributes.max_tokens.unwrap_or(usize::MAX);
        let is_sub_grammar = matches!(body, Term::Reference(_) | Term::Nested(_) | Term::Json(_));
        if is_sub_grammar && attributes.ending.is_none() {
            return self.sub_grammar(scope, body, max_tokens);
        }
        let body = scope.terminals.build(&mut self.symbols.terminals, body)?;
        let (end, is_suffix) = match &attributes.ending {
            None => return self.symbols.limited_terminal(body, max_tokens),
            Some(Ending::Stop(end)) => (end, false),
            Some(Ending::Suffix(end)) => (end, true),
        };
        // An empty string as the end stands for the end of the output.
        let is_lazy = !matches!(end, Term::Text("\"\""));
        let end = scope.terminals.build(&mut self.symbols.terminals, end)?;
        // llguidance joins the two itself, and this pays for that.
        self.symbols.terminals.sequence(&[body, end])?;
        let end = if is_lazy { RegexAst::ExprRef(end) } else { RegexAst::EmptyString };
        self.symbols.lexeme(max_tokens, |lexer| {
            let body = RegexAst::ExprRef(body);
            lexer.add_rx_and_stop(String::new(), body, end, is_lazy, max_tokens, is_suffix)
        })
    }

    /// Returns the condition and the parts of each of a term's alternatives.
    fn alternatives<'d>(
        &mut self,
        scope: &mut Scope<'d>,
        term: &'d Term<'d>,
    ) -> Result<Vec<(ParamCond, Vec<Part>)>, String> {
        let options =
            if let Term::Choice(options) = term { options } else { std::slice::from_ref(term) };
        let mut alternatives = Vec::new();
        for option in options {
            alternatives.push(match option {
                Term::Conditional(both) => (both.1.clone(), self.parts(scope, &both.0)?),
                _ => (ParamCond::True, self.parts(scope, option)?),
            });
        }
        Ok(alternatives)
    }

    /// Returns the parts that match `term`, one after another.
    fn parts<'d>(
        &mut self,
        scope: &mut Scope<'d>,
        term: &'d Term<'d>,
    ) -> Result<Vec<Part>, String> {
        let part = match term {
            Term::Sequence(terms) => {
                let mut parts = Vec::new();
                for term in terms {
                    parts.extend(self.parts(scope, term)?);
                }
                return Ok(parts);
            }
            Term::Repeat(inner, fewest, most) => {
                let inner = self.parts(scope, inner)?;
                return self.symbols.repeat(inner, *fewest, *most);
            }
            Term::Choice(_) | Term::Conditional(_) => {
                let alternatives = self.alternatives(scope, term)?;
                self.symbols.choice(alternatives)?
            }
            Term::Name(name) if scope.document.rules.contains_key(name) => {
                self.rule(scope, name, ParamExpr::Null)?
            }
            Term::Call(name, argument) => self.rule(scope, name, argument.clone())?,
            Term::Tokens(written) => {
                (self.symbols.tokens(self.token_ranges(written)?)?, ParamExpr::Null)
            }
            Term::Reference(_) | Term::Nested(_) | Term::Json(_) => {
                (self.sub_grammar(scope, term, usize::MAX)?, ParamExpr::Null)
            }
            Term::Intersection(_) => {
                return Err("only a terminal, whose name is in capitals, can have &".into());
            }
            _ => {
                let terminal = scope.terminals.build(&mut self.symbols.terminals, term)?;
                return self.symbols.terminal(terminal);
            }
        };
        Ok(vec![part])
    }

    /// Lowers a use of `@name`, `%lark` or `%json`.
    fn sub_grammar<'d>(
        &mut self,
        scope: &mut Scope<'d>,
        term: &'d Term<'d>,
        max_tokens: usize,
    ) -> Result<SymIdx, String> {
        let start = if let Term::Reference(name) = term {
            *self.listed.get(*name).ok_or_else(|| format!("no grammar has the name {name:.60}"))?
        } else {
            let start = self.symbols.add_lasting("start", false)?;
            scope.nested.push((term, start));
            start
        };
        self.symbols.sub_grammar(start, max_tokens)
    }

    /// Returns the ids that are written as `<name>`, `<[*]>`, `<[1,5-9]>` or `<[^1,5-9]>`.
    fn token_ranges(&self, written: &str) -> Result<Vec<RangeInclusive<u32>>, String> {
        let trie = self.index.factory.tok_env().tok_trie();
        let last_id = trie.vocab_size() as u32 - 1;
        let Some(list) = written.strip_prefix("<[").and_then(|it| it.strip_suffix("]>")) else {
            let id = trie.get_special_token(written);
            let id = id.ok_or_else(|| format!("{written:.60} is not a special token"))?;
            return Ok(vec![id..=id]);
        };
        if list == "*" {
            return Ok(vec![0..=last_id]);
        }
        let invalid = || format!("{written:.60} is not a list of some of the vocabulary's ids");
        let mut ranges = Vec::new();
        for range in list.strip_prefix('^').unwrap_or(list).split(',').filter(|it| !it.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            match (first.parse(), last.parse()) {
                (Ok(first), Ok(last)) if first <= last && last <= last_id => {
                    ranges.push(first..=last)
                }
                _ => return Err(invalid()),
            }
        }
        // Overlapping ranges are merged, because a mask takes time for every id of every range.
        if !ranges.is_empty() {
            ranges = complement(ranges, last_id);
            if !list.starts_with('^') {
                ranges = complement(ranges, last_id);
            }
        }
        if ranges.is_empty() { Err(invalid()) } else { Ok(ranges) }
    }
}

/// Returns the ids up to `last_id` that are in none of `ranges`.
fn complement(mut ranges: Vec<RangeInclusive<u32>>, last_id: u32) -> Vec<RangeInclusive<u32>> {
    ranges.sort_by_key(|range| *range.start());
    let mut gaps = Vec::new();
    let mut next = 0;
    for range in ranges {
        if *range.start() > next {
            gaps.push(next..=range.start() - 1);
        }
        next = next.max(range.end() + 1);
    }
    if next <= last_id {
        gaps.push(next..=last_id);
    }
    gaps
}
