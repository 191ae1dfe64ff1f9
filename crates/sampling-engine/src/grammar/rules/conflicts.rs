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

use llguidance::derivre::raw::RelevanceCache;
use llguidance::derivre::{AlphabetInfo, ExprRef};

use super::following::{ByteSet, following_bytes};
use super::{Node, NodeId, Rules, STEPS_PER_NODE};
use crate::grammar::allowance::Allowance;
use crate::grammar::terminals::Terminals;

/// The fuel that derivre may spend on whether two expressions share a text. A terminal for which
/// that is not enough is taken apart, which is always safe.
const QUESTION_FUEL: u64 = 20_000;

/// The fuel for all the questions about one grammar. Past it, every terminal is taken apart into single characters.
const TOTAL_FUEL: u64 = 600_000;

/// The most work for a whole grammar, counted in nodes visited. Past it, the terminals are taken
/// apart into single characters without any more questions.
pub(super) const TOTAL_WORK: usize = 4_000_000;

/// Returns whether each node is a terminal where a rule of the parser uses it. `is_terminal` starts
/// out true for every regular node. The result is `None` if a terminal that cannot be taken apart runs past its end.
pub(super) fn safe_terminals(
    rules: &mut Rules<'_>,
    root: NodeId,
    mut is_terminal: Vec<bool>,
) -> Result<Option<Vec<bool>>, String> {
    let mut expressions = Expressions::new(rules.allowance)?;
    let mut work = 0;
    // A grammar that is one terminal has no neighbouring terminals to confuse.
    while !is_terminal[root] {
        let terminals = terminals_in_use(rules, root, &is_terminal);
        let follows = following_bytes(rules, &mut work, TOTAL_WORK);
        let (indivisible, divisible): (Vec<NodeId>, Vec<NodeId>) =
            terminals.into_iter().partition(|&id| has_exception(rules, id, &mut HashSet::new()));

        let overruns = expressions.overruns(rules, &divisible, &follows)?;
        let mut conflicting: Vec<NodeId> =
            divisible.into_iter().filter(|&id| !is_one_character(&rules.nodes[id])).collect();
        work += expressions.terminals.builder().exprset().len();
        if work <= TOTAL_WORK {
            let questions: Vec<_> = conflicting.iter().map(|&id| (id, overruns)).collect();
            let mut answers = expressions.match_any(rules, &questions)?.into_iter();
            conflicting.retain(|_| answers.next() != Some(Some(false)));
        }

        if conflicting.is_empty() {
            if any_overruns_itself(&mut expressions, rules, &indivisible, &follows)? {
                return Ok(None);
            }
            break;
        }
        let is_out_of_work = work > TOTAL_WORK || expressions.fuel == 0;
        take_apart(rules, &mut is_terminal, conflicting, is_out_of_work)?;
    }
    Ok(Some(is_terminal))
}

/// Whether one of `terminals` is known to run past its own end.
fn any_overruns_itself(
    expressions: &mut Expressions<'_>,
    rules: &Rules<'_>,
    terminals: &[NodeId],
    follows: &[ByteSet],
) -> Result<bool, String> {
    let mut questions = Vec::new();
    for &id in terminals {
        questions.push((id, expressions.overruns(rules, &[id], follows)?));
    }
    // These terminals cannot be taken apart, so they get fuel even if the others have used it all.
    expressions.fuel = TOTAL_FUEL;
    Ok(expressions.match_any(rules, &questions)?.contains(&Some(true)))
}

