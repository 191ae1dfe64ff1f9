//! JSON Schemas in a normal form, from which both grammars and checks are made.
//!
//! A schema is a graph of *nodes*, one for each place where a value can stand. A node is a list of [`Branch`]es, and a
//! value fits the node if it fits any of them. `$ref`, `allOf`, `anyOf` and `oneOf` are gone from this form: references
//! have become edges of the graph, and the others have been multiplied out into branches.
//!
//! - `read` makes the graph from a document, with `combine` for the keywords that name other schemas and `keywords` for
//!   the rest. `references` finds what a `$ref` names. `settle` then removes what no value fits.
//! - `fits` checks a value.
//! - `numbers` has the arithmetic of ranges and multiples.
//! - `pattern` and `formats` have the regular expressions of strings, and `texts` asks whether any string meets them.
//! - `document`, `work` and `pattern_work` bound what all this can cost.

mod combine;
mod document;
mod fits;
mod formats;
mod keywords;
pub(crate) mod numbers;
pub(crate) mod pattern;
mod pattern_work;
mod read;
mod references;
mod settle;
mod texts;
mod work;

use std::fmt;
use std::sync::Arc;

use serde_json::Value;

pub(crate) use document::parse_document;
use numbers::Numbers;
use pattern::Pattern;
pub(crate) use read::Options;
pub(crate) use work::WorkLimit;

/// The index of a node in its [`Schema`].
pub(crate) type NodeId = usize;

/// The node that every value fits. It has this id in every schema.
pub(crate) const ANYTHING: NodeId = 0;
/// The node that no value fits. It has this id in every schema.
const NOTHING: NodeId = 1;

/// The most properties of an object that a grammar can keep track of when they come in any order. llguidance gives a
/// rule one word of 64 bits to remember them in.
pub(crate) const MOST_TRACKED_PROPERTIES: usize = 64;

/// A greatest length from this one up is no limit, as no output gets near it. llguidance counts in an i32.
const ENDLESS_LENGTH: usize = i32::MAX as usize;

/// A JSON Schema in normal form.
#[derive(Debug)]
pub(crate) struct Schema {
    nodes: Vec<Vec<Branch>>,
    pub(crate) root: NodeId,
    /// The keywords of the document that the graph does not hold, in the order in which they were met.
    pub(crate) left_out: Vec<LeftOut>,
}

/// A keyword that cannot be enforced.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LeftOut {
    pub(crate) keyword: &'static str,
    /// What keeps the keyword from being enforced, as a clause that can follow "as".
    pub(crate) reason: &'static str,
}

impl fmt::Display for LeftOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} cannot be enforced, as {}", self.keyword, self.reason)
    }
}

/// One way to fit a node. Each type is either ruled out, or has its own conditions.
#[derive(Debug, Default)]
pub(crate) struct Branch {
    /// The values of `enum` or `const` that also meet the conditions below. If this is set, no other value fits.
    pub(crate) values: Option<Vec<Value>>,
    pub(crate) takes_null: bool,
    pub(crate) takes_booleans: bool,
    pub(crate) numbers: Option<Numbers>,
    pub(crate) strings: Option<Strings>,
    pub(crate) arrays: Option<Arrays>,
    pub(crate) objects: Option<Objects>,
    /// The option of each `oneOf` that led to this branch.
    picks: Vec<combine::Pick>,
}

/// A range of lengths.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Lengths {
    pub(crate) fewest: usize,
    /// `None` means that there is no upper limit.
    pub(crate) most: Option<usize>,
}

impl Lengths {
    pub(crate) fn contains(self, length: usize) -> bool {
        length >= self.fewest && self.most.is_none_or(|most| length <= most)
    }

    pub(crate) fn is_any(self) -> bool {
        self == Self::default()
    }

    fn are_possible(self) -> bool {
        self.contains(self.fewest)
    }
}

/// The conditions on a string.
#[derive(Debug, Default)]
pub(crate) struct Strings {
    /// The range of its number of characters.
    pub(crate) lengths: Lengths,
    /// The string must match all of these. They come from `pattern` and `format`.
    pub(crate) patterns: Vec<Arc<Pattern>>,
}

impl Strings {
    pub(crate) fn are_any(&self) -> bool {
        self.lengths.is_any() && self.patterns.is_empty()
    }
}

