//! Checking a value against a schema in normal form.

use std::collections::HashMap;

use serde_json::Value;

use super::numbers::compare;
use super::work::{COMPARISONS_PER_WORK, copying_work};
use super::{Branch, NOTHING, NodeId, Objects, Schema};

impl Schema {
    /// Whether `value` fits the node.
    pub(crate) fn fits(&self, node: NodeId, value: &Value) -> bool {
        Check::new(self, usize::MAX).fits(node, value)
    }
}

/// A check of values, which counts its comparisons. Once they are past its limit, its answers mean nothing.
pub(super) struct Check<'a> {
    pub(super) schema: &'a Schema,
    /// The answers for the parts of the value at nodes with several branches. Each branch may ask about the same inner
    /// parts, which would otherwise double the work at every level.
    known: HashMap<(NodeId, *const Value), bool>,
    pub(super) comparisons: usize,
    limit: usize,
}

impl<'a> Check<'a> {
    pub(super) fn new(schema: &'a Schema, limit: usize) -> Self {
        Self { schema, known: HashMap::new(), comparisons: 0, limit }
    }

    /// Counts comparisons that are about to be made, and returns whether they are within the limit.
    pub(super) fn affords(&mut self, comparisons: usize) -> bool {
        self.comparisons = self.comparisons.saturating_add(comparisons);
        self.comparisons <= self.limit
    }

    /// Returns the node of the property with this key.
    pub(super) fn value_of(&mut self, objects: &Objects, key: &str) -> NodeId {
        let searching = objects.named.len() + objects.others.len();
        let mut matching = objects.patterns.iter().map(|it| it.comparisons_to_match(key));
        let is_afforded = self.affords(searching) && matching.all(|it| self.affords(it));
        if is_afforded { objects.value_of(key) } else { NOTHING }
    }

    fn fits(&mut self, node: NodeId, value: &Value) -> bool {
        let key = (node, std::ptr::from_ref(value));
        if let Some(&fits) = self.known.get(&key) {
            return fits;
        }
        let branches = self.schema.branches(node);
        let fits = self.affords(branches.len())
            && branches.iter().any(|branch| self.fits_branch(branch, value));
        // A remembered answer holds a few dozen bytes.
        if branches.len() > 1 && self.affords(4 * COMPARISONS_PER_WORK) {
            self.known.insert(key, fits);
        }
        fits
    }

    pub(super) fn fits_branch(&mut self, branch: &Branch, value: &Value) -> bool {
        if let Some(values) = &branch.values {
            let each = copying_work(value).div_ceil(COMPARISONS_PER_WORK);
            let is_listed = self.affords(values.len().saturating_mul(each))
                && values.iter().any(|listed| are_equal(listed, value));
            if !is_listed {
                return false;
            }
        }
        self.meets_conditions(branch, value)
    }

    /// Whether `value` fits a branch, leaving its `values` aside.
    pub(super) fn meets_conditions(&mut self, branch: &Branch, value: &Value) -> bool {
        let text_len = value.as_str().map_or(0, str::len);
        if !self.affords(COMPARISONS_PER_WORK + text_len / COMPARISONS_PER_WORK) {
            return false;
        }
        match value {
            Value::Null => branch.takes_null,
            Value::Bool(_) => branch.takes_booleans,
            Value::Number(number) => {
                branch.numbers.as_ref().is_some_and(|numbers| numbers.contain(number))
            }
            Value::String(text) => branch.strings.as_ref().is_some_and(|strings| {
                strings.lengths.contains(text.chars().count())
                    && strings.patterns.iter().all(|pattern| {
                        self.affords(pattern.comparisons_to_match(text)) && pattern.matches(text)
                    })
            }),
            Value::Array(items) => branch.arrays.as_ref().is_some_and(|arrays| {
                arrays.lengths.contains(items.len())
                    && items.iter().enumerate().all(|(at, item)| self.fits(arrays.item(at), item))
            }),
            Value::Object(members) => branch.objects.as_ref().is_some_and(|objects| {
                objects.lengths.contains(members.len())
                    && self.affords(objects.named.len())
                    && objects.required().all(|property| members.contains_key(&property.key))
                    && members.iter().all(|(key, member)| {
                        let node = self.value_of(objects, key);
                        self.fits(node, member)
                    })
            }),
        }
    }
}

/// Whether two values are equal as JSON Schema sees it, to which `1` and `1.0` are the same number.
pub(super) fn are_equal(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => compare(left, right).is_eq(),
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len()
                && left.iter().zip(right).all(|(left, right)| are_equal(left, right))
        }
        (Value::Object(left), Value::Object(right)) => {
            left.len() == right.len()
                && left
                    .iter()
                    .all(|(key, ours)| right.get(key).is_some_and(|it| are_equal(ours, it)))
        }
        _ => left == right,
    }
}
