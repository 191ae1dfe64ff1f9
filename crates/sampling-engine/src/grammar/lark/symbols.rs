//! The symbols of llguidance's parser, and the productions that say what each can be.

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use llguidance::api::{GenGrammarOptions, GrammarId, SkipSpec};
use llguidance::derivre::{ExprRef, RegexAst};
use llguidance::earley::lexerspec::{LexemeClass, LexemeIdx, LexerSpec};
use llguidance::earley::{Grammar, ParamCond, ParamExpr, SymIdx, SymbolProps};

use crate::grammar::allowance::Allowance;
use crate::grammar::depth::{self, Uses};
use crate::grammar::terminals::Terminals;

/// The memory of one symbol, in all the copies of the rules that there are at once while llguidance optimises them.
const STEPS_PER_SYMBOL: usize = 1000;
/// The same for one production, apart from its parts.
const STEPS_PER_PRODUCTION: usize = 300;
/// The same for one part of a production.
const STEPS_PER_PART: usize = 70;
/// The same for one of the lexer's terminals, which it calls lexemes.
const STEPS_PER_LEXEME: usize = 1000;

/// llguidance numbers its symbols with 16 bits, and adds a few of its own.
const MOST_SYMBOLS: usize = 65_000;

/// llguidance numbers with 8 bits the classes of terminals, of which each sub-grammar can need one.
const MOST_CLASSES: usize = 255;

/// A grammar in llguidance's own form.
pub(in crate::grammar) struct Lowered {
    pub(in crate::grammar) rules: Grammar,
    pub(in crate::grammar) lexer: LexerSpec,
}

/// One part of a production: a symbol with its argument, which is `Null` unless the symbol is parametric.
pub(super) type Part = (SymIdx, ParamExpr);

/// Collects the symbols of a grammar and of all its sub-grammars. The first symbol is the start.
pub(super) struct Symbols<'a> {
    rules: Grammar,
    pub(super) terminals: Terminals<'a>,
    allowance: &'a Allowance,
    /// Which symbol uses which. Its nodes have the numbers of the symbols.
    uses: Uses,
    /// The symbol of each terminal that has no attributes.
    plain_lexemes: HashMap<(LexemeClass, ExprRef), SymIdx>,
    /// The symbol of each set of tokens.
    token_sets: HashMap<(LexemeClass, Vec<RangeInclusive<u32>>), SymIdx>,
}

fn message(error: impl Display) -> String {
    error.to_string()
}

impl<'a> Symbols<'a> {
    pub(super) fn new(allowance: &'a Allowance) -> Result<Self, String> {
        Ok(Self {
            rules: Grammar::new(None),
            terminals: Terminals::new(allowance)?,
            allowance,
            uses: Uses::new(),
            plain_lexemes: HashMap::new(),
            token_sets: HashMap::new(),
        })
    }

    /// Returns the grammar, unless it nests too deeply.
    pub(super) fn finish(self) -> Result<Lowered, String> {
        depth::check(&self.uses)?;
        Ok(Lowered { rules: self.rules, lexer: self.terminals.spec })
    }

    /// Starts on the grammar whose start is `start`, and between whose terminals `skip` can stand.
    pub(super) fn enter_grammar(&mut self, start: SymIdx, skip: SkipSpec) -> Result<(), String> {
        if self.terminals.spec.skip_by_class.len() == MOST_CLASSES {
            return Err(format!(
                "its sub-grammars with %ignore or max_tokens are past the limit of {MOST_CLASSES}"
            ));
        }
        let class = self.terminals.spec.setup_lexeme_class_with_skip(skip).map_err(message)?;
        self.rules.sym_props_mut(start).grammar_id = class;
        Ok(())
    }

    fn add_with(&mut self, name: &str, properties: SymbolProps) -> Result<SymIdx, String> {
        self.allowance.spend(STEPS_PER_SYMBOL)?;
        let number = self.rules.num_symbols();
        if number >= MOST_SYMBOLS {
            return Err(format!("its rules and terminals are past the limit of {MOST_SYMBOLS}"));
        }
        // llguidance adds a symbol of its own for a terminal that can be empty.
        while self.uses.node_count() <= number {
            self.uses.add_node(1);
        }
        let properties =
            SymbolProps { grammar_id: self.terminals.spec.current_class, ..properties };
        Ok(self.rules.fresh_symbol_ext(&format!("{name:.60}"), properties))
    }

