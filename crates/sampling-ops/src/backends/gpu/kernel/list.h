// Filling and sorting the list in shared memory.
//
// The sort is a merge sort in which every entry finds its own place. In the first pass, an entry counts the entries
// of its run of COUNTED_RUN that come before it. Each later pass merges pairs of sorted runs, and an entry bisects
// the other run of its pair. Entries end in descending order of the bits that are compared.

// COUNTED_RUN is the length of the runs in a sort's first pass. LIST_SHARE is the most entries that a thread moves.
enum { COUNTED_RUN = 64, LIST_SHARE = LIST_CAPACITY / THREADS };

// The bits of a rank that a sort compares. BY_RANK puts the best token first, and BY_ID the lowest id.
#define BY_RANK (~(u64)0)
#define BY_ID ((u64)LAST_ID)

// Counts the entries from `start` up to `end` that come before `key`. Those entries must be sorted by `bits`.
FN u32 entries_before(SHARED const u64 *list, u32 start, u32 end, u64 key, u64 bits) {
    u32 low = start;
    ROLLED while (low < end) {
        u32 middle = (low + end) / 2u;
        if ((list[middle] & bits) > key) low = middle + 1u;
        else end = middle;
    }
    return low - start;
}

// Returns the place that the entry at `at` has once its run of `width` entries is sorted. Unless `width` is
// COUNTED_RUN, both halves of the run must be sorted already.
FN u32 place_in_run(SHARED const u64 *list, u32 count, u32 at, u32 width, u64 bits) {
    u32 start = at & ~(width - 1u), end = start + width < count ? start + width : count, middle = start + width / 2u;
    u64 key = list[at] & bits;
    if (width == COUNTED_RUN) {
        u32 before = 0;
        ROLLED for (u32 other = start; other < end; other += OCTET) {
            FOR_EIGHT before += other + place < end && (list[other + place] & bits) > key ? 1u : 0u;
        }
        return start + before;
    }
    if (at < middle) return at + entries_before(list, middle, end, key, bits);
    return at - width / 2u + entries_before(list, start, middle, key, bits);
}

// Sorts the first `count` entries of the list. No two entries are equal, so the result does not depend on the order
// in which they were gathered.
OUTLINED void sort_list(Group group, u32 count, u64 bits) {
    SHARED u64 *list = group.shared->list;
    ROLLED for (u32 width = COUNTED_RUN, sorted = 1; sorted < count; sorted = width, width *= 2u) {
        u64 entries[LIST_SHARE];
        u32 places[LIST_SHARE];
        UNROLLED for (u32 turn = 0, at = group.index; turn < LIST_SHARE; turn++, at += THREADS) {
            entries[turn] = at < count ? list[at] : 0;
            places[turn] = at < count ? place_in_run(list, count, at, width, bits) : NONE;
        }
        BARRIER();
        UNROLLED for (u32 turn = 0; turn < LIST_SHARE; turn++) {
            if (places[turn] != NONE) list[places[turn]] = entries[turn];
        }
        BARRIER();
    }
}

// Resets the `gathered` counter. Every thread must call it before any takes a place from that counter.
FN void start_gathering(Group group) {
    if (group.index == 0u) write_counter(&group.shared->gathered, 0u);
    BARRIER();
}

// Fills the list with the tokens of a wide row whose ranks in `order` are at least `last`, and sorts them by logit.
// It returns their number, or 0 if they do not fit. The row itself stays wide.
FN u32 gather(THREAD const Row &row, Order order, u64 last) {
    SHARED Shared *shared = row.group.shared;
    start_gathering(row.group);
    float least = lowest_logit(order, last);
    u32 count = 0;
    FOR_CHOSEN_BLOCKS(row, maximum_of(row, block) >= least) {
        // A warp stops as soon as one of its lanes has seen the list overflow.
        if (ballot(count > LIST_CAPACITY) != 0u) break;
        Octet octet = octet_at(row, first_of(row, block));
        FOR_EIGHT {
            Item item = {first_of(row, block) + place, octet.logits[place]};
            if (item.logit < least || rank_in(order, item) < last) continue;
            count = add_to_counter(&shared->gathered, 1u) + 1u;
            if (count <= LIST_CAPACITY) shared->list[count - 1u] = rank_of(item.logit, item.id);
        }
    }
    // Each thread has the counter's value after its own last entry, so the largest of those is the total.
    count = (u32)best_rank(row.group, count);
    if (count > LIST_CAPACITY) return 0u;
    sort_list(row.group, count, BY_RANK);
    return count;
}

// Turns the row into the first `count` entries of the list, which must be sorted by logit.
FN void become_list(THREAD Row &row, u32 count) {
    row.is_list = row.is_sorted = true;
    row.listed = count;
    row.detail = MAXIMA;
    row.top = key_of_rank(row.group.shared->list[0]);
}
