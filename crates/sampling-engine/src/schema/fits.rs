//! Checking a value against a schema in normal form.

use std::cmp::Ordering;

use serde_json::{Number, Value};

use super::{Bound, Branch, NodeId, Numbers, Schema};

/// How far a quotient can be from a whole number and still count as one. Decimal fractions such as 0.01 are not exact
/// in binary.
const MULTIPLE_TOLERANCE: f64 = 1e-9;

impl Schema {
    /// Whether `value` fits the node.
    pub(crate) fn fits(&self, node: NodeId, value: &Value) -> bool {
        self.branches(node).iter().any(|branch| self.fits_branch(branch, value))
    }

    pub(super) fn fits_branch(&self, branch: &Branch, value: &Value) -> bool {
        match &branch.values {
            Some(values) if !values.iter().any(|listed| are_equal(listed, value)) => false,
            _ => self.meets_conditions(branch, value),
        }
    }

    /// Whether `value` fits a branch, leaving its `values` aside.
    pub(super) fn meets_conditions(&self, branch: &Branch, value: &Value) -> bool {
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

impl Numbers {
    fn contain(&self, number: &Number) -> bool {
        let is_on_side = |bound: &Option<Bound>, side: Ordering| {
            bound.as_ref().is_none_or(|bound| match compare(number, &bound.number) {
                Ordering::Equal => bound.is_included,
                order => order == side,
            })
        };
        let value = number.as_f64().unwrap_or_default();
        let is_multiple = self.multiple_of.is_none_or(|step| {
            let quotient = value / step;
            (quotient - quotient.round()).abs() < MULTIPLE_TOLERANCE
        });
        (!self.are_whole || value.fract() == 0.0)
            && is_multiple
            && is_on_side(&self.lowest, Ordering::Greater)
            && is_on_side(&self.highest, Ordering::Less)
    }
}

/// Compares two numbers by value, and exactly if both are integers.
pub(super) fn compare(left: &Number, right: &Number) -> Ordering {
    match (left.as_i128(), right.as_i128()) {
        (Some(left), Some(right)) => left.cmp(&right),
        _ => left.as_f64().partial_cmp(&right.as_f64()).unwrap_or(Ordering::Equal),
    }
}

/// Whether two values are equal as JSON Schema sees it, to which `1` and `1.0` are the same number.
pub(super) fn are_equal(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => compare(left, right).is_eq(),
        _ => left == right,
    }
}
