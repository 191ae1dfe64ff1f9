//! Letting text follow a number in a structural tag, even where the number could go on with that text.
//!
//! A schema's numbers are inside terminals that [`conflicts`](super::conflicts) cannot see, and the lexer is greedy: in
//! "It is 42." it takes the full stop for a decimal point. Where that can happen, the numbers at the top of the schema
//! are taken out of their terminals and become ordinary nodes, with one rule for each state of their automaton.

use std::collections::{BTreeMap, HashMap};

use llguidance::derivre::{ExprRef, StateID};
use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::conflicts::TOTAL_WORK;
use super::following::{ByteSet, following_bytes};
use super::{Node, NodeId, Rules};
use crate::grammar::lark::{self, Author, Document, Term, TerminalScope};
use crate::grammar::terminals::Terminals;

/// The bytes of JSON's numbers. No other value is made of only these.
const NUMBER_BYTES: &[u8] = b"+-.0123456789Ee";

/// Matches the values that are not numbers, going by their first byte.
const NO_NUMBER: &str = "/[^0-9-](?s:.*)/";

/// The most states in the automaton of one schema's numbers.
const MOST_STATES: usize = 2000;

/// The allowance's steps for one step of derivre's fuel.
const STEPS_PER_FUEL: usize = 16;

/// The alternatives at the top of a schema, as Lark writes them.
#[derive(Default)]
struct Alternatives<'a> {
    terminals: Vec<(&'a str, &'a Term<'a>)>,
    rules: Vec<&'a str>,
}

/// One state of an automaton. The first is its start.
#[derive(Default)]
struct State {
    is_whole_number: bool,
    /// The bytes that lead to each other state.
    ways_on: BTreeMap<usize, Vec<u8>>,
}

