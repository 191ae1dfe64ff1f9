//! Reading a document into a schema's graph.
//!
//! A value often has to fit several of the document's subschemas at once, as when two parts of an `allOf` both name
//! its property. So a node stands for a *set* of subschemas. Each set is made a node once, which also ends the reading
//! of a schema that refers to itself.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use serde_json::Value;

use super::pattern::Pattern;
use super::references::References;
use super::{ANYTHING, Branch, LeftOut, NOTHING, NodeId, Schema};

/// The work of making one branch, in the units of [`WorkLimit`].
const BRANCH_WORK: usize = 32;

/// How a document is to be read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    /// Whether an object with `properties` has no others unless `additionalProperties` allows them.
    pub(crate) closes_objects: bool,
    /// Whether properties come in any order. Less can then be enforced.
    pub(crate) has_any_order: bool,
    /// Whether the root is a function's arguments, which are always an object.
    pub(crate) is_arguments: bool,
}

/// The work that reading may still take. Nested `anyOf`s multiply, so a short document could otherwise take for ever.
pub(crate) struct WorkLimit {
    left: usize,
    /// The work that is left for asking whether a text exists. Without it, the answer is that one may.
    #[cfg_attr(not(feature = "guided"), allow(dead_code))]
    pub(super) left_for_searches: usize,
}

/// The error for a document that is past its [`WorkLimit`].
pub(super) const TOO_COMPLEX: &str =
    "its alternatives and references multiply past the limit on work";

impl WorkLimit {
    /// The limit for documents of this many bytes in all. It is several times what ordinary ones take.
    pub(crate) fn for_bytes(bytes: usize) -> Self {
        let work = 200_000 + 8 * bytes;
        Self { left: work, left_for_searches: work }
    }

    pub(super) fn spend(&mut self, work: usize) -> Result<(), &'static str> {
        let left = self.left.checked_sub(work);
        self.left = left.unwrap_or(0);
        left.map(drop).ok_or(TOO_COMPLEX)
    }
}

/// The state of reading one document.
pub(super) struct Reader<'a> {
    pub(super) options: Options,
    pub(super) work: &'a mut WorkLimit,
    pub(super) references: References<'a>,
    pub(super) schema: Schema,
    /// The patterns and formats that have been parsed, each under its keyword and its text.
    pub(super) patterns: HashMap<(&'static str, &'a str), Option<Arc<Pattern>>>,
    /// The node of each set of subschemas, which are told apart by their addresses.
    known: HashMap<Vec<*const Value>, NodeId>,
    /// The nodes that have no branches yet, with their subschemas.
    unread: VecDeque<(NodeId, Vec<&'a Value>)>,
}

impl Schema {
    /// Reads a JSON Schema. The keywords that cannot be enforced are left out, and listed in the result. An error is
    /// the reason why the document as a whole cannot be used.
    pub(crate) fn read(
        document: &Value,
        options: Options,
        work: &mut WorkLimit,
    ) -> Result<Self, &'static str> {
        let only_objects = serde_json::json!({"type": "object"});
        let mut reader = Reader {
            options,
            work,
            references: References::new(document),
            schema: Self {
                nodes: vec![Vec::new(), Vec::new()],
                root: NOTHING,
                left_out: Vec::new(),
            },
            patterns: HashMap::new(),
            known: HashMap::from([(Vec::new(), ANYTHING)]),
            unread: VecDeque::from([(ANYTHING, Vec::new())]),
        };
        let mut at_root = vec![document];
        if options.is_arguments {
            at_root.push(&only_objects);
        }
        reader.schema.root = reader.node(at_root);
        while let Some((node, subschemas)) = reader.unread.pop_front() {
            reader.schema.nodes[node] = reader.branches(&subschemas)?;
        }
        reader.settle()?;
        if !reader.schema.can_fit(reader.schema.root) {
            return Err("no value fits it");
        }
        Ok(reader.schema)
    }

    /// The schema that every object fits, and nothing else.
    pub(crate) fn of_any_object() -> Self {
        let options = Options { is_arguments: true, ..Options::default() };
        Self::read(&Value::Bool(true), options, &mut WorkLimit::for_bytes(0))
            .expect("every object fits the schema `true`")
    }

    pub(super) fn leave_out(&mut self, keyword: &'static str, reason: &'static str) {
        let left_out = LeftOut { keyword, reason };
        if !self.left_out.contains(&left_out) {
            self.left_out.push(left_out);
        }
    }
}

impl<'a> Reader<'a> {
    /// Returns the node of the values that fit all of `subschemas`. Its branches are read later.
    pub(super) fn node(&mut self, mut subschemas: Vec<&'a Value>) -> NodeId {
        if subschemas.contains(&&Value::Bool(false)) {
            return NOTHING;
        }
        subschemas.retain(|subschema| match subschema {
            Value::Object(keywords) => !keywords.is_empty(),
            other => **other != Value::Bool(true),
        });
        let mut addresses: Vec<_> = subschemas.iter().copied().map(std::ptr::from_ref).collect();
        addresses.sort_unstable();
        addresses.dedup();
        *self.known.entry(addresses).or_insert_with(|| {
            let node = self.schema.nodes.len();
            self.schema.nodes.push(Vec::new());
            self.unread.push_back((node, subschemas));
            node
        })
    }

    fn branches(&mut self, subschemas: &[&'a Value]) -> Result<Vec<Branch>, &'static str> {
        let mut branches = Vec::new();
        for combination in self.combinations(subschemas)? {
            self.work.spend(BRANCH_WORK)?;
            branches.push(Branch { picks: combination.picks, ..self.branch(&combination.parts)? });
        }
        Ok(branches)
    }
}
