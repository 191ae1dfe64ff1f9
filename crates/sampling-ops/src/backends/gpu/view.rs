//! A view: one row, and what the first launch is to note about each of its blocks.
//!
//! It is the arguments of the op that reads it, laid out as in `kernel/source.h`. The masks and edits
//! that follow those are *foreseen*: the first launch applies them too.

pub(super) const ADDRESS: usize = 0;
pub(super) const DTYPE: usize = 2;
pub(super) const FIRST_ID: usize = 3;
pub(super) const END_ID: usize = 4;
/// Where its notes go in the scratch.
pub(super) const SUMMARY: usize = 5;
pub(super) const DETAIL: usize = 6;
/// The one at which its masses are taken.
pub(super) const TEMPERATURE: usize = 7;
/// How many words the foreseen ops have.
pub(super) const FORESEEN: usize = 8;
pub(super) const VIEW_WORDS: usize = 9;

/// What is noted of each block. Each of the first three includes those before it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detail {
    Maxima,
    Masses,
    Moments,
    /// Of a draft's probabilities.
    Sums,
}

/// A view that is yet to be given its row.
pub(super) fn blank(detail: Detail) -> [u32; VIEW_WORDS] {
    let mut view = [0; VIEW_WORDS];
    (view[DETAIL], view[TEMPERATURE]) = (detail as u32, 1f32.to_bits());
    view
}

/// How many numbers its summary has for each block.
pub(super) fn notes_per_block(view: &[u32]) -> usize {
    if view[DETAIL] == Detail::Sums as u32 { 1 } else { view[DETAIL] as usize + 1 }
}

/// Whether the summary of `view` has all that `other` needs. Both start at a view of the same row.
pub(super) fn covers(view: &[u32], other: &[u32]) -> bool {
    let [foreseen, others] =
        [view, other].map(|view| &view[VIEW_WORDS..][..view[FORESEEN] as usize]);
    let needs_no_masses = other[DETAIL] == Detail::Maxima as u32;
    view[DETAIL] >= other[DETAIL]
        && (needs_no_masses || view[TEMPERATURE] == other[TEMPERATURE])
        && foreseen == others
}
