//! The last steps of reading a schema, which need its whole graph.
//!
//! A grammar must never lead a model to a place from which no valid value can be finished. So whatever no value fits
//! is removed here, and whatever a grammar could not hold is left out.

use super::fits::Check;
use super::numbers::{Numbers, TOO_MANY_DIGITS};
use super::read::Reader;
use super::work::COMPARISONS_PER_WORK;
use super::{Arrays, Branch, Lengths, MOST_TRACKED_PROPERTIES, Objects, Schema};

/// How many levels of properties are searched for a difference between two options of a `oneOf`.
const DEEPEST_COMPARISON: usize = 8;

impl Reader<'_> {
    pub(super) fn settle(&mut self) -> Result<(), &'static str> {
        if self.options.is_arguments {
            self.schema.leave_out_values_of_root();
        }
        self.remove_values_that_do_not_fit()?;
        self.remove_impossible_types()?;
        self.check_one_ofs()?;
        self.schema.leave_out_what_grammars_cannot_hold(self.options.has_any_order);
        Ok(())
    }

    fn remove_values_that_do_not_fit(&mut self) -> Result<(), &'static str> {
        for node in 0..self.schema.nodes.len() {
            for at in 0..self.schema.nodes[node].len() {
                let branch = &self.schema.nodes[node][at];
                let Some(values) = &branch.values else { continue };
                let mut check = Check::new(&self.schema, self.work.comparisons_left());
                let fit = values.iter().map(|value| check.meets_conditions(branch, value));
                let mut fit = Vec::from_iter(fit).into_iter();
                self.work.spend(check.comparisons / COMPARISONS_PER_WORK)?;
                if let Some(values) = &mut self.schema.nodes[node][at].values {
                    values.retain(|_| fit.next() == Some(true));
                }
            }
        }
        Ok(())
    }

    /// Removes each type of a branch that has no value, and then each branch that has no type.
    fn remove_impossible_types(&mut self) -> Result<(), &'static str> {
        // A node starts as impossible, so one that can only be fitted by way of itself stays so.
        let mut can_fit = vec![false; self.schema.nodes.len()];
        let mut has_changed = true;
        while has_changed {
            has_changed = false;
            // Most nodes come before their children, so going backwards takes few rounds.
            for (node, branches) in self.schema.nodes.iter().enumerate().rev() {
                if !can_fit[node] {
                    let edges: usize = branches.iter().map(Branch::edge_count).sum();
                    self.work.spend(branches.len() + edges / COMPARISONS_PER_WORK)?;
                    can_fit[node] = branches.iter().any(|branch| branch.is_possible(&can_fit));
                    has_changed |= can_fit[node];
                }
            }
        }
        for branches in &mut self.schema.nodes {
            branches.retain(|branch| branch.is_possible(&can_fit));
            for branch in branches.iter_mut().filter(|branch| branch.values.is_none()) {
                branch.numbers.take_if(|numbers| !numbers.are_possible());
                branch.arrays.take_if(|arrays| !arrays.are_possible(&can_fit));
                branch.objects.take_if(|objects| !objects.are_possible(&can_fit));
            }
        }
        Ok(())
    }

    /// Leaves `oneOf` out if a value might fit two of its options. A grammar takes it for an `anyOf`, which is the same
    /// only if none can.
    fn check_one_ofs(&mut self) -> Result<(), &'static str> {
        let mut may_overlap = false;
        for branches in &self.schema.nodes {
            for (at, left) in branches.iter().enumerate().filter(|(_, left)| !left.picks.is_empty())
            {
                let mut comparisons = 0;
                for right in &branches[..at] {
                    comparisons += left.picks.len() * right.picks.len().max(1);
                    if left.is_rival_of(right) {
                        let mut check = Check::new(&self.schema, self.work.comparisons_left());
                        may_overlap |= !are_apart(&mut check, left, right, DEEPEST_COMPARISON);
                        comparisons = comparisons.saturating_add(check.comparisons);
                    }
                    self.work.spend(comparisons / COMPARISONS_PER_WORK)?;
                    comparisons %= COMPARISONS_PER_WORK;
                }
            }
        }
        if may_overlap {
            self.schema.leave_out("oneOf", "a value may fit more than one of its options");
        }
        Ok(())
    }
}

