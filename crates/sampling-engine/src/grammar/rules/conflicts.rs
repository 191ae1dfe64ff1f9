//! Choosing the terminals that a greedy lexer cannot get wrong.
//!
//! The lexer ends a terminal only at a byte that no terminal can go on with. So a reading is lost exactly if some
//! terminal's text, with a byte that can follow it, is the start of a terminal. That longer one is taken apart, round
//! after round. Single characters are always safe.

use std::collections::{HashMap, HashSet};

use llguidance::derivre::{ExprRef, RegexAst, RegexBuilder};

use super::{Id, Node, Rules, class_pattern};

/// The work of one question about two expressions, and of all the questions. Past either, the answer is the safe one.
const QUESTION_FUEL: u64 = 20_000;
const TOTAL_WORK: usize = 4_000_000;

/// A set of bytes, as derivre lays one out.
type Bytes = [u32; 8];

fn add(bytes: &mut Bytes, more: Bytes) -> bool {
    let before = *bytes;
    bytes.iter_mut().zip(more).for_each(|(word, more)| *word |= more);
    before != *bytes
}

fn set_of(bytes: impl IntoIterator<Item = u8>) -> Bytes {
    bytes.into_iter().fold([0; 8], |mut set, byte| {
        set[usize::from(byte / 32)] |= 1 << (byte % 32);
        set
    })
}

/// Whether each node is a terminal where a rule has it. At first, all that are regular are.
pub(super) fn safe_terminals(
    rules: &mut Rules,
    root: Id,
    mut is_terminal: Vec<bool>,
) -> Result<Vec<bool>, String> {
    let (mut lexer, mut work) = (Expressions::default(), 0);
    while !is_terminal[root] {
        let terminals = terminals(rules, root, &is_terminal);
        let follows = following_bytes(rules, &mut work);
        let (atomic, plain): (Vec<Id>, Vec<Id>) =
            terminals.into_iter().partition(|&id| has_exception(rules, id, &mut HashSet::new()));
        let overruns = lexer.overruns(rules, &plain, &follows)?;
        let mut faulty = Vec::new();
        for &id in plain.iter().filter(|&&id| !is_one_character(&rules.0[id])) {
            work += rules.0.len();
            if work > TOTAL_WORK || lexer.meets(rules, id, overruns)? != Some(false) {
                faulty.push(id);
            }
        }
        if faulty.is_empty() {
            for id in atomic {
                let own = lexer.overruns(rules, &[id], &follows)?;
                if lexer.meets(rules, id, own)? == Some(true) {
                    return Err("free text that excludes something must be followed by fixed text that it excludes".into());
                }
            }
            break;
        }
        while let Some(id) = faulty.pop() {
            if let Node::Text(text) = rules.0[id].clone() {
                rules.0[id] = Node::Sequence(
                    text.chars().map(|character| rules.add(Node::Text(character.into()))).collect(),
                );
                is_terminal.resize(rules.0.len(), true);
            }
            is_terminal[id] = false;
            // With no work left for more rounds, it comes apart all at once.
            let parts = rules.0[id]
                .children()
                .into_iter()
                .filter(|&part| is_terminal[part] && !is_one_character(&rules.0[part]));
            faulty.extend(parts.filter(|_| work > TOTAL_WORK));
        }
    }
    Ok(is_terminal)
}

fn is_one_character(node: &Node) -> bool {
    matches!(node, Node::Class(_))
        || matches!(node, Node::Text(text) if text.chars().nth(1).is_none())
}

/// An exception exists only in the lexer, so such a terminal stays whole.
fn has_exception(rules: &Rules, id: Id, seen: &mut HashSet<Id>) -> bool {
    // The rules of GBNF, which are all that can be large, have none.
    !matches!(rules.0[id], Node::Rule(_))
        && seen.insert(id)
        && (matches!(rules.0[id], Node::Except(..))
            || rules.0[id].children().into_iter().any(|child| has_exception(rules, child, seen)))
}

fn terminals(rules: &Rules, root: Id, is_terminal: &[bool]) -> Vec<Id> {
    let (mut found, mut waiting, mut seen) = (Vec::new(), vec![root], HashSet::from([root]));
    while let Some(id) = waiting.pop() {
        match is_terminal[id] {
            true => found.push(id),
            false => waiting
                .extend(rules.0[id].children().into_iter().filter(|&child| seen.insert(child))),
        }
    }
    found
}

