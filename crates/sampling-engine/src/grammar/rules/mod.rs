//! Translating grammars whose rules match characters, with no lexer, to llguidance's Lark.
//!
//! [`gbnf`] and [`tags`] read such a grammar into a graph of [`Node`]s. llguidance is fast only if
//! its lexer does most of the work, but that lexer is greedy and never goes back. The translation
//! therefore has three steps:
//!
//! 1. Each regular part of the graph becomes a terminal, which the lexer matches.
//! 2. [`conflicts`] takes apart each terminal that could swallow text that belongs to another.
//! 3. [`lark`] writes the result.

mod conflicts;
mod following;
mod free_text;
pub(super) mod gbnf;
mod lark;
mod numbers;
mod pattern;
pub(super) mod tags;
mod tokens;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::allowance::Allowance;
use super::depth::{self, Uses};
use super::values::Lark;
use crate::vocabulary::TokenTable;
use free_text::FreeText;
use tokens::TokenSet;

/// The memory of one node, with all that is found out about it.
const STEPS_PER_NODE: usize = 250;

/// The index of a node in its [`Rules`].
type NodeId = usize;

/// One part of a grammar, which matches a set of texts.
#[derive(Clone)]
enum Node {
    /// Matches exactly this text.
    Text(String),
    /// Matches one character of the class.
    Class(ClassUnicode),
    /// Matches its parts one after another. With no parts, it matches the empty text.
    Sequence(Vec<NodeId>),
    /// Matches any one of its parts. With no parts, it matches nothing.
    Choice(Vec<NodeId>),
    /// Matches a node several times in a row.
    Repeat(NodeId, Times),
    /// A named rule, which matches what its body does. Every cycle in the graph goes through one.
    Rule(NodeId),
    /// Matches what `kept` matches and `removed` does not. Both nodes are regular.
    Except { kept: NodeId, removed: NodeId },
    /// Matches a value that fits a schema. `rule` is the name of its rule among the grammar's `values`.
    Values { rule: String, is_tagged: bool },
    /// Matches one token of the set.
    Token(TokenSet),
}

/// How many times a [`Node::Repeat`] matches its node.
#[derive(Clone, Copy, PartialEq)]
struct Times {
    fewest: u32,
    /// `None` means that there is no upper limit.
    most: Option<u32>,
}

impl Times {
    const OPTIONAL: Self = Self { fewest: 0, most: Some(1) };
    const ZERO_OR_MORE: Self = Self { fewest: 0, most: None };
    const ONE_OR_MORE: Self = Self { fewest: 1, most: None };
}

impl Node {
    /// The memory that the node holds beside its own size.
    fn heap_bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Class(class) => size_of_val(class.ranges()),
            Self::Sequence(parts) | Self::Choice(parts) => 4 * size_of_val(&parts[..]),
            Self::Token(TokenSet::AllBut(ids) | TokenSet::SpecialBut(ids)) => size_of_val(&ids[..]),
            _ => 0,
        }
    }

    fn children(&self) -> Vec<NodeId> {
        match *self {
            Self::Sequence(ref parts) | Self::Choice(ref parts) => parts.clone(),
            Self::Repeat(inner, _) | Self::Rule(inner) => vec![inner],
            Self::Except { kept, removed } => vec![kept, removed],
            Self::Text(_) | Self::Class(_) | Self::Values { .. } | Self::Token(_) => Vec::new(),
        }
    }
}

/// A node that has been rewritten as `looping rule | exit`, for some rule that it may end with.
struct TailSplit {
    /// What comes before the rule, in the alternatives that end with it. `None` if none does.
    looping: Option<NodeId>,
    /// The alternatives that do not end with the rule. `None` if all of them do.
    exit: Option<NodeId>,
}

/// A grammar as a graph of nodes.
struct Rules<'a> {
    nodes: Vec<Node>,
    /// The lines that have been written for the schemas in the grammar.
    values: Lark,
    /// The free texts that can be spelled out, should the lexer be unable to match them.
    free_texts: Vec<FreeText>,
    /// Adding a node draws on this and cannot fail, so whatever adds many nodes has to check it.
    allowance: &'a Allowance,
}

