//! Choosing the terminals that a greedy lexer cannot get wrong.
//!
//! The lexer ends a terminal only at a byte that no terminal can go on with. For example, it reads
//! all of `aaa` as the first terminal of `"a"+ "a"`, and so refuses a valid text.
//!
//! Call a terminal's text, followed by a byte that can come after that terminal, an *overrun*. A
//! reading is lost exactly if some terminal matches a text that starts with an overrun. Each round
//! finds the terminals that do, and takes them apart: such a node becomes a rule of the parser, and
//! its children become terminals. The rounds end because a single character is always safe.

use std::collections::{HashMap, HashSet};

use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};

use super::following::{ByteSet, following_bytes};
use super::{Node, NodeId, Rules};
use crate::grammar::literals::class_pattern;

/// The fuel that derivre may spend on whether two expressions share a text. A terminal for which
/// that is not enough is taken apart, which is always safe.
const QUESTION_FUEL: u64 = 20_000;

/// The most work for a whole grammar, counted in nodes visited. Past it, the terminals are taken
/// apart into single characters without any more questions.
pub(super) const TOTAL_WORK: usize = 4_000_000;

/// Returns whether each node is a terminal where a rule of the parser uses it. `is_terminal` starts
/// out true for every regular node. The result is `None` if a terminal that cannot be taken apart runs past its end.
pub(super) fn safe_terminals(
    rules: &mut Rules,
    root: NodeId,
    mut is_terminal: Vec<bool>,
) -> Result<Option<Vec<bool>>, String> {
    let mut expressions = Expressions::new();
    let mut work = 0;
    // A grammar that is one terminal has no neighbouring terminals to confuse.
    while !is_terminal[root] {
        let terminals = terminals_in_use(rules, root, &is_terminal);
        let follows = following_bytes(rules, &mut work, TOTAL_WORK);
        let (indivisible, divisible): (Vec<NodeId>, Vec<NodeId>) =
            terminals.into_iter().partition(|&id| has_exception(rules, id, &mut HashSet::new()));

        let overruns = expressions.overruns(rules, &divisible, &follows)?;
        let mut conflicting = Vec::new();
        for &id in &divisible {
            if is_one_character(&rules.nodes[id]) {
                continue;
            }
            work += rules.nodes.len();
            if work > TOTAL_WORK || expressions.matches_any(rules, id, overruns)? != Some(false) {
                conflicting.push(id);
            }
        }

        if conflicting.is_empty() {
            if any_overruns_itself(&mut expressions, rules, &indivisible, &follows)? {
                return Ok(None);
            }
            break;
        }
        let is_out_of_work = work > TOTAL_WORK;
        take_apart(rules, &mut is_terminal, conflicting, is_out_of_work);
    }
    Ok(Some(is_terminal))
}

