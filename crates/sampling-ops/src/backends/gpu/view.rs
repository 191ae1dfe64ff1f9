//! A *view* names one row, and says what the first launch is to note about each of its blocks.
//! Those notes are the view's *summary*.
//!
//! A view is `VIEW_WORDS` words among the arguments of the op that reads the row. The constants
//! here are offsets into those words, and must match the enum in `kernel/source.h`.
//!
//! The repair, masks and edits that directly follow a view in its program are *foreseen*: the first launch
//! applies them too, so the summary describes the row as it is after them. So is one division after
//! those, at whose temperature the summary's sums are taken, and so is resolving the infinities. Where
//! the row's top is an ordinary number, the second launch takes all these ops in with the view.

use candle_core::DType;

/// The offset of the row's address in bytes. The address takes two words, the low one first.
pub(super) const ADDRESS: usize = 0;
/// The offset of the code for the row's dtype, which [`dtype_code`] gives.
pub(super) const DTYPE: usize = 2;
/// The offset of the id of the token at the row's address. The id is 0, except in a shard that
/// starts in the middle of a block.
pub(super) const FIRST_ID: usize = 3;
/// The offset of the id that follows the row's last token.
pub(super) const END_ID: usize = 4;
/// The offset of the place in the scratch where the view's summary starts.
pub(super) const SUMMARY: usize = 5;
/// The offset of the view's [`Detail`].
pub(super) const DETAIL: usize = 6;
/// The offset of the temperature at which the summary's masses are taken, as the bits of an f32.
pub(super) const TEMPERATURE: usize = 7;
/// The offset of the number of words up to the end of the last foreseen repair, mask or edit.
pub(super) const EDITS_LENGTH: usize = 8;
/// The offset of the number of words that all the foreseen ops take up.
pub(super) const FORESEEN_LENGTH: usize = 9;
/// The length of a view, in words.
pub(super) const VIEW_WORDS: usize = 10;

/// How much the notes on a row's blocks tell. Each detail up to `Spreads` includes those before it.
/// The order must match the enum in `kernel/notes.h`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Detail {
    /// Nothing is known. An op can need this little, but no summary has it.
    Nothing,
    /// The block's largest logit.
    Maxima,
    /// A bound on the block's mass, which is what a cut leaves of `Masses`. An op can need it, but no
    /// summary has it.
    MassBounds,
    /// The sum of the block's weights, against its own maximum.
    Masses,
    /// The number of survivors, and the sum of each one's weight times its depth. The entropy follows
    /// from those.
    Moments,
    /// The sums of the survivors' depths and of their squares, from which their variance follows.
    Spreads,
    /// The plain sum of the block, for a row of a draft's probabilities.
    Sums,
}

/// The most numbers that are noted about a block, which is at [`Detail::Spreads`].
pub(super) const NOTE_KINDS: usize = 6;

impl Detail {
    /// Returns the least detail that a summary can have, of those that include this one.
    pub(super) fn in_summary(self) -> Self {
        match self {
            Self::Nothing => Self::Maxima,
            Self::MassBounds => Self::Masses,
            detail => detail,
        }
    }
}

/// Returns a view at a temperature of 1, which has yet to be pointed at its row.
pub(super) fn blank(detail: Detail) -> [u32; VIEW_WORDS] {
    let mut view = [0; VIEW_WORDS];
    view[DETAIL] = detail as u32;
    view[TEMPERATURE] = 1f32.to_bits();
    view
}

/// Returns the number by which `kernel/source.h` knows a dtype.
pub(super) fn dtype_code(dtype: DType) -> u32 {
    match dtype {
        DType::F32 => 0,
        DType::BF16 => 1,
        DType::F16 => 2,
        DType::U8 => 3,
        DType::U32 => 4,
        // Rows and tables have been checked or converted by now, so the only other dtype is i64.
        _ => 5,
    }
}

/// The dtype code of a table that is a bitmask in the scratch.
pub(super) const BITS: u32 = 6;

/// Returns the address of the row of the view that starts at `view[0]`.
#[cfg(any(feature = "cuda", feature = "metal", feature = "emulator"))]
pub(super) fn address(view: &[u32]) -> u64 {
    u64::from(view[ADDRESS + 1]) << 32 | u64::from(view[ADDRESS])
}

/// Sets the address of the row of the view that starts at `view[0]`.
pub(super) fn set_address(view: &mut [u32], address: u64) {
    view[ADDRESS] = address as u32;
    view[ADDRESS + 1] = (address >> 32) as u32;
}

/// Returns how many numbers the view's summary has for each block.
pub(super) fn notes_per_block(view: &[u32]) -> usize {
    match view[DETAIL] {
        detail if detail == Detail::Masses as u32 => 2,
        detail if detail == Detail::Moments as u32 => 4,
        detail if detail == Detail::Spreads as u32 => NOTE_KINDS,
        _ => 1,
    }
}

/// Whether the summary of `view` has all that `other` needs, so that the two can share it. Each
/// slice starts at a view of the same row, and goes on at least to the end of its foreseen ops.
pub(super) fn covers(view: &[u32], other: &[u32]) -> bool {
    // Maxima are noted before the temperature is applied, so only masses depend on it.
    let needs_no_masses = other[DETAIL] == Detail::Maxima as u32;
    view[DETAIL] >= other[DETAIL]
        && (needs_no_masses || view[TEMPERATURE] == other[TEMPERATURE])
        && foreseen_ops(view) == foreseen_ops(other)
}

/// Returns the words of the repair, masks and edits that the first launch applies to the view's row.
fn foreseen_ops(view: &[u32]) -> &[u32] {
    &view[VIEW_WORDS..][..view[EDITS_LENGTH] as usize]
}
