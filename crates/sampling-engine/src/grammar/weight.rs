//! Refusing a grammar whose rules alone show that one token could take seconds.
//!
//! llguidance counts a row's items only once it has built the row, and it compares each new item with
//! all that are there. So its own limits come too late for a row that is huge, or that is reached in
//! very many ways.

use std::collections::{HashMap, HashSet};

use llguidance::earley::{CGrammar, CSymIdx};

use super::Budget;

/// The estimate of a row counts shared rules more than once, so it may be this much above the limit.
const ROW_ALLOWANCE: usize = 8;

/// The number of symbols in its rules, or why it is too heavy.
pub(super) fn check(grammar: &CGrammar, budget: &Budget) -> Result<usize, String> {
    let (mut symbols, mut uses) =
        (vec![grammar.start()], HashMap::from([(grammar.start(), 0usize)]));
    let mut next = 0;
    while let Some(&symbol) = symbols.get(next) {
        for &used in rules(grammar, symbol).flatten() {
            symbols.extend((!uses.contains_key(&used)).then_some(used));
            *uses.entry(used).or_default() += 1;
        }
        next += 1;
    }

    let size: usize = uses.values().sum();
    let mut predictions = HashMap::new();
    for &symbol in &symbols {
        let (name, alternatives) = (grammar.sym_name(symbol), grammar.rules_of(symbol).len());
        let items = predicted(grammar, symbol, &mut predictions).min(size);
        if items > ROW_ALLOWANCE * budget.row_items {
            let limit = budget.row_items;
            return Err(format!(
                "rule {name:.60} can start in {items} ways, and the limit for one token is {limit}"
            ));
        }
        // Each alternative that ends moves every item that waits for it, and each move searches the row.
        let waiting = uses[&symbol].min(budget.row_items) as u64;
        let (steps, limit) = (alternatives as u64 * waiting * waiting, budget.completion_steps);
        if steps > limit {
            return Err(format!(
                "rule {name:.60} has {alternatives} alternatives and {} uses, which can take {steps} steps \
                 for one token, and the limit is {limit}",
                uses[&symbol]
            ));
        }
    }
    Ok(size)
}

fn rules(grammar: &CGrammar, symbol: CSymIdx) -> impl Iterator<Item = &[CSymIdx]> {
    grammar.rules_of(symbol).iter().map(|&rule| grammar.rule_rhs(rule).0)
}

/// How many items expecting `symbol` adds to a row.
fn predicted(grammar: &CGrammar, symbol: CSymIdx, known: &mut HashMap<CSymIdx, usize>) -> usize {
    if let Some(&items) = known.get(&symbol) {
        return items;
    }
    // A rule that starts with itself adds nothing more.
    known.insert(symbol, 0);
    let (mut items, mut firsts) = (0usize, HashSet::new());
    for rule in rules(grammar, symbol) {
        let optional =
            rule.iter().take_while(|&&first| grammar.sym_data(first).is_nullable).count();
        for &first in rule.iter().take(optional + 1) {
            let below = if firsts.insert(first) { predicted(grammar, first, known) } else { 0 };
            items = items.saturating_add(below).saturating_add(1);
        }
    }
    known.insert(symbol, items);
    items
}