/// For each node, at least the bytes that can come next.
fn following_bytes(rules: &Rules, work: &mut usize) -> Vec<Bytes> {
    let count = rules.0.len();
    let (mut firsts, mut can_be_empty, mut follows) =
        (vec![[0; 8]; count], vec![false; count], vec![[0; 8]; count]);
    let lead_byte = |character: char| character.encode_utf8(&mut [0; 4]).as_bytes()[0];
    loop {
        *work += count;
        if *work > TOTAL_WORK {
            return vec![[u32::MAX; 8]; count];
        }
        let mut has_changed = false;
        for (id, node) in rules.0.iter().enumerate() {
            let children = node.children();
            let (mut first, is_empty) = match node {
                Node::Text(text) => (set_of(text.bytes().next()), text.is_empty()),
                Node::Class(class) => (
                    set_of(class.iter().flat_map(|it| lead_byte(it.start())..=lead_byte(it.end()))),
                    false,
                ),
                Node::Json(_) => (set_of(*b"{[\"-0123456789tfn"), false),
                Node::Token(_) => (set_of([u8::MAX]), false),
                Node::Sequence(_) => ([0; 8], children.iter().all(|&child| can_be_empty[child])),
                _ => (
                    [0; 8],
                    matches!(node, Node::Repeat(_, 0, _))
                        || children.iter().any(|&child| can_be_empty[child]),
                ),
            };
            let mut next = follows[id];
            for &child in children.iter().rev() {
                if let Node::Repeat(_, _, None | Some(2..)) = node {
                    add(&mut next, firsts[child]);
                }
                has_changed |= add(&mut follows[child], next);
                if let Node::Sequence(_) = node {
                    if !can_be_empty[child] {
                        (first, next) = Default::default();
                    }
                    add(&mut next, firsts[child]);
                }
                add(&mut first, firsts[child]);
            }
            has_changed |= add(&mut firsts[id], first) | (is_empty && !can_be_empty[id]);
            can_be_empty[id] |= is_empty;
        }
        if !has_changed {
            return follows;
        }
    }
}

/// The regular nodes as derivre's expressions.
struct Expressions {
    builder: RegexBuilder,
    known: HashMap<Id, ExprRef>,
}

impl Default for Expressions {
    fn default() -> Self {
        Self { builder: RegexBuilder::new(), known: HashMap::new() }
    }
}

impl Expressions {
    fn make(&mut self, expression: &RegexAst) -> Result<ExprRef, String> {
        self.builder.mk(expression).map_err(|error| error.to_string())
    }

    fn of(&mut self, rules: &Rules, id: Id) -> Result<RegexAst, String> {
        if let Some(&known) = self.known.get(&id) {
            return Ok(RegexAst::ExprRef(known));
        }
        let mut parts: Vec<RegexAst> = rules.0[id]
            .children()
            .into_iter()
            .map(|child| self.of(rules, child))
            .collect::<Result<_, _>>()?;
        let made = self.make(&match rules.0[id] {
            Node::Text(ref text) => RegexAst::Literal(text.clone()),
            Node::Class(ref class) => RegexAst::Regex(class_pattern(class)),
            Node::Choice(_) => RegexAst::Or(parts),
            Node::Repeat(_, fewest, most) => {
                RegexAst::Repeat(parts.remove(0).into(), fewest, most.unwrap_or(u32::MAX))
            }
            Node::Except(..) => {
                RegexAst::And(vec![parts.remove(0), RegexAst::Not(parts.remove(0).into())])
            }
            _ => RegexAst::Concat(parts),
        })?;
        self.known.insert(id, made);
        Ok(RegexAst::ExprRef(made))
    }

    /// The texts that start with one of the terminals, and a byte that can follow it.
    fn overruns(
        &mut self,
        rules: &Rules,
        terminals: &[Id],
        follows: &[Bytes],
    ) -> Result<ExprRef, String> {
        let overrun = |&id: &Id| {
            let not_empty = RegexAst::And(vec![
                self.of(rules, id)?,
                RegexAst::Not(RegexAst::EmptyString.into()),
            ]);
            Ok(RegexAst::Concat(vec![not_empty, RegexAst::ByteSet(follows[id].to_vec())]))
        };
        let starts = terminals.iter().map(overrun).collect::<Result<_, String>>()?;
        let anything = RegexAst::Not(RegexAst::NoMatch.into());
        self.make(&RegexAst::Concat(vec![RegexAst::Or(starts), anything]))
    }

    /// Whether a terminal matches one of `texts`, unless that is too much work to tell.
    fn meets(&mut self, rules: &Rules, id: Id, texts: ExprRef) -> Result<Option<bool>, String> {
        let own = self.of(rules, id)?;
        let both = self.make(&RegexAst::And(vec![own, RegexAst::ExprRef(texts)]))?;
        Ok(self
            .builder
            .to_regex_limited(both, QUESTION_FUEL)
            .ok()
            .map(|mut both| !both.always_empty()))
    }
}
