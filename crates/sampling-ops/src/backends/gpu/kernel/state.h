// The state of a job's row, in either of its two forms.
//
// A row that has been cut to few tokens is a list in shared memory. Any other row is wide, and is never rewritten. It
// is the caller's logits, then a chain of changes, and then an ending, which are applied to each logit that is loaded.
//
// Notes on each block let most blocks of a wide row stay closed. A block's noted maximum is from before the ending, and
// any logit from there is called a *noted* logit. The noted sums are of depths after the ending's division, because a
// temperature changes them in no simple way. A change that cannot join the ending makes the notes stale, until an op
// needs them and `rescan.h` takes them again.

// The last two changes to a wide row: a division, and then a cut by logit. Nearly every row has no others, besides
// those that the first launch foresaw. Neither reverses two logits, so the notes still bound the row after them.
struct Ending {
    // The division is (logit - shift) / divisor - offset. `reciprocal` is 1 / divisor.
    float shift;
    float divisor;
    float reciprocal;
    float offset;
    // The cut keeps the ranks from `low` to `high`.
    u64 low;
    u64 high;
};

// The state is in shared memory, because a copy for each thread would not leave the registers to open blocks in.
struct alignas(16) RowState {
    Ending ending;

    // The caller's logits, as in the view. `end_id` is the size of the vocabulary.
    u64 address;
    u32 dtype;
    u32 first_id;
    u32 end_id;
    // The length of the chain of changes.
    u32 changes;
    // The place among the launch's words of a bitmask in the chain, or NONE.
    u32 mask;
    // Whether a change in the chain may raise a logit, or may remove so many that a walk should not ignore it.
    u32 must_apply_chain;

    // The place of the notes in the scratch. They are the view's summary at first, and the group's own after a rescan.
    u32 notes;
    // How much the notes tell of the row as it now stands. With NOTHING they are stale. A list needs no notes, and has
    // SORTED or UNSORTED here.
    u32 detail;
    // The noted logit that stands for the row's top. While the notes are stale, it is instead a noted logit below
    // which no block has a survivor.
    float noted_top;
    // The largest logit, or GONE if no token survives. It means nothing while a wide row's notes are stale.
    float top;

    // The number of entries of the shared list that the row is, or NONE if the row is wide.
    u32 listed;
    // The place of the view among the launch's words.
    u32 view;
    // Whether a division had to shift the row by its top.
    bool is_shifted;
    // Whether the row has been given to its tokens at +infinity.
    bool had_infinity;
    // Where the row had NaNs, as `restart.h` explains.
    u32 nans;
};