impl<'a> Rules<'a> {
    fn new(allowance: &'a Allowance) -> Self {
        Self { nodes: Vec::new(), values: Lark::new(allowance), free_texts: Vec::new(), allowance }
    }

    fn add(&mut self, node: Node) -> NodeId {
        self.allowance.record(STEPS_PER_NODE + node.heap_bytes());
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn text(&mut self, text: &str) -> NodeId {
        self.add(Node::Text(text.into()))
    }

    /// Returns a node that matches `parts` one after another.
    fn sequence(&mut self, parts: impl IntoIterator<Item = NodeId>) -> NodeId {
        /// A part that is a sequence of up to this many nodes is spliced in, because neighbours can
        /// join in one terminal only if they are in one list. Copying longer ones would add up.
        const LONGEST_SPLICED: usize = 16;
        let mut flat = Vec::new();
        for part in parts {
            match &self.nodes[part] {
                Node::Sequence(inner) if inner.len() <= LONGEST_SPLICED => flat.extend(inner),
                _ => flat.push(part),
            }
        }
        if let [only] = flat[..] { only } else { self.add(Node::Sequence(flat)) }
    }

    /// Returns a node that matches any one of `parts`.
    fn choice(&mut self, parts: Vec<NodeId>) -> NodeId {
        if let [only] = parts[..] { only } else { self.add(Node::Choice(parts)) }
    }

    fn repeat(&mut self, inner: NodeId, times: Times) -> NodeId {
        self.add(Node::Repeat(inner, times))
    }

    fn any_character(&mut self) -> NodeId {
        self.add(Node::Class(ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)])))
    }

    /// Gives `rule` its body. A rule that ends with itself, as in `r ::= a r | b`, is rewritten as
    /// the loop `a* b`, because a loop can be part of a terminal and recursion cannot.
    fn define(&mut self, rule: NodeId, mut body: NodeId) {
        let split = self.split_tail(body, rule);
        if let Some(looping) = split.looping {
            let loops = self.repeat(looping, Times::ZERO_OR_MORE);
            // With no exit, this choice is empty and the rule matches nothing.
            let exit = self.choice(Vec::from_iter(split.exit));
            body = self.sequence([loops, exit]);
        }
        self.nodes[rule] = Node::Rule(body);
    }

    /// Separates the alternatives of the node `id` that end with `rule` from those that do not.
    fn split_tail(&mut self, id: NodeId, rule: NodeId) -> TailSplit {
        if id == rule {
            return TailSplit { looping: Some(self.sequence([])), exit: None };
        }
        let whole = TailSplit { looping: None, exit: Some(id) };
        let split = match self.nodes[id].clone() {
            Node::Choice(parts) => self.split_choice_tail(parts, rule),
            Node::Repeat(inner, Times::OPTIONAL) => {
                let inner = self.split_tail(inner, rule);
                let mut exits = Vec::from_iter(inner.exit);
                exits.push(self.sequence([]));
                TailSplit { looping: inner.looping, exit: Some(self.choice(exits)) }
            }
            Node::Sequence(mut parts) => {
                let Some(last) = parts.pop() else { return whole };
                let last = self.split_tail(last, rule);
                let Some(looping) = last.looping else { return whole };
                let start = self.add(Node::Sequence(parts));
                TailSplit {
                    looping: Some(self.sequence([start, looping])),
                    exit: last.exit.map(|exit| self.sequence([start, exit])),
                }
            }
            _ => return whole,
        };
        if split.looping.is_some() { split } else { whole }
    }

    /// Splits each of a choice's `parts` at `rule`, and gathers the pieces of each kind in a choice.
    fn split_choice_tail(&mut self, parts: Vec<NodeId>, rule: NodeId) -> TailSplit {
        let mut loopings = Vec::new();
        let mut exits = Vec::new();
        for part in parts {
            let split = self.split_tail(part, rule);
            if let Some(looping) = split.looping {
                loopings.push(looping);
            }
            if let Some(exit) = split.exit {
                exits.push(exit);
            }
        }
        let looping = if loopings.is_empty() { None } else { Some(self.choice(loopings)) };
        let exit = if exits.is_empty() { None } else { Some(self.choice(exits)) };
        TailSplit { looping, exit }
    }

    /// Writes the grammar that starts at `root` in llguidance's Lark.
    fn into_lark(mut self, root: NodeId, table: &TokenTable) -> Result<String, String> {
        self.spell_out_numbers()?;
        self.read_token_loops_as_text(table)?;
        let mut is_terminal = self.terminals(root)?;
        if is_terminal.is_none() && self.spell_out_free_texts()? {
            is_terminal = self.terminals(root)?;
        }
        let is_terminal = is_terminal.ok_or(
            "free text that excludes something, and has max_chars or excludes very much, must be followed by fixed text that it excludes",
        )?;
        Ok(lark::write(&self, root, &is_terminal, table)? + &self.values.lines)
    }

    /// Returns whether each node is a terminal, or `None` if the lexer would run past the end of some free text.
    fn terminals(&mut self, root: NodeId) -> Result<Option<Vec<bool>>, String> {
        self.allowance.check_room_for(0)?;
        // The steps below recurse over the graph, so its depth is checked first.
        depth::check(&self.uses())?;
        let mut known = vec![None; self.nodes.len()];
        let mut is_regular: Vec<bool> =
            (0..self.nodes.len()).map(|id| self.is_regular(id, &mut known)).collect();
        self.join_regular_neighbours(&mut is_regular);
        conflicts::safe_terminals(self, root, is_regular)
    }

    /// The graph for the check of depth. Each node is one level, because it becomes a rule of its
    /// own in Lark.
    fn uses(&self) -> Uses {
        let mut uses = Uses::new();
        let rules: Vec<_> = self.nodes.iter().map(|_| uses.add_node(1)).collect();
        for (node, &rule) in self.nodes.iter().zip(&rules) {
            for child in node.children() {
                uses.add_edge(rule, rules[child], ());
            }
        }
        uses
    }

    /// Whether a node can be written as a regular expression, which it can unless it leads to a
    /// cycle, a JSON Schema or a token. `known` holds the answers found so far.
    fn is_regular(&self, id: NodeId, known: &mut [Option<bool>]) -> bool {
        if let Some(is_regular) = known[id] {
            return is_regular;
        }
        // A descendant that reaches this node again is in a cycle with it, and so is not regular.
        known[id] = Some(false);
        let node = &self.nodes[id];
        let is_regular = !matches!(node, Node::Values { .. } | Node::Token(_))
            && node.children().into_iter().all(|child| self.is_regular(child, known));
        known[id] = Some(is_regular);
        is_regular
    }

    /// Groups the regular parts of each sequence and choice that is not regular as a whole, so that
    /// each group can be a single terminal. `is_regular` grows to cover the new nodes.
    fn join_regular_neighbours(&mut self, is_regular: &mut Vec<bool>) {
        for id in 0..self.nodes.len() {
            if is_regular[id] {
                continue;
            }
            self.nodes[id] = match self.nodes[id].clone() {
                Node::Sequence(parts) => self.join_runs(&parts, Node::Sequence, is_regular),
                Node::Choice(mut parts) => {
                    // The order of a choice does not matter, so all its regular parts can join.
                    parts.sort_by_key(|&part| is_regular[part]);
                    self.join_runs(&parts, Node::Choice, is_regular)
                }
                _ => continue,
            };
            is_regular.resize(self.nodes.len(), true);
        }
    }

    /// Returns `make(parts)`, with each run of regular parts moved into a node of the same kind.
    fn join_runs(
        &mut self,
        parts: &[NodeId],
        make: fn(Vec<NodeId>) -> Node,
        is_regular: &[bool],
    ) -> Node {
        let mut joined = Vec::new();
        for run in parts.chunk_by(|&left, &right| is_regular[left] && is_regular[right]) {
            let part = if let [only] = *run { only } else { self.add(make(run.to_vec())) };
            joined.push(part);
        }
        make(joined)
    }
}