/// The conditions on an array.
#[derive(Debug)]
pub(crate) struct Arrays {
    pub(crate) lengths: Lengths,
    /// The node of each of the first items.
    pub(crate) first: Vec<NodeId>,
    /// The node of every later item.
    pub(crate) rest: NodeId,
}

impl Arrays {
    pub(crate) fn item(&self, index: usize) -> NodeId {
        self.first.get(index).copied().unwrap_or(self.rest)
    }
}

/// The conditions on an object.
#[derive(Debug)]
pub(crate) struct Objects {
    /// The range of its number of properties.
    pub(crate) lengths: Lengths,
    /// The properties that the document names, in its order.
    pub(crate) named: Vec<Property>,
    /// The patterns of `patternProperties`.
    pub(crate) patterns: Vec<Arc<Pattern>>,
    /// The properties that are not named, in groups by the patterns that their keys match.
    pub(crate) others: Vec<Others>,
}

/// The properties of an object that are not named, and whose keys match the same patterns.
#[derive(Debug)]
pub(crate) struct Others {
    /// Whether the keys match each of the object's patterns.
    pub(crate) matches: Vec<bool>,
    pub(crate) value: NodeId,
}

/// A property that a schema names.
#[derive(Debug)]
pub(crate) struct Property {
    pub(crate) key: String,
    pub(crate) value: NodeId,
    pub(crate) is_required: bool,
}

impl Objects {
    /// The node of the property with this key.
    fn value_of(&self, key: &str) -> NodeId {
        if let Some(property) = self.named.iter().find(|property| property.key == key) {
            return property.value;
        }
        let matches: Vec<bool> = self.patterns.iter().map(|pattern| pattern.matches(key)).collect();
        self.others.iter().find(|others| others.matches == matches).map_or(NOTHING, |it| it.value)
    }

    fn required(&self) -> impl Iterator<Item = &Property> {
        self.named.iter().filter(|property| property.is_required)
    }
}

/// What a value that is written with no quotes can be, by the nodes that it may fit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Kinds {
    /// Whether every string fits.
    pub(crate) any_string: bool,
    /// Whether some string fits.
    pub(crate) strings: bool,
    /// Whether some number or boolean fits, or null does.
    pub(crate) other_scalars: bool,
    /// Whether some array or object fits.
    pub(crate) containers: bool,
}

impl Kinds {
    /// Whether a text that starts with a bracket has to be JSON. Otherwise it can be a string as it stands.
    pub(crate) fn bracket_opens_json(self) -> bool {
        self.containers && !self.any_string
    }
}

impl Schema {
    /// Estimates the memory that the graph holds, apart from its patterns and listed values.
    #[cfg(feature = "guided")]
    pub(crate) fn bytes(&self) -> usize {
        let of_branch = |branch: &Branch| {
            let named = branch.objects.as_ref().map_or(0, |objects| objects.named.capacity());
            size_of::<Branch>() + named * size_of::<Property>()
        };
        self.nodes.iter().flatten().map(of_branch).sum()
    }

    pub(crate) fn branches(&self, node: NodeId) -> &[Branch] {
        &self.nodes[node]
    }

    /// Whether any value fits the node.
    pub(crate) fn can_fit(&self, node: NodeId) -> bool {
        !self.nodes[node].is_empty()
    }

    /// The nodes that the property `key` of the root can have: one for each branch that takes objects.
    pub(crate) fn nodes_of_property(&self, key: &str) -> Vec<NodeId> {
        let objects = self.branches(self.root).iter().filter_map(|branch| branch.objects.as_ref());
        objects.map(|objects| objects.value_of(key)).collect()
    }

    /// The kinds of the values that fit any of `nodes`.
    pub(crate) fn kinds(&self, nodes: &[NodeId]) -> Kinds {
        let mut kinds = Kinds::default();
        for branch in nodes.iter().flat_map(|&node| self.branches(node)) {
            let Some(values) = &branch.values else {
                kinds.any_string |= branch.strings.as_ref().is_some_and(Strings::are_any);
                kinds.strings |= branch.strings.is_some();
                kinds.other_scalars |=
                    branch.takes_null || branch.takes_booleans || branch.numbers.is_some();
                kinds.containers |= branch.arrays.is_some() || branch.objects.is_some();
                continue;
            };
            for value in values {
                match value {
                    Value::String(_) => kinds.strings = true,
                    Value::Array(_) | Value::Object(_) => kinds.containers = true,
                    _ => kinds.other_scalars = true,
                }
            }
        }
        kinds
    }
}
