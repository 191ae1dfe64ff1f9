//! Refusing a grammar whose rules alone show that one token could take seconds.
//!
//! llguidance counts a row's items only once it has built the row, and it compares each new item with
//! all that are there. So its own limits come too late for a row that is huge, or that is reached in
//! very many ways. This module estimates both costs for each symbol before any row is built.

use std::collections::{HashMap, HashSet};

use llguidance::earley::{CGrammar, CSymIdx, ParamExpr};
use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

use super::Budget;

/// The estimate of a row may be this many times the limit, because it counts a rule again for each
/// way to reach it.
const ROW_ALLOWANCE: usize = 8;

/// What a grammar's rules show of its costs.
pub(super) struct Weight {
    /// The number of symbols in the rules.
    pub(super) symbols: usize,
    /// The steps to complete every rule once.
    pub(super) completion_steps: u64,
}

/// Returns the grammar's weight, or says why it is too heavy.
pub(super) fn check(grammar: &CGrammar, budget: &Budget) -> Result<Weight, String> {
    let Reachable { symbols, use_counts } = Reachable::find(grammar);
    let size: usize = use_counts.values().sum();
    check_parameters(grammar, &symbols)?;
    let mut predictions = HashMap::new();
    let mut completion_steps = 0;
    for &symbol in &symbols {
        let name = grammar.sym_name(symbol);

        let items = predicted_items(grammar, symbol, &mut predictions);
        // A row has each item once, but a parametric rule's item once for each value of the parameter.
        let items = if grammar.sym_data(symbol).props.parametric { items } else { items.min(size) };
        if items > ROW_ALLOWANCE * budget.row_items {
            let limit = budget.row_items;
            return Err(format!(
                "rule {name:.60} can start in {items} ways, and the limit for one token is {limit}"
            ));
        }

        // Each alternative that ends advances every item that waits for the symbol, and each
        // advance searches the row. So the steps grow with the square of the waiting items.
        let alternatives = grammar.rules_of(symbol).len();
        let uses = use_counts[&symbol];
        let waiting = uses.min(budget.row_items) as u64;
        let steps = alternatives as u64 * waiting * waiting;
        let limit = budget.completion_steps;
        if steps > limit {
            return Err(format!(
                "rule {name:.60} has {alternatives} alternatives and {uses} uses, which can take {steps} steps \
                 for one token, and the limit is {limit}"
            ));
        }
        completion_steps += steps;
    }
    Ok(Weight { symbols: size, completion_steps })
}

/// The symbols that can be reached from a grammar's start.
struct Reachable {
    /// The symbols in breadth-first order. The order is fixed so that an error always names the
    /// same rule.
    symbols: Vec<CSymIdx>,
    /// How many times each symbol appears in the alternatives of the reachable symbols.
    use_counts: HashMap<CSymIdx, usize>,
}

impl Reachable {
    fn find(grammar: &CGrammar) -> Self {
        let mut symbols = vec![grammar.start()];
        let mut use_counts = HashMap::from([(grammar.start(), 0)]);
        let mut next = 0;
        while let Some(&symbol) = symbols.get(next) {
            for &used in alternatives_of(grammar, symbol).flatten() {
                if !use_counts.contains_key(&used) {
                    symbols.push(used);
                }
                *use_counts.entry(used).or_default() += 1;
            }
            next += 1;
        }
        Self { symbols, use_counts }
    }
}

/// The right-hand side of each of a symbol's rules.
fn alternatives_of(grammar: &CGrammar, symbol: CSymIdx) -> impl Iterator<Item = &[CSymIdx]> {
    grammar.rules_of(symbol).iter().map(|&rule| grammar.rule_rhs(rule).0)
}

/// The symbols that can come first in one of `symbol`'s alternatives, with their arguments. They are those at its start
/// that can be empty, and the one after them.
fn first_parts(grammar: &CGrammar, symbol: CSymIdx) -> impl Iterator<Item = (CSymIdx, &ParamExpr)> {
    grammar.rules_of(symbol).iter().flat_map(move |&rule| {
        let (parts, arguments, _) = grammar.rule_rhs(rule);
        let can_be_empty = |&&part: &&CSymIdx| {
            let data = grammar.sym_data(part);
            data.is_nullable || !data.cond_nullable.is_empty()
        };
        let count = parts.iter().take_while(can_be_empty).count() + 1;
        parts.iter().copied().zip(arguments).take(count)
    })
}

/// Fails if a rule can start with itself after changing its parameter. One row could then have all 2⁶⁴ values.
fn check_parameters(grammar: &CGrammar, symbols: &[CSymIdx]) -> Result<(), String> {
    if !grammar.parametric() {
        return Ok(());
    }
    let number = |symbol: CSymIdx| symbol.as_index() as u32;
    let edges = symbols.iter().flat_map(|&symbol| {
        first_parts(grammar, symbol).map(move |(first, _)| (number(symbol), number(first)))
    });
    let starts_with: DiGraph<(), ()> = DiGraph::from_edges(edges);
    let mut circles = vec![0; starts_with.node_count()];
    for (circle, members) in kosaraju_scc(&starts_with).into_iter().enumerate() {
        for member in members {
            circles[member.index()] = circle;
        }
    }
    for &symbol in symbols {
        for (first, argument) in first_parts(grammar, symbol) {
            let changes_parameter = argument.needs_param() && !argument.is_self_ref();
            if changes_parameter && circles[symbol.as_index()] == circles[first.as_index()] {
                let name = grammar.sym_name(first);
                return Err(format!(
                    "rule {name:.60} can start with itself under another parameter"
                ));
            }
        }
    }
    Ok(())
}

/// Estimates how many items the parser adds to a row when it expects `symbol`. `known` holds the
/// estimates made so far.
///
/// There is an item for each of its [`first_parts`], and each of those is then expected in turn.
fn predicted_items(
    grammar: &CGrammar,
    symbol: CSymIdx,
    known: &mut HashMap<CSymIdx, usize>,
) -> usize {
    if let Some(&items) = known.get(&symbol) {
        return items;
    }
    // This entry ends the recursion of a rule that starts with itself, which adds no more items.
    known.insert(symbol, 0);
    let mut items = 0usize;
    let mut expected = HashSet::new();
    for (first, argument) in first_parts(grammar, symbol) {
        if expected.insert((first, argument)) {
            items = items.saturating_add(predicted_items(grammar, first, known));
        }
        items = items.saturating_add(1);
    }
    known.insert(symbol, items);
    items
}