/// Whether it is sure that no value fits both branches, by looking at most `depth` levels into them.
fn are_apart(check: &mut Check<'_>, left: &Branch, right: &Branch, depth: usize) -> bool {
    /// One pair of options is given up on after this many comparisons.
    const MOST_COMPARISONS: usize = 100_000;
    if !check.affords(1) || check.comparisons > MOST_COMPARISONS {
        return false;
    }
    for (listing, other) in [(left, right), (right, left)] {
        if let Some(values) = &listing.values {
            return !values.iter().any(|value| check.fits_branch(other, value));
        }
    }
    let shares_scalars = (left.takes_null && right.takes_null)
        || (left.takes_booleans && right.takes_booleans)
        || (left.strings.is_some() && right.strings.is_some())
        || left.numbers.iter().zip(&right.numbers).any(|(left, right)| left.may_overlap(right));
    if shares_scalars || (left.arrays.is_some() && right.arrays.is_some()) {
        return false;
    }
    let (Some(left), Some(right)) = (&left.objects, &right.objects) else { return true };
    let schema = check.schema;
    depth > 0
        && check.affords(left.named.len() + right.named.len())
        && left.required().chain(right.required()).any(|property| {
            let [ours, theirs] =
                [left, right].map(|side| schema.branches(check.value_of(side, &property.key)));
            ours.iter()
                .all(|ours| theirs.iter().all(|theirs| are_apart(check, ours, theirs, depth - 1)))
        })
}

impl Schema {
    /// Leaves out a list of whole sets of arguments, because the formats write arguments one by one.
    fn leave_out_values_of_root(&mut self) {
        for at in 0..self.nodes[self.root].len() {
            if self.nodes[self.root][at].values.take().is_some() {
                self.leave_out("enum or const", "it applies to all the arguments at once");
            }
        }
    }

    fn leave_out_what_grammars_cannot_hold(&mut self, has_any_order: bool) {
        let mut nodes = std::mem::take(&mut self.nodes);
        let can_fit: Vec<bool> = nodes.iter().map(|branches| !branches.is_empty()).collect();
        for branch in nodes.iter_mut().flatten().filter(|branch| branch.values.is_none()) {
            if let Some(numbers) = &mut branch.numbers
                // A schema in any order is usually that of a tool which is not strict, and so must never fail.
                && !numbers.has_enforceable_step(has_any_order)
            {
                numbers.multiple_of = None;
                self.leave_out("multipleOf", TOO_MANY_DIGITS);
            }
            let Some(objects) = branch.objects.as_mut().filter(|_| has_any_order) else { continue };
            let is_too_wide = objects.named.len() > MOST_TRACKED_PROPERTIES;
            if is_too_wide {
                let reason = "only 64 of an object's properties can be kept track of in any order";
                self.leave_out("properties", reason);
            }
            // The properties can be counted if each has its own bit, or if none is named and so they have no order.
            let can_count = objects.named.is_empty() || !(is_too_wide || objects.is_open(&can_fit));
            let needs_count = objects.lengths.most.is_some()
                || objects.lengths.fewest > objects.required().count().max(1);
            if needs_count && !can_count {
                objects.lengths = Lengths { fewest: objects.lengths.fewest.min(1), most: None };
                let reason = "named and other properties cannot be counted together in any order";
                self.leave_out("minProperties or maxProperties", reason);
            }
        }
        self.nodes = nodes;
    }
}

impl Branch {
    /// The number of items and properties that the branch names.
    fn edge_count(&self) -> usize {
        let items = self.arrays.as_ref().map_or(0, |arrays| arrays.first.len());
        items
            + self.objects.as_ref().map_or(0, |objects| objects.named.len() + objects.others.len())
    }

    /// Whether some value fits, given for each node whether some value fits that.
    fn is_possible(&self, can_fit: &[bool]) -> bool {
        if let Some(values) = &self.values {
            return !values.is_empty();
        }
        self.takes_null
            || self.takes_booleans
            || self.numbers.as_ref().is_some_and(Numbers::are_possible)
            || self.strings.is_some()
            || self.arrays.as_ref().is_some_and(|arrays| arrays.are_possible(can_fit))
            || self.objects.as_ref().is_some_and(|objects| objects.are_possible(can_fit))
    }

    /// Whether the two branches come from different options of one `oneOf`.
    fn is_rival_of(&self, other: &Self) -> bool {
        self.picks.iter().any(|ours| {
            other
                .picks
                .iter()
                .any(|theirs| ours.site == theirs.site && ours.option != theirs.option)
        })
    }
}

impl Arrays {
    fn are_possible(&self, can_fit: &[bool]) -> bool {
        let needed = self.lengths.fewest.min(self.first.len() + 1);
        self.lengths.are_possible() && (0..needed).all(|index| can_fit[self.item(index)])
    }
}

impl Objects {
    fn are_possible(&self, can_fit: &[bool]) -> bool {
        let usable = self.named.iter().filter(|property| can_fit[property.value]).count();
        self.lengths.are_possible()
            && self.required().all(|property| can_fit[property.value])
            && self.lengths.most.is_none_or(|most| self.required().count() <= most)
            && (usable >= self.lengths.fewest || self.is_open(can_fit))
    }

    /// Whether the object can have a property that is not named.
    fn is_open(&self, can_fit: &[bool]) -> bool {
        self.others.iter().any(|others| can_fit[others.value])
    }
}
