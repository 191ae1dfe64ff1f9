//! The one place where a batch is taken apart and put together again.

use std::collections::HashMap;
use std::hash::Hash;

/// A list that allocates nothing for a batch of one.
pub type Few<T> = smallvec::SmallVec<[T; 1]>;

/// Runs the items that share a key together, and returns their results in the items' own order.
///
/// `run` gives a result for each item of a group. It gets the groups in the order of their first
/// items, so the ranks of a sharded sampler all take them in the same order.
///
/// # Errors
///
/// Returns the first error from `run`. The groups after that one are not run.
#[doc(hidden)]
#[inline(never)]
pub fn split<I, K: Eq + Hash, T, E>(
    items: Few<I>,
    key_of: impl Fn(&I) -> K,
    mut run: impl FnMut(&K, Few<I>) -> Result<Few<T>, E>,
) -> Result<Few<T>, E> {
    // Most batches are a single group, which needs no map and no copy.
    if let Some(key) = items.first().map(&key_of)
        && items.iter().all(|item| key_of(item) == key)
    {
        return run(&key, items);
    }

    let mut group_of_key = HashMap::new();
    let mut groups: Vec<Few<I>> = Vec::new();
    let mut group_of_item = Vec::new();
    for item in items {
        let group = *group_of_key.entry(key_of(&item)).or_insert(groups.len());
        if group == groups.len() {
            groups.push(Few::new());
        }
        groups[group].push(item);
        group_of_item.push(group);
    }

    let run_group = |group: Few<I>| run(&key_of(&group[0]), group).map(Few::into_iter);
    let mut results: Vec<_> = groups.into_iter().map(run_group).collect::<Result<_, E>>()?;
    // A group keeps its items in order, so each item takes the next result of its group.
    Ok(group_of_item.into_iter().filter_map(|group| results[group].next()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_run_in_order_and_results_return_to_their_places() {
        let mut groups = Vec::new();
        let results = split(
            (1..8).collect(),
            |item| item % 3,
            |_, group: Few<u32>| {
                groups.push(group.to_vec());
                Ok::<_, ()>(group.iter().map(|item| 10 * item).collect())
            },
        );
        assert_eq!(results.unwrap()[..], [10, 20, 30, 40, 50, 60, 70]);
        assert_eq!(groups, [vec![1, 4, 7], vec![2, 5], vec![3, 6]]);
    }
}
