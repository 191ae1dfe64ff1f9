//! A group whose earlier steps are still on the device.
//!
//! The host does not yet know which samples end in those steps, so it counts on all of them going on. If the group's
//! first draw is among those steps, that includes the samples that the draw starts.

use super::Group;
use crate::{Batch, Error};

impl Group {
    /// The numbers of the samples that [`Batch::push_group_ahead`] gives a row, in order: the running ones, and those
    /// that the group's first draw starts if that has not been waited for.
    pub fn numbers_ahead(&self) -> impl Iterator<Item = usize> {
        self.running_numbers().chain(1..=self.unforked())
    }
}

impl Batch {
    /// Records that the model's next rows are for tokens that `group` does not have yet: those of the last of `steps`
    /// that have been [submitted](crate::Sampler::submit_groups) and not waited for. There is a row for each of the
    /// group's [`numbers_ahead`](Group::numbers_ahead), and each counts as a sequence of the batch.
    ///
    /// [`Sampler::check_ahead`](crate::Sampler::check_ahead) says whether a running sequence's settings let it run
    /// ahead. If they do not, the group's step fails.
    ///
    /// # Errors
    ///
    /// `steps` is 0 or would take a sequence to 2³² tokens, or the batch would have 2³² rows.
    pub fn push_group_ahead(&mut self, group: &Group, steps: usize) -> Result<(), Error> {
        // A sample that is yet to be forked stands where the first one does.
        let mut sequences: Vec<_> = group.running().collect();
        if let Some(&first) = sequences.first() {
            sequences.extend(std::iter::repeat_n(first, group.unforked()));
        }
        self.push_all_ahead(&sequences, steps)
    }
}
