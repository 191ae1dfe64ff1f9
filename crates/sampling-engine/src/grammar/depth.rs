//! Refusing a grammar that would overflow the stack.
//!
//! Compiling follows each rule into the rules that it uses, by recursion. A stack
//! overflow cannot be caught, so the depth of that recursion is bounded first, by code that does not recurse.

use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

/// The most levels of rules, brackets and repetitions inside each other.
const DEEPEST: usize = 10_000;

/// The graph of which rule uses which. A node is a rule, and its weight is the number of levels
/// that the rule adds. An edge leads from a rule to one that it uses.
pub(super) type Uses = DiGraph<usize, ()>;

/// Fails if a walk that enters no rule twice could go deeper than [`DEEPEST`].
pub(super) fn check(uses: &Uses) -> Result<(), String> {
    let mut depths = vec![0; uses.node_count()];
    // Rules that use each other in a circle form one component, and a walk might pass through all of them.
    // `kosaraju_scc` gives each component after all those that it uses, so their depths are known.
    for component in kosaraju_scc(uses) {
        let own_levels: usize = component.iter().map(|&rule| uses[rule]).sum();
        let used_rules = component.iter().flat_map(|&rule| uses.neighbors(rule));
        let deepest_used = used_rules.map(|rule| depths[rule.index()]).max().unwrap_or(0);
        let depth = own_levels + deepest_used;
        check_levels(depth)?;
        for rule in component {
            depths[rule.index()] = depth;
        }
    }
    Ok(())
}

/// Fails if `depth` levels are more than [`DEEPEST`].
pub(super) fn check_levels(depth: usize) -> Result<(), String> {
    if depth > DEEPEST {
        return Err(format!(
            "its rules can nest {depth} or more levels deep, and the limit is {DEEPEST}"
        ));
    }
    Ok(())
}