    /// Adds a symbol that has no productions yet.
    pub(super) fn add(&mut self, name: &str, is_parametric: bool) -> Result<SymIdx, String> {
        self.add_with(name, SymbolProps { parametric: is_parametric, ..SymbolProps::default() })
    }

    /// Adds a symbol that llguidance's optimiser will not replace by its body. The start of a grammar has to stay, and
    /// the optimiser panics if it replaces a parametric rule that is used with an argument.
    pub(super) fn add_lasting(
        &mut self,
        name: &str,
        is_parametric: bool,
    ) -> Result<SymIdx, String> {
        let properties =
            SymbolProps { parametric: is_parametric, is_start: true, ..SymbolProps::default() };
        self.add_with(name, properties)
    }

    pub(super) fn is_parametric(&self, symbol: SymIdx) -> bool {
        self.rules.sym_props(symbol).parametric
    }

    /// Lets `symbol` be `parts`, one after another, where `condition` holds.
    pub(super) fn produce(
        &mut self,
        symbol: SymIdx,
        condition: ParamCond,
        mut parts: Vec<Part>,
    ) -> Result<(), String> {
        self.allowance.spend(STEPS_PER_PRODUCTION + STEPS_PER_PART * parts.len())?;
        let needs_parameter = !condition.is_true() || parts.iter().any(|part| part.1.needs_param());
        if needs_parameter && !self.is_parametric(symbol) {
            return Err("a rule that is not defined as name::_ has no parameter to use".into());
        }
        for &(part, _) in &parts {
            self.record_use(symbol, part);
        }
        parts.shrink_to_fit();
        self.rules.add_rule_ext(symbol, condition, parts).map_err(message)
    }

    fn record_use(&mut self, user: SymIdx, used: SymIdx) {
        let node = |symbol: SymIdx| (symbol.as_usize() as u32).into();
        self.uses.add_edge(node(user), node(used), ());
    }

    /// Returns a new symbol that is any one of `alternatives`.
    pub(super) fn choice(
        &mut self,
        alternatives: Vec<(ParamCond, Vec<Part>)>,
    ) -> Result<Part, String> {
        let is_parametric = alternatives.iter().any(|(condition, parts)| {
            !condition.is_true() || parts.iter().any(|part| part.1.needs_param())
        });
        let symbol = self.add("", is_parametric)?;
        for (condition, parts) in alternatives {
            self.produce(symbol, condition, parts)?;
        }
        Ok((symbol, self.rules.sym_props(symbol).neutral_param()))
    }

    fn plain_choice<const N: usize>(
        &mut self,
        alternatives: [Vec<Part>; N],
    ) -> Result<Part, String> {
        self.choice(alternatives.into_iter().map(|parts| (ParamCond::True, parts)).collect())
    }

    /// Returns the parts that match `inner` from `fewest` to `most` times. A `most` of `None` is no limit.
    pub(super) fn repeat(
        &mut self,
        inner: Vec<Part>,
        fewest: u32,
        most: Option<u32>,
    ) -> Result<Vec<Part>, String> {
        if inner.is_empty() {
            return Ok(inner);
        }
        if (fewest, most) == (0, Some(1)) {
            return Ok(vec![self.plain_choice([Vec::new(), inner])?]);
        }
        let inner =
            if let [only] = &inner[..] { only.clone() } else { self.plain_choice([inner])? };
        let mut parts = self.exactly(&inner, fewest)?;
        match most {
            Some(most) => parts.extend(self.at_most(&inner, most - fewest)?),
            None => {
                // The loop recurses on the left, which costs the parser the same for every round.
                let symbol = self.add("", inner.1.needs_param())?;
                let rounds = (symbol, self.rules.sym_props(symbol).neutral_param());
                self.produce(symbol, ParamCond::True, Vec::new())?;
                self.produce(symbol, ParamCond::True, vec![rounds.clone(), inner])?;
                parts.push(rounds);
            }
        }
        Ok(parts)
    }

    /// Repeats `part` `count` times. A large count is half as many pairs, so the symbols grow with its logarithm.
    fn exactly(&mut self, part: &Part, count: u32) -> Result<Vec<Part>, String> {
        if count <= 8 {
            return Ok(vec![part.clone(); count as usize]);
        }
        let pair = self.plain_choice([vec![part.clone(); 2]])?;
        let mut parts = self.exactly(&pair, count / 2)?;
        if count % 2 == 1 {
            parts.push(part.clone());
        }
        Ok(parts)
    }