/// Turns each of `terminals` into a rule of the parser. With `down_to_characters`, their
/// descendants are taken apart too, so that no more rounds are needed for them.
fn take_apart(
    rules: &mut Rules<'_>,
    is_terminal: &mut Vec<bool>,
    mut terminals: Vec<NodeId>,
    down_to_characters: bool,
) -> Result<(), String> {
    while let Some(id) = terminals.pop() {
        if !is_terminal[id] {
            continue;
        }
        // A text has no children to become terminals, so it is first split into its characters.
        if let Node::Text(text) = rules.nodes[id].clone() {
            rules.allowance.check_room_for(STEPS_PER_NODE * text.len())?;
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
    Ok(())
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
fn has_exception(rules: &Rules<'_>, id: NodeId, seen: &mut HashSet<NodeId>) -> bool {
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
fn terminals_in_use(rules: &Rules<'_>, root: NodeId, is_terminal: &[bool]) -> Vec<NodeId> {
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
struct Expressions<'a> {
    terminals: Terminals<'a>,
    /// The expression of each node that has been converted.
    known: HashMap<NodeId, ExprRef>,
    /// What is left of [`TOTAL_FUEL`].
    fuel: u64,
}

impl<'a> Expressions<'a> {
    fn new(allowance: &'a Allowance) -> Result<Self, String> {
        Ok(Self { terminals: Terminals::new(allowance)?, known: HashMap::new(), fuel: TOTAL_FUEL })
    }

    /// Returns the expression of a regular node.
    fn of_node(&mut self, rules: &Rules<'_>, id: NodeId) -> Result<ExprRef, String> {
        if let Some(&known) = self.known.get(&id) {
            return Ok(known);
        }
        let node = &rules.nodes[id];
        let mut children = Vec::new();
        for child in node.children() {
            children.push(self.of_node(rules, child)?);
        }
        let terminals = &mut self.terminals;
        let expression = match node {
            Node::Text(text) => terminals.text(text.as_bytes())?,
            Node::Class(class) => terminals.class(class)?,
            Node::Choice(_) => terminals.choice(&children)?,
            Node::Repeat(_, times) => terminals.repeat(children[0], times.fewest, times.most)?,
            Node::Except { .. } => {
                let others = terminals.negation(children[1])?;
                terminals.intersection(&[children[0], others])?
            }
            // Only sequences and named rules are left, as JSON and tokens are not regular.
            _ => terminals.sequence(&children)?,
        };
        self.known.insert(id, expression);
        Ok(expression)
    }

    /// Returns an expression for the texts that start with an overrun of one of `terminals`: a text
    /// of that terminal that is not empty, and then a byte that can follow the terminal.
    fn overruns(
        &mut self,
        rules: &Rules<'_>,
        terminals: &[NodeId],
        follows: &[ByteSet],
    ) -> Result<ExprRef, String> {
        let mut overruns = Vec::new();
        for &id in terminals {
            let mut text = self.of_node(rules, id)?;
            if self.terminals.builder().is_nullable(text) {
                let not_empty = self.terminals.negation(ExprRef::EMPTY_STRING)?;
                text = self.terminals.intersection(&[text, not_empty])?;
            }
            let next_byte = self.terminals.byte_set(follows[id].0)?;
            overruns.push(self.terminals.sequence(&[text, next_byte])?);
        }
        let any_overrun = self.terminals.choice(&overruns)?;
        self.terminals.sequence(&[any_overrun, ExprRef::ANY_BYTE_STRING])
    }

    /// Says for each pair of a terminal and some texts whether the terminal matches any of them. `None` means that
    /// the fuel was not enough to tell.
    fn match_any(
        &mut self,
        rules: &Rules<'_>,
        questions: &[(NodeId, ExprRef)],
    ) -> Result<Vec<Option<bool>>, String> {
        let mut shared_texts = Vec::new();
        for &(id, texts) in questions {
            let terminal = self.of_node(rules, id)?;
            shared_texts.push(self.terminals.intersection(&[terminal, texts])?);
        }
        if questions.is_empty() {
            return Ok(Vec::new());
        }
        // The search runs on one copy of the expressions, so that the questions share what it finds out.
        let built = self.terminals.builder().exprset().clone();
        let (_, mut expressions, shared_texts) = AlphabetInfo::from_exprset(built, &shared_texts);
        let mut search = RelevanceCache::new();
        let mut answers = vec![None; questions.len()];
        for (answer, texts) in answers.iter_mut().zip(shared_texts) {
            if self.fuel == 0 {
                break;
            }
            let before = expressions.cost();
            *answer = search.is_non_empty_limited(&mut expressions, texts, QUESTION_FUEL).ok();
            self.fuel = self.fuel.saturating_sub(expressions.cost() - before);
        }
        Ok(answers)
    }
}
