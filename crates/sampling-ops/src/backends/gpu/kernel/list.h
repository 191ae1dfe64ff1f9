// Filling and sorting the list in shared memory.
//
// In a sort, every entry finds its own place, and the best rank ends first. In a short list, several threads count the
// entries that come before each. A longer one has a merge sort. In its first pass, an entry counts within its run of
// COUNTED_RUN. Each later pass merges WAYS sorted runs, and an entry bisects all of them side by side.

// LIST_SHARE is the most entries that a thread moves.
enum { SHORT_LIST = THREADS / 2, COUNTED_RUN = 32, WAYS = 4, LIST_SHARE = LIST_CAPACITY / THREADS };

// Returns the place that the entry at `at` has once its run of `width` entries is sorted. Unless `width` is
// COUNTED_RUN, each of the run's WAYS parts must be sorted already.
OUTLINED u32 place_in_run(Group group, u32 count, u32 at, u32 width) {
    SHARED const u64 *list = group.shared->list;
    u32 start = at & ~(width - 1u), place_of_entry = start;
    u64 rank = list[at];
    if (width == COUNTED_RUN) {
        ROLLED for (u32 other = start; other < start + COUNTED_RUN && other < count; other += OCTET) {
            FOR_EIGHT place_of_entry += ((other + place < count) & (list[other + place] > rank)) ? 1u : 0u;
        }
        return place_of_entry;
    }

    // Each of `ends` is the end of the entries above `rank` in one part. The steps halve, and the last is taken twice,
    // so that together they can cross a whole part.
    u32 part = width / WAYS, ends[WAYS];
    UNROLLED for (u32 way = 0; way < WAYS; way++) ends[way] = start + way * part;
    ROLLED for (u32 span = part; span > 0u; span /= 2u) {
        u32 step = (span + 1u) / 2u;
        UNROLLED for (u32 way = 0; way < WAYS; way++) {
            u32 tried = ends[way] + step - 1u;
            if ((tried < count) & (list[tried % LIST_CAPACITY] > rank)) ends[way] += step;
        }
    }
    UNROLLED for (u32 way = 0; way < WAYS; way++) place_of_entry += ends[way] - (start + way * part);
    return place_of_entry;
}

// Sorts a list of at most SHORT_LIST entries. Two threads count for each entry, or four if there are enough.
FN void sort_short_list(Group group, u32 count) {
    SHARED u64 *list = group.shared->list;
    u32 helper_bits = count <= THREADS / 4 ? 2u : 1u, helpers = 1u << helper_bits, at = group.index >> helper_bits, before = 0;
    u64 rank = list[at];
    // Only the warps that have an entry need to count.
    u32 end = (group.index / LANES * LANES) >> helper_bits < count ? count : 0u;
    ROLLED for (u32 other = (group.index & (helpers - 1u)) * OCTET; other < end; other += helpers * OCTET) {
        FOR_EIGHT before += ((other + place < count) & (list[other + place] > rank)) ? 1u : 0u;
    }
    u32 lane = lane_of(group), further = from_lane(before, lane ^ 2u);
    before += helpers == 4u ? further : 0u;
    before += from_lane(before, lane ^ 1u);
    BARRIER();
    if ((at < count) & ((group.index & (helpers - 1u)) == 0u)) list[before] = rank;
    BARRIER();
}

// Sorts the first `count` entries of the list. No two entries are equal, so the result does not depend on the order
// in which they were gathered.
OUTLINED void sort_list(Group group, u32 count) {
    if (count <= SHORT_LIST) return sort_short_list(group, count);
    SHARED u64 *list = group.shared->list;
    ROLLED for (u32 width = COUNTED_RUN, sorted = 1; sorted < count; sorted = width, width *= WAYS) {
        u64 entries[LIST_SHARE];
        u32 places[LIST_SHARE];
        UNROLLED for (u32 turn = 0, at = group.index; turn < LIST_SHARE; turn++, at += THREADS) {
            entries[turn] = at < count ? list[at] : 0;
            places[turn] = at < count ? place_in_run(group, count, at, width) : NONE;
        }
        BARRIER();
        UNROLLED for (u32 turn = 0; turn < LIST_SHARE; turn++) {
            if (places[turn] != NONE) list[places[turn]] = entries[turn];
        }
        BARRIER();
    }
}

// Resets the `gathered` counter. A barrier must follow before any thread takes a place from it, such as those with
// which a walk over a wide row starts.
FN void reset_gathered(Group group) {
    if (group.index == 0u) write_counter(&group.shared->gathered, 0u);
}

// Fills the list with the tokens of a wide row whose ranks in `order` are from `low` to `high`, in no fixed order. It
// returns their number, or NONE if they do not fit or may lie in more than `most_blocks` blocks. The row stays wide.
OUTLINED u32 collect(Row row, Order order, u64 low, u64 high, u32 most_blocks) {
    InShared<Shared> shared = row.group.shared;
    reset_gathered(row.group);
    Walk walk = walk_of(row, span_of_ranks(order, low, high));
    if (walk.chosen > most_blocks) return NONE;
    // Each warp takes its places together, and stops as soon as it has seen the list overflow.
    u32 count = 0, lane = lane_of(row.group);
    ROLLED while (count <= LIST_CAPACITY && advance(row, walk)) {
        bool is_wanted = is_between(rank_in(order, walk.item), low, high);
        u32 votes = ballot(is_wanted), start = lane == 0u ? add_to_counter(&shared->gathered, count_bits(votes)) : 0u;
        start = from_lane(start, 0u);
        u32 place = start + count_bits(votes & ((1u << lane) - 1u));
        if (is_wanted & (place < LIST_CAPACITY)) shared->list[place] = rank_of(walk.item.logit, walk.item.id);
        count = start + count_bits(votes);
    }
    // Each warp has the counter's value after its own last entry, so the largest of those is the total.
    count = group_largest(row.group, count);
    return count <= LIST_CAPACITY ? count : NONE;
}

// Fills the list with the tokens of a wide row whose ranks in `order` are at least `last`, and sorts them by logit.
// It returns their number, or 0 where `collect` gives up.
FN u32 gather(Row row, Order order, u64 last, u32 most_blocks) {
    u32 count = collect(row, order, last, NO_RANK, most_blocks);
    if (count == NONE) return 0u;
    sort_list(row.group, count);
    return count;
}

// Turns the row into the first `count` entries of the list. `order` is SORTED, or else UNSORTED for a list that has
// the row's best token.
FN void become_list(Row row, u32 count, u32 order) {
    if (!updates(row)) return;
    row->listed = count;
    row->detail = order;
    if (order == SORTED) row->top = key_of_rank(row.group.shared->list[0]);
}