    /// Repeats `part` up to `count` times, by pairs as in [`exactly`](Self::exactly). Each count has only one reading.
    fn at_most(&mut self, part: &Part, count: u32) -> Result<Vec<Part>, String> {
        if count == 0 {
            return Ok(Vec::new());
        }
        if count.is_multiple_of(2) {
            let some = [vec![part.clone()], self.at_most(part, count - 1)?].concat();
            return Ok(vec![self.plain_choice([Vec::new(), some])?]);
        }
        let mut parts = Vec::new();
        if count > 1 {
            let pair = self.plain_choice([vec![part.clone(); 2]])?;
            parts = self.at_most(&pair, count / 2)?;
        }
        parts.push(self.plain_choice([Vec::new(), vec![part.clone()]])?);
        Ok(parts)
    }

    /// Returns the symbol of the lexeme that `add` adds to the lexer.
    pub(super) fn lexeme<E: Display>(
        &mut self,
        max_tokens: usize,
        add: impl FnOnce(&mut LexerSpec) -> Result<LexemeIdx, E>,
    ) -> Result<SymIdx, String> {
        // llguidance compares a new lexeme with all the others.
        self.allowance.spend(STEPS_PER_LEXEME + self.terminals.spec.lexemes.len() / 16)?;
        let lexeme = add(&mut self.terminals.spec).map_err(message)?;
        let symbol = self.add_with("", SymbolProps { max_tokens, ..SymbolProps::default() })?;
        self.rules.make_terminal(symbol, lexeme, &self.terminals.spec).map_err(message)?;
        Ok(symbol)
    }

    /// Returns a new symbol for `terminal`, which ends after `max_tokens` tokens at the latest.
    pub(super) fn limited_terminal(
        &mut self,
        terminal: ExprRef,
        max_tokens: usize,
    ) -> Result<SymIdx, String> {
        self.lexeme(max_tokens, |lexer| {
            lexer.add_greedy_lexeme(
                String::new(),
                RegexAst::ExprRef(terminal),
                false,
                None,
                max_tokens,
            )
        })
    }

    /// Returns the parts that match `terminal`, of which there are none if it is the empty text.
    pub(super) fn terminal(&mut self, terminal: ExprRef) -> Result<Vec<Part>, String> {
        if terminal == ExprRef::EMPTY_STRING {
            return Ok(Vec::new());
        }
        let key = (self.terminals.spec.current_class, terminal);
        let symbol = match self.plain_lexemes.get(&key) {
            Some(&known) => known,
            None => self.limited_terminal(terminal, usize::MAX)?,
        };
        self.plain_lexemes.insert(key, symbol);
        Ok(vec![(symbol, ParamExpr::Null)])
    }

    /// Returns the symbol that matches one token of `ranges`, which is not empty.
    pub(super) fn tokens(&mut self, ranges: Vec<RangeInclusive<u32>>) -> Result<SymIdx, String> {
        let key = (self.terminals.spec.current_class, ranges);
        if let Some(&known) = self.token_sets.get(&key) {
            return Ok(known);
        }
        self.allowance.spend(STEPS_PER_PART * key.1.len())?;
        let ranges = key.1.clone();
        let symbol =
            self.lexeme(usize::MAX, |lexer| lexer.add_special_token(String::new(), ranges))?;
        self.token_sets.insert(key, symbol);
        Ok(symbol)
    }

    /// Returns a symbol that matches the sub-grammar whose start is `start`, in at most `max_tokens` tokens.
    pub(super) fn sub_grammar(
        &mut self,
        start: SymIdx,
        max_tokens: usize,
    ) -> Result<SymIdx, String> {
        self.terminals.spec.has_max_tokens |= max_tokens < usize::MAX;
        let symbol = self.add_with("", SymbolProps { max_tokens, ..SymbolProps::default() })?;
        let options =
            GenGrammarOptions { grammar: GrammarId::Name(String::new()), temperature: None };
        self.rules.make_gen_grammar(symbol, options).map_err(message)?;
        self.rules.link_gen_grammar(symbol, start).map_err(message)?;
        self.record_use(symbol, start);
        Ok(symbol)
    }
}