impl Rules<'_> {
    /// Rewrites each JSON value that can be a number, if that number could run on into what follows it.
    pub(super) fn spell_out_numbers(&mut self) -> Result<(), String> {
        let is_json = |node: &Node| matches!(node, Node::Values { is_tagged: false, .. });
        if !self.nodes.iter().any(is_json) {
            return Ok(());
        }
        let follows = following_bytes(self, &mut 0, TOTAL_WORK);
        let mut at_risk: Vec<(NodeId, String)> = Vec::new();
        for (id, node) in self.nodes.iter().enumerate() {
            if let Node::Values { rule, is_tagged: false, .. } = node
                && follows[id].has_any(NUMBER_BYTES)
            {
                at_risk.push((id, rule.to_string()));
            }
        }
        if at_risk.is_empty() {
            return Ok(());
        }

        let lines = self.values.lines.clone();
        let document = lark::read(&lines, Author::Library, self.allowance)?;
        let mut scope = TerminalScope::new(&document, self.allowance);
        let mut terminals = Terminals::new(self.allowance)?;
        for &(id, ref rule) in &at_risk {
            let alternatives = alternatives_of(&document, rule);
            let mut scalars = Vec::new();
            for (_, term) in &alternatives.terminals {
                scalars.push(scope.build(&mut terminals, term)?);
            }
            if scalars.is_empty() {
                continue;
            }
            let scalars = terminals.choice(&scalars)?;
            if let Some(states) = self.automaton_if_greedy(&terminals, scalars, follows[id])? {
                let others = self.without_numbers(rule, &alternatives);
                self.nodes[id] = Node::Choice(vec![self.rules_of(&states), others]);
            }
        }
        Ok(())
    }

    /// Returns the automaton of the numbers among `scalars`, or `None` if no whole one can go on with a byte of `follows`.
    fn automaton_if_greedy(
        &self,
        terminals: &Terminals<'_>,
        scalars: ExprRef,
        follows: ByteSet,
    ) -> Result<Option<Vec<State>>, String> {
        // derivre copies all the expressions.
        self.allowance.spend(terminals.builder().exprset().num_bytes() / 8)?;
        let fuel = (self.allowance.left() / STEPS_PER_FUEL) as u64;
        let regex = terminals.builder().to_regex_limited(scalars, fuel);
        let mut regex = regex.map_err(|_| self.allowance.refusal())?;
        let mut paid_fuel = 2 * terminals.builder().exprset().cost();

        let mut found: Vec<StateID> = vec![regex.initial_state()];
        let mut numbers = HashMap::from([(found[0], 0)]);
        let mut states = Vec::new();
        let mut is_greedy = false;
        while let Some(&own) = found.get(states.len()).filter(|_| states.len() < MOST_STATES) {
            let mut state = State { is_whole_number: regex.is_accepting(own), ..State::default() };
            for &byte in NUMBER_BYTES {
                let next = regex.transition(own, byte);
                self.allowance
                    .spend(STEPS_PER_FUEL * regex.cost().saturating_sub(paid_fuel) as usize)?;
                paid_fuel = regex.cost();
                if next.is_dead() {
                    continue;
                }
                is_greedy |= state.is_whole_number && follows.has_any(&[byte]);
                let number = *numbers.entry(next).or_insert(found.len());
                if number == found.len() {
                    found.push(next);
                }
                state.ways_on.entry(number).or_default().push(byte);
            }
            states.push(state);
        }
        if is_greedy && states.len() < found.len() {
            return Err(format!(
                "a number that could go on with the text after it has more than the limit of {MOST_STATES} states"
            ));
        }
        Ok(Some(states).filter(|_| is_greedy))
    }

    /// Adds a rule for each state, which matches the rest of a number from there. Returns the first.
    fn rules_of(&mut self, states: &[State]) -> NodeId {
        let rules: Vec<NodeId> = states.iter().map(|_| self.add(Node::Rule(0))).collect();
        for (state, &rule) in states.iter().zip(&rules) {
            let mut options = Vec::new();
            for (&next, bytes) in &state.ways_on {
                let ranges =
                    bytes.iter().map(|&byte| ClassUnicodeRange::new(byte.into(), byte.into()));
                let parts = [self.add(Node::Class(ClassUnicode::new(ranges))), rules[next]];
                options.push(self.sequence(parts));
            }
            if state.is_whole_number {
                options.push(self.sequence([]));
            }
            let body = self.choice(options);
            self.define(rule, body);
        }
        rules[0]
    }

    /// Returns a node for the values of `rule` that are not numbers.
    fn without_numbers(&mut self, rule: &str, alternatives: &Alternatives<'_>) -> NodeId {
        let scalars: Vec<&str> =
            alternatives.terminals.iter().map(|&(written, _)| written).collect();
        let terminal = format!("{}-REST", rule.to_uppercase());
        let options = [&alternatives.rules[..], &[&terminal]].concat();
        self.values.lines += &format!("{terminal}:({})&{NO_NUMBER}\n", scalars.join("|"));
        self.values.lines += &format!("{rule}-rest:{}\n", options.join("|"));
        self.add(Node::Values { rule: format!("{rule}-rest"), is_tagged: false })
    }
}

/// Follows `rule` through the rules that only choose between names and texts. Arrays and objects have other rules.
fn alternatives_of<'a>(document: &'a Document<'a>, rule: &'a str) -> Alternatives<'a> {
    let mut alternatives = Alternatives::default();
    let mut unvisited = vec![rule];
    while let Some(rule) = unvisited.pop() {
        let options = match &document.rules[rule].body {
            Term::Choice(options) => options,
            body => std::slice::from_ref(body),
        };
        if !options.iter().all(|option| matches!(option, Term::Name(_) | Term::Text(_))) {
            alternatives.rules.push(rule);
            continue;
        }
        for option in options {
            match *option {
                Term::Name(name) if document.rules.contains_key(name) => unvisited.push(name),
                Term::Name(written) | Term::Text(written) => {
                    alternatives.terminals.push((written, option))
                }
                _ => {}
            }
        }
    }
    alternatives
}
