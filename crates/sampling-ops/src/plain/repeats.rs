//! Finding where the end of a history has occurred before, for DRY and the n-gram ban.
//!
//! A *repeat* is an earlier stretch of the history that equals a suffix of it. The token after that
//! stretch is its *continuation*: drawing that token again would make the repeat longer.
//!
//! The search is the Z-algorithm, run backwards and only from places that hold the last token. Each
//! token is compared at most twice, however repetitive the history is.

use std::cell::Cell;

/// Pairs of a token's id and the length of the longest repeat that the token would continue. A step
/// usually has few, so they are stored inline.
pub type Repeats = smallvec::SmallVec<[(u32, u32); 16]>;

thread_local! {
    /// The working space of [`for_each_repeat`], which is kept so that a step does not allocate.
    static LENGTHS: Cell<Vec<usize>> = const { Cell::new(Vec::new()) };
}

/// Returns each token that has followed a suffix of `history` of at least `least` tokens, with the
/// length of the longest such suffix. The tokens are in order of id. `least` must be at least 1.
pub fn continuations(history: &[u32], least: usize) -> Repeats {
    let mut found = Repeats::new();
    for_each_repeat(history, |next, length| {
        if length < least {
            return;
        }
        // A looping history gives the same token many times in a row. Merging those at once keeps
        // the list short.
        if let Some((id, longest)) = found.last_mut()
            && *id == next
        {
            *longest = (*longest).max(length as u32);
        } else {
            found.push((next, length as u32));
        }
    });
    found.sort_unstable_by_key(|&(id, _)| id);
    found.dedup_by(|(id, length), (kept_id, kept_length)| {
        let is_duplicate = id == kept_id;
        if is_duplicate {
            *kept_length = (*kept_length).max(*length);
        }
        is_duplicate
    });
    found
}

/// Returns the tokens that DRY penalises, each with the length of its repeat, in order of id.
///
/// The result is that of [`continuations`] with two differences: a suffix may hold no breaker, and
/// a token that is itself a breaker is not listed.
pub fn unbroken_continuations(
    history: &[u32],
    least: usize,
    is_breaker: impl Fn(u32) -> bool,
) -> Repeats {
    // This closure counts the tokens after the history's last breaker, but stops at `most`.
    let unbroken =
        |most: usize| history.iter().rev().take(most).take_while(|&&id| !is_breaker(id)).count();
    if unbroken(least) < least {
        return Repeats::new();
    }
    let mut found = continuations(history, least);
    found.retain(|&mut (id, _)| !is_breaker(id));
    // Every repeat matches the same end of the history, so one limit cuts them all at the breaker.
    let longest = found.iter().map(|&(_, length)| length as usize).max().unwrap_or(0);
    let limit = unbroken(longest) as u32;
    for (_, length) in &mut found {
        *length = limit.min(*length);
    }
    found
}

/// Calls `visit` for each earlier occurrence of the history's last token, from the latest back. The
/// arguments are the token after the occurrence, and the length of the repeat that ends at it.
///
/// The search remembers the repeat that reaches furthest back. That stretch is a copy of the
/// history's end, so an occurrence inside it mirrors one near the end, whose length is already
/// known. Comparing can start from that length, or from the edge of the stretch if that is nearer.
fn for_each_repeat(history: &[u32], mut visit: impl FnMut(u32, usize)) {
    let Some((&last, earlier)) = history.split_last() else {
        return;
    };
    // `lengths[i]` is the length of the repeat that ends at the `i`-th occurrence from the end.
    // Entry 0 is a placeholder for the last token itself.
    let mut lengths = LENGTHS.take();
    lengths.clear();
    lengths.push(0);
    // The repeat that reaches furthest back starts at this index of the history, and has this entry
    // in `lengths`.
    let mut furthest_start = history.len();
    let mut furthest_entry = 0;
    for at in occurrences_from_the_end(earlier, last) {
        let covered = (at + 1).saturating_sub(furthest_start);
        let mut length = 0;
        if covered > 0 {
            let mirrored_entry = lengths.len() - furthest_entry;
            length = covered.min(lengths[mirrored_entry]);
        }
        while length <= at && history[at - length] == history[earlier.len() - length] {
            length += 1;
        }
        let start = at + 1 - length;
        if start < furthest_start {
            furthest_start = start;
            furthest_entry = lengths.len();
        }
        lengths.push(length);
        visit(history[at + 1], length);
    }
    LENGTHS.set(lengths);
}

/// Returns the indices at which `tokens` holds `wanted`, in descending order.
fn occurrences_from_the_end(tokens: &[u32], wanted: u32) -> impl Iterator<Item = usize> {
    // The tokens are searched in runs, because `contains` is vectorised and rules out most runs at
    // once.
    const RUN: usize = 32;
    let runs = tokens.chunks(RUN).enumerate().rev().filter(move |(_, run)| run.contains(&wanted));
    runs.flat_map(move |(number, run)| {
        (0..run.len()).rev().filter(move |&at| run[at] == wanted).map(move |at| number * RUN + at)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn by_definition(history: &[u32], least: usize, breaker: u32) -> Vec<(u32, u32)> {
        let mut longest = BTreeMap::new();
        for length in least..history.len() {
            let suffix = &history[history.len() - length..];
            for window in history.windows(length + 1) {
                if window.starts_with(suffix) && !window.contains(&breaker) {
                    longest.insert(window[length], length as u32);
                }
            }
        }
        longest.into_iter().collect()
    }

    #[test]
    fn every_short_history_matches_the_definition() {
        for (base, longest) in [(2u32, 13), (3, 8)] {
            for length in 0..=longest {
                for number in 0..base.pow(length) {
                    let history: Vec<u32> =
                        (0..length).map(|at| number / base.pow(at) % base).collect();
                    for (least, breaker) in [(1, 9), (3, 9), (2, 2)] {
                        assert_eq!(
                            unbroken_continuations(&history, least, |id| id == breaker)[..],
                            by_definition(&history, least, breaker),
                            "{history:?}"
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn a_repeat_may_overlap_itself() {
        assert_eq!(continuations(&[7; 100_000], 2)[..], [(7, 99_999)]);
        assert_eq!(continuations(&[1, 2, 3].repeat(50), 1)[..], [(1, 147)]);
    }
}
