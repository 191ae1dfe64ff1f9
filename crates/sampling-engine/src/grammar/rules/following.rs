//! Finding the bytes that can come after each node: the FOLLOW sets of parsing theory.
//!
//! Three facts are kept for each node: whether it can match the empty text, the bytes that it can
//! start with, and the bytes that can follow it. Each depends on the facts of other nodes, and the
//! graph has cycles. So all three start out empty, and passes over the nodes add to them until a
//! pass adds nothing. A set may end up with too many bytes, but never with too few.

use llguidance::toktrie::TokTrie;

use super::{Node, NodeId, Rules, Times};

/// The bytes that a JSON value can start with.
const JSON_FIRST_BYTES: [u8; 17] = *b"{[\"-0123456789tfn";

/// The bytes that tagged arguments can start with: white space, a tag, or a special token.
const TAGGED_FIRST_BYTES: [u8; 6] =
    [b' ', b'\t', b'\n', b'\r', b'<', TokTrie::SPECIAL_TOKEN_MARKER];

/// A set of bytes, laid out as derivre wants it: `byte` is bit `byte % 32` of word `byte / 32`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ByteSet(pub(super) [u32; 8]);

impl ByteSet {
    const EMPTY: Self = Self([0; 8]);
    const ALL: Self = Self([u32::MAX; 8]);

    fn of(bytes: impl IntoIterator<Item = u8>) -> Self {
        let mut set = Self::EMPTY;
        for byte in bytes {
            set.0[usize::from(byte / 32)] |= 1 << (byte % 32);
        }
        set
    }

    /// Whether the set has a byte of text, and not only the one that starts a token.
    pub(super) fn has_text(self) -> bool {
        let mut of_tokens = Self::of([TokTrie::SPECIAL_TOKEN_MARKER]);
        of_tokens.insert_all(self)
    }

    /// Whether the set has one of `bytes`.
    pub(super) fn has_any(self, bytes: &[u8]) -> bool {
        bytes.iter().any(|&byte| self.0[usize::from(byte / 32)] & (1 << (byte % 32)) != 0)
    }

    /// Adds the bytes of `other`, and returns whether any of them was new.
    fn insert_all(&mut self, other: Self) -> bool {
        let before = *self;
        for (word, other_word) in self.0.iter_mut().zip(other.0) {
            *word |= other_word;
        }
        *self != before
    }
}

/// Returns, for each node, a set that has every byte that can come next after it.
///
/// Each pass adds the size of the nodes to `work`. If that goes past `most_work`, the search gives
/// up and says that any byte can follow any node.
pub(super) fn following_bytes(
    rules: &Rules<'_>,
    work: &mut usize,
    most_work: usize,
) -> Vec<ByteSet> {
    let count = rules.nodes.len();
    let mut facts = NodeFacts {
        can_be_empty: vec![false; count],
        first_bytes: vec![ByteSet::EMPTY; count],
        following_bytes: vec![ByteSet::EMPTY; count],
    };
    let size: usize = rules.nodes.iter().map(|node| 1 + node.heap_bytes() / 64).sum();
    loop {
        *work += size;
        if *work > most_work {
            return vec![ByteSet::ALL; count];
        }
        let mut has_changed = false;
        for (id, node) in rules.nodes.iter().enumerate() {
            has_changed |= facts.update(id, node);
        }
        if !has_changed {
            return facts.following_bytes;
        }
    }
}

/// What is known so far about the nodes. Each list is indexed by [`NodeId`].
struct NodeFacts {
    can_be_empty: Vec<bool>,
    first_bytes: Vec<ByteSet>,
    following_bytes: Vec<ByteSet>,
}

impl NodeFacts {
    /// Derives a node's first bytes and emptiness from its children, and passes down to each child
    /// the bytes that can follow it. Returns whether that added anything.
    fn update(&mut self, id: NodeId, node: &Node) -> bool {
        let children = node.children();
        let can_be_empty = self.matches_empty_text(node, &children);
        let is_sequence = matches!(node, Node::Sequence(_));
        let can_follow_itself =
            matches!(node, Node::Repeat(_, Times { most: None | Some(2..), .. }));

        // The children are visited from last to first. `next` has the bytes that can follow the
        // current child, and `first` those that the children visited so far can start with.
        let mut has_changed = false;
        let mut first = leaf_first_bytes(node);
        let mut next = self.following_bytes[id];
        for &child in children.iter().rev() {
            let child_first = self.first_bytes[child];
            if can_follow_itself {
                next.insert_all(child_first);
            }
            has_changed |= self.following_bytes[child].insert_all(next);
            if is_sequence {
                // A child that cannot be empty hides all that comes after it from those before it.
                if !self.can_be_empty[child] {
                    first = ByteSet::EMPTY;
                    next = ByteSet::EMPTY;
                }
                next.insert_all(child_first);
            }
            first.insert_all(child_first);
        }

        has_changed |= self.first_bytes[id].insert_all(first);
        if can_be_empty && !self.can_be_empty[id] {
            self.can_be_empty[id] = true;
            has_changed = true;
        }
        has_changed
    }

    /// Whether `node` can match the empty text, going by what is known of its `children`.
    fn matches_empty_text(&self, node: &Node, children: &[NodeId]) -> bool {
        match node {
            Node::Text(text) => text.is_empty(),
            Node::Class(_) | Node::Token(_) => false,
            Node::Values { is_tagged, .. } => *is_tagged,
            Node::Sequence(_) => children.iter().all(|&child| self.can_be_empty[child]),
            Node::Repeat(_, Times { fewest: 0, .. }) => true,
            Node::Choice(_) | Node::Repeat(..) | Node::Rule(_) | Node::Except { .. } => {
                children.iter().any(|&child| self.can_be_empty[child])
            }
        }
    }
}

/// The bytes that a node without children can start with. The set is empty for any other node.
fn leaf_first_bytes(node: &Node) -> ByteSet {
    match node {
        Node::Text(text) => ByteSet::of(text.bytes().next()),
        Node::Class(class) => ByteSet::of(
            class.iter().flat_map(|range| first_byte(range.start())..=first_byte(range.end())),
        ),
        Node::Values { is_tagged: false, .. } => ByteSet::of(JSON_FIRST_BYTES),
        Node::Values { is_tagged: true, .. } => ByteSet::of(TAGGED_FIRST_BYTES),
        Node::Token(_) => ByteSet::of([TokTrie::SPECIAL_TOKEN_MARKER]),
        _ => ByteSet::EMPTY,
    }
}

/// The first byte of a character in UTF-8.
fn first_byte(character: char) -> u8 {
    character.encode_utf8(&mut [0; 4]).as_bytes()[0]
}
