//! Refusing a grammar that would overflow the stack.
//!
//! Compiling follows each rule into the rules that it uses, by recursion, both here and in llguidance. A stack
//! overflow cannot be caught, so the depth of that recursion is bounded first, by code that does not recurse.

use std::collections::HashMap;
use std::sync::LazyLock;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use regex_automata::meta::Regex;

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
        if depth > DEEPEST {
            return Err(format!(
                "its rules can nest {depth} or more levels deep, and the limit is {DEEPEST}"
            ));
        }
        for rule in component {
            depths[rule.index()] = depth;
        }
    }
    Ok(())
}

/// Fails if the rules of a grammar in llguidance's Lark could nest deeper than [`DEEPEST`].
pub(super) fn check_lark(text: &str) -> Result<(), String> {
    let mut outline = Outline::default();
    for token in LARK_TOKENS.find_iter(text) {
        outline.read(&text[token.range()]);
    }
    outline.use_latest_name();
    check(&outline.uses)
}

/// As [`check_lark`], for a text that this crate has written. No line of that nests its names in more than one pair of
/// brackets, so a text with few lines need not be read.
pub(super) fn check_written_lark(text: &str) -> Result<(), String> {
    if 2 * text.lines().count() <= DEEPEST { Ok(()) } else { check_lark(text) }
}

/// Matches the tokens of Lark that say which rule uses which: names, colons and brackets. It also
/// matches comments and literals, so that their contents are not mistaken for those. llguidance's
/// own parser of Lark cannot be used here, because it is private.
static LARK_TOKENS: LazyLock<Regex> = LazyLock::new(|| {
    let comment = r"(#|//)[^\n]*";
    let text = r#""(\\.|[^"\\])*"i?"#;
    let regex = r"/(\\.|[^/\\])+/[imslux]*";
    let special_token = r"<[^<>\s]+>";
    let name = r"_?[a-z][_a-z0-9-]*|_?[A-Z][_A-Z0-9-]*";
    let punctuation = r"::?|[(){}\[\]]";
    Regex::new(&[comment, text, regex, special_token, name, punctuation].join("|"))
        .expect("the pattern is valid")
});

/// An outline records which rules of a Lark grammar use which, token by token. It accepts any
/// text, and leaves the reporting of faults to llguidance.
#[derive(Default)]
struct Outline<'a> {
    uses: Uses,
    /// The node in `uses` of each name that has been seen.
    rules: HashMap<&'a str, NodeIndex>,
    scope: Scope,
    /// The scope outside each bracket that is open.
    outer_scopes: Vec<Scope>,
}

/// What an outline knows at one level of brackets.
#[derive(Clone, Copy, Default)]
struct Scope {
    /// The rule that is being defined.
    rule: Option<NodeIndex>,
    /// The last name read, whose role is not known yet. If a colon comes next, the name starts a
    /// definition. Otherwise it is a use by `rule`.
    latest_name: Option<NodeIndex>,
}

impl<'a> Outline<'a> {
    fn read(&mut self, token: &'a str) {
        match token {
            ":" => self.scope.rule = self.scope.latest_name.take(),
            "(" | "[" | "{" => {
                self.outer_scopes.push(self.scope);
                self.scope.latest_name = None;
            }
            ")" | "]" | "}" => {
                self.use_latest_name();
                self.scope = self.outer_scopes.pop().unwrap_or(self.scope);
            }
            name if is_name(name) => {
                self.use_latest_name();
                let rule = *self.rules.entry(name).or_insert_with(|| self.uses.add_node(1));
                self.scope.latest_name = Some(rule);
            }
            _ => {}
        }
    }

    /// Records the last name read as a use by the current rule. Each bracket that is open around
    /// the name adds a level to that rule.
    fn use_latest_name(&mut self) {
        if let Some(used) = self.scope.latest_name.take()
            && let Some(rule) = self.scope.rule
        {
            self.uses.add_edge(rule, used, ());
            self.uses[rule] = self.uses[rule].max(1 + self.outer_scopes.len());
        }
    }
}

/// Whether one of the [`LARK_TOKENS`] is the name of a rule or a terminal.
fn is_name(token: &str) -> bool {
    token.starts_with(|first: char| first == '_' || first.is_ascii_alphabetic())
}
