//! The last steps of reading a schema, which need its whole graph.
//!
//! A grammar must never lead a model to a place from which no valid value can be finished. So whatever no value fits
//! is removed here, and whatever a grammar could not hold is left out.

use super::numbers::{Numbers, TOO_MANY_DIGITS};
use super::read::Reader;
use super::{Arrays, Branch, Lengths, MOST_TRACKED_PROPERTIES, Objects, Schema};

/// This many comparisons between the options of a `oneOf` count as one unit of work. Each is quick, and a list of
/// constants with titles can have a thousand options.
const COMPARISONS_PER_WORK: usize = 16;

/// How many levels of properties are searched for a difference between two options of a `oneOf`.
const DEEPEST_COMPARISON: usize = 8;

impl Reader<'_> {
    pub(super) fn settle(&mut self) -> Result<(), &'static str> {
        if self.options.is_arguments {
            self.schema.leave_out_values_of_root();
        }
        self.schema.remove_values_that_do_not_fit();
        self.remove_impossible_types()?;
        self.check_one_ofs()?;
        self.schema.leave_out_what_grammars_cannot_hold(self.options.has_any_order);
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
                    self.work.spend(branches.len())?;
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
                let mut comparisons = at;
                for right in branches[..at].iter().filter(|right| left.is_rival_of(right)) {
                    let mut work = 0;
                    may_overlap |=
                        !self.schema.are_apart(left, right, DEEPEST_COMPARISON, &mut work);
                    comparisons += work;
                    self.work.spend(comparisons / COMPARISONS_PER_WORK)?;
                    comparisons %= COMPARISONS_PER_WORK;
                }
                self.work.spend(comparisons / COMPARISONS_PER_WORK)?;
            }
        }
        if may_overlap {
            self.schema.leave_out("oneOf", "a value may fit more than one of its options");
        }
        Ok(())
    }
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

    fn remove_values_that_do_not_fit(&mut self) {
        for node in 0..self.nodes.len() {
            for at in 0..self.nodes[node].len() {
                let branch = &self.nodes[node][at];
                if let Some(values) = &branch.values {
                    let fitting =
                        values.iter().filter(|value| self.meets_conditions(branch, value));
                    self.nodes[node][at].values = Some(fitting.cloned().collect());
                }
            }
        }
    }

    /// Whether it is sure that no value fits both branches, by looking at most `depth` levels into them. The number of
    /// comparisons is added to `work`.
    fn are_apart(&self, left: &Branch, right: &Branch, depth: usize, work: &mut usize) -> bool {
        /// One pair of options is given up on after this many comparisons.
        const MOST_WORK: usize = 10_000;
        *work += 1;
        for (listing, other) in [(left, right), (right, left)] {
            if let Some(values) = &listing.values {
                *work += values.len() * other.values.as_ref().map_or(1, Vec::len);
                return !values.iter().any(|value| self.fits_branch(other, value));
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
        depth > 0
            && left.required().chain(right.required()).any(|property| {
                let [ours, theirs] =
                    [left, right].map(|side| self.branches(side.value_of(&property.key)));
                ours.iter().all(|ours| {
                    theirs.iter().all(|theirs| {
                        *work < MOST_WORK && self.are_apart(ours, theirs, depth - 1, work)
                    })
                })
            })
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
