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
use super::{ANYTHING, Branch, LeftOut, NOTHING, NodeId, Schema, WorkLimit};

/// The work of making one branch, in the units of [`WorkLimit`].
const BRANCH_WORK: usize = 40;
/// The further work of a branch for each subschema whose keywords it has to look up.
const PART_WORK: usize = 4;
/// The work of making one node, apart from its branches.
const NODE_WORK: usize = 16;

/// The keywords that often stand beside a `$ref`, and put no condition on a value.
const ANNOTATIONS: [&str; 5] = ["description", "title", "default", "examples", "$comment"];
/// The most references in a row that are followed to share a node. It ends a circle of them.
const MOST_HOPS: usize = 8;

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
        reader.schema.root = reader.node(at_root)?;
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
    pub(super) fn node(&mut self, mut subschemas: Vec<&'a Value>) -> Result<NodeId, &'static str> {
        for subschema in &mut subschemas {
            *subschema = self.behind_references(subschema)?;
        }
        if subschemas.contains(&&Value::Bool(false)) {
            return Ok(NOTHING);
        }
        subschemas.retain(|subschema| match subschema {
            Value::Object(keywords) => !keywords.is_empty(),
            other => **other != Value::Bool(true),
        });
        let mut addresses: Vec<_> = subschemas.iter().copied().map(std::ptr::from_ref).collect();
        addresses.sort_unstable();
        addresses.dedup();
        if let Some(&node) = self.known.get(&addresses) {
            return Ok(node);
        }
        self.work.spend(NODE_WORK + 2 * subschemas.len())?;
        let node = self.schema.nodes.len();
        self.schema.nodes.push(Vec::new());
        self.known.insert(addresses, node);
        self.unread.push_back((node, subschemas));
        Ok(node)
    }

    /// Returns what `subschema` refers to, if it does nothing but refer. All the references to one definition then
    /// share its node, where each would otherwise get a copy of its branches.
    fn behind_references(&mut self, mut subschema: &'a Value) -> Result<&'a Value, &'static str> {
        for _ in 0..MOST_HOPS {
            let Some(keywords) = subschema.as_object() else { break };
            let Some(reference) = keywords.get("$ref") else { break };
            if !keywords.keys().all(|key| key == "$ref" || ANNOTATIONS.contains(&key.as_str())) {
                break;
            }
            let Some(target) = self.resolve(reference)? else { break };
            subschema = target;
        }
        Ok(subschema)
    }

    /// Returns the part of the document that the value of a `$ref` names, if there is one.
    pub(super) fn resolve(&mut self, reference: &Value) -> Result<Option<&'a Value>, &'static str> {
        const BYTES_PER_WORK: usize = 8;
        self.work.spend(1 + reference.as_str().map_or(0, str::len) / BYTES_PER_WORK)?;
        Ok(self.references.resolve(reference))
    }

    fn branches(&mut self, subschemas: &[&'a Value]) -> Result<Vec<Branch>, &'static str> {
        let combinations = self.combinations(subschemas)?;
        self.work.spend(BRANCH_WORK * combinations.len())?;
        // A branch is large and most nodes have only one, so the list gets no spare room.
        let mut branches = Vec::with_capacity(combinations.len());
        for combination in combinations {
            self.work.spend(PART_WORK * combination.parts.len())?;
            branches.push(Branch { picks: combination.picks, ..self.branch(&combination.parts)? });
        }
        Ok(branches)
    }
}
