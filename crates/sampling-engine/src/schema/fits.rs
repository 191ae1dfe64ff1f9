//! Checking a value against a schema in normal form.

use std::collections::HashMap;

use serde_json::Value;

use super::numbers::compare;
use super::{Branch, NodeId, Schema};

impl Schema {
    /// Whether `value` fits the node.
    pub(crate) fn fits(&self, node: NodeId, value: &Value) -> bool {
        Check::new(self).fits(node, value)
    }

    pub(super) fn fits_branch(&self, branch: &Branch, value: &Value) -> bool {
        Check::new(self).fits_branch(branch, value)
    }

    /// Whether `value` fits a branch, leaving its `values` aside.
    pub(super) fn meets_conditions(&self, branch: &Branch, value: &Value) -> bool {
        Check::new(self).meets_conditions(branch, value)
    }
}

/// The check of one value.
struct Check<'a> {
    schema: &'a Schema,
    /// The answers for the parts of the value at nodes with several branches. Each branch may ask about the same inner
    /// parts, which would otherwise double the work at every level.
    known: HashMap<(NodeId, *const Value), bool>,
}

impl<'a> Check<'a> {
    fn new(schema: &'a Schema) -> Self {
        Self { schema, known: HashMap::new() }
    }

    fn fits(&mut self, node: NodeId, value: &Value) -> bool {
        let key = (node, std::ptr::from_ref(value));
        if let Some(&fits) = self.known.get(&key) {
            return fits;
        }
        let branches = self.schema.branches(node);
        let fits = branches.iter().any(|branch| self.fits_branch(branch, value));
        if branches.len() > 1 {
            self.known.insert(key, fits);
        }
        fits
    }

    fn fits_branch(&mut self, branch: &Branch, value: &Value) -> bool {
        match &branch.values {
            Some(values) if !values.iter().any(|listed| are_equal(listed, value)) => false,
            _ => self.meets_conditions(branch, value),
        }
    }

    fn meets_conditions(&mut self, branch: &Branch, value: &Value) -> bool {
        match value {
            Value::Null => branch.takes_null,
            Value::Bool(_) => branch.takes_booleans,
            Value::Number(number) => {
                branch.numbers.as_ref().is_some_and(|numbers| numbers.contain(number))
            }
            Value::String(text) => branch.strings.as_ref().is_some_and(|strings| {
                strings.lengths.contains(text.chars().count())
                    && strings.patterns.iter().all(|pattern| pattern.matches(text))
            }),
            Value::Array(items) => branch.arrays.as_ref().is_some_and(|arrays| {
                arrays.lengths.contains(items.len())
                    && items.iter().enumerate().all(|(at, item)| self.fits(arrays.item(at), item))
            }),
            Value::Object(members) => branch.objects.as_ref().is_some_and(|objects| {
                objects.lengths.contains(members.len())
                    && objects.required().all(|property| members.contains_key(&property.key))
                    && members.iter().all(|(key, member)| self.fits(objects.value_of(key), member))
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