/// Whether one of `terminals` is known to run past its own end.
fn any_overruns_itself(
    expressions: &mut Expressions,
    rules: &Rules,
    terminals: &[NodeId],
    follows: &[ByteSet],
) -> Result<bool, String> {
    for &id in terminals {
        let own_overruns = expressions.overruns(rules, &[id], follows)?;
        if expressions.matches_any(rules, id, own_overruns)? == Some(true) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Turns each of `terminals` into a rule of the parser. With `down_to_characters`, their
/// descendants are taken apart too, so that no more rounds are needed for them.
fn take_apart(
    rules: &mut Rules,
    is_terminal: &mut Vec<bool>,
    mut terminals: Vec<NodeId>,
    down_to_characters: bool,
) {
    while let Some(id) = terminals.pop() {
        // A text has no children to become terminals, so it is first split into its characters.
        if let Node::Text(text) = rules.nodes[id].clone() {
            let characters =
                text.chars().map(|character| rules.add(Node::Text(character.into()))).collect();
            rules.nodes[id] = Node::Sequence(characters);
            is_terminal.resize(rules.nodes.len(), true);
        }
        is_terminal[id] = false;
        if down_to_characters {
            for child in rules.nodes[id].children() {
                if is_terminal[child] && !is_one_character(&rules.nodes[child]) {
                    terminals.push(child);
                }
            }
        }
    }
}

/// Whether a node is a class, or a text of at most one character.
fn is_one_character(node: &Node) -> bool {
    match node {
        Node::Class(_) => true,
        Node::Text(text) => text.chars().nth(1).is_none(),
        _ => false,
    }
}

/// Whether a node is or holds a [`Node::Except`]. Only the lexer can match an exception, so a
/// terminal that has one cannot be taken apart.
fn has_exception(rules: &Rules, id: NodeId, seen: &mut HashSet<NodeId>) -> bool {
    let node = &rules.nodes[id];
    // A regular rule with a name comes from GBNF without tokens, which has no exceptions. Skipping those keeps
    // this search short, as nothing else in a grammar can be large.
    if matches!(node, Node::Rule(_)) || !seen.insert(id) {
        return false;
    }
    matches!(node, Node::Except { .. })
        || node.children().into_iter().any(|child| has_exception(rules, child, seen))
}

/// The terminals that the rules of the parser use, starting from `root`.
fn terminals_in_use(rules: &Rules, root: NodeId, is_terminal: &[bool]) -> Vec<NodeId> {
    let mut terminals = Vec::new();
    let mut unvisited = vec![root];
    let mut seen = HashSet::from([root]);
    while let Some(id) = unvisited.pop() {
        if is_terminal[id] {
            terminals.push(id);
            continue;
        }
        for child in rules.nodes[id].children() {
            if seen.insert(child) {
                unvisited.push(child);
            }
        }
    }
    terminals
}

/// The regular nodes as expressions of derivre, llguidance's library of regular expressions, which
/// can intersect and negate them.
struct Expressions {
    builder: RegexBuilder,
    /// The expression of each node that has been converted.
    known: HashMap<NodeId, ExprRef>,
}

impl Expressions {
    fn new() -> Self {
        Self { builder: RegexBuilder::new(), known: HashMap::new() }
    }

    fn build(&mut self, expression: &RegexAst) -> Result<ExprRef, String> {
        self.builder.mk(expression).map_err(|error| error.to_string())
    }

    /// Returns the expression of a regular node.
    fn of_node(&mut self, rules: &Rules, id: NodeId) -> Result<RegexAst, String> {
        if let Some(&known) = self.known.get(&id) {
            return Ok(RegexAst::ExprRef(known));
        }
        let node = &rules.nodes[id];
        let mut children = Vec::new();
        for child in node.children() {
            children.push(self.of_node(rules, child)?);
        }
        let expression = match node {
            Node::Text(text) => RegexAst::Literal(text.clone()),
            Node::Class(class) => RegexAst::Regex(class_pattern(class)),
            Node::Choice(_) => RegexAst::Or(children),
            Node::Repeat(_, times) => {
                // derivre takes `u32::MAX` to mean that there is no upper limit.
                let most = times.most.unwrap_or(u32::MAX);
                RegexAst::Repeat(children.remove(0).into(), times.fewest, most)
            }
            Node::Except { .. } => {
                let kept = children.remove(0);
                let removed = children.remove(0);
                RegexAst::And(vec![kept, RegexAst::Not(removed.into())])
            }
            // Only sequences and named rules are left, as JSON and tokens are not regular.
            _ => RegexAst::Concat(children),
        };
        let built = self.build(&expression)?;
        self.known.insert(id, built);
        Ok(RegexAst::ExprRef(built))
    }

    /// Returns an expression for the texts that start with an overrun of one of `terminals`: a text
    /// of that terminal that is not empty, and then a byte that can follow the terminal.
    fn overruns(
        &mut self,
        rules: &Rules,
        terminals: &[NodeId],
        follows: &[ByteSet],
    ) -> Result<ExprRef, String> {
        let mut overruns = Vec::new();
        for &id in terminals {
            let not_empty = RegexAst::Not(RegexAst::EmptyString.into());
            let text = RegexAst::And(vec![self.of_node(rules, id)?, not_empty]);
            let next_byte = RegexAst::ByteSet(follows[id].0.to_vec());
            overruns.push(RegexAst::Concat(vec![text, next_byte]));
        }
        let anything = RegexAst::Not(RegexAst::NoMatch.into());
        self.build(&RegexAst::Concat(vec![RegexAst::Or(overruns), anything]))
    }

    /// Whether the terminal `id` matches any of `texts`. `None` means that [`QUESTION_FUEL`] was
    /// not enough to tell.
    fn matches_any(
        &mut self,
        rules: &Rules,
        id: NodeId,
        texts: ExprRef,
    ) -> Result<Option<bool>, String> {
        let terminal = self.of_node(rules, id)?;
        let both = self.build(&RegexAst::And(vec![terminal, RegexAst::ExprRef(texts)]))?;
        match self.builder.to_regex_limited(both, QUESTION_FUEL) {
            Ok(mut both) => Ok(Some(!both.always_empty())),
            Err(_) => Ok(None),
        }
    }
}
