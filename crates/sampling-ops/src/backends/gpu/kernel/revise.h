// Giving a row new logits.

// Makes the row a list that holds only `token`, with a logit of 0. With NONE, the row has no survivor.
FN void force(Row row, u32 token) {
    if (!updates(row)) return;
    row->listed = token != NONE ? 1u : 0u;
    row->detail = SORTED;
    row->top = token != NONE ? 0.0f : GONE;
    row.group.shared->list[0] = rank_of(0.0f, token);
}

// Applies a change to each entry of a list.
FN void change_list(Row row, Change change) {
    SHARED u64 *list = row.group.shared->list;
    u32 listed = row->listed, kept = 0;
    float top = GONE;
    // Another thread may still be reading the entries, or writing a table that the change reads.
    BARRIER();
    FOR_SHARE(row.group, listed) {
        Item item = item_of(list[at]);
        float logit = mapped(change, item, memory_of(row));
        list[at] = rank_of(logit, item.id);
        top = larger(top, logit);
        kept += logit != GONE ? 1u : 0u;
    }
    top = group_max(row.group, top);
    // Most changes can disturb the order: even a division can make two logits equal, and then their ids order them.
    // The list is sorted at once only if the change can remove tokens, which the sort moves to the end. A step's
    // masks and bans come before any list.
    bool can_remove = change.kind >= ONLY_INFINITE;
    if (can_remove) {
        sort_list(row.group, listed);
        listed = group_total(row.group, kept);
    }
    if (row.group.index != 0u) return;
    row->top = top;
    row->listed = listed;
    row->detail = can_remove ? SORTED : UNSORTED;
}

// Makes a change part of a wide row's ending, or returns false if it cannot be. The notes must not be stale.
FN bool joins_ending(Row row, Change change) {
    Ending ending = ending_of(row);
    if (change.kind == AFFINE && !divides(ending) && !cuts(ending) && is_moderate(change.b)) {
        Ending division = {change.a, change.b, 1.0f / change.b, change.c, ending.low, ending.high};
        store_ending(&row->ending, division);
        row->top = divided(division, row->top);
        if (change.b != 1.0f) row->detail = MAXIMA;
        return true;
    }
    if (change.kind != KEEP_RANKS) return false;
    if (change.high != NO_RANK) {
        // XTC removes the best tokens, and the highest rank that it keeps is the new top. The notes still bound the
        // row, unless the top drops so far that their rounding matters.
        float drop = depth_of(key_of_rank(change.high), row->top);
        if (!(drop > -20.0f)) return false;
        row->noted_top += drop * ending.divisor;
        row->top = key_of_rank(change.high);
        row->ending.high = change.high;
    }
    row->ending.low = better(ending.low, change.low);
    if (row->detail > MASS_BOUNDS) row->detail = MASS_BOUNDS;
    return true;
}

// Appends a change to a wide row's chain, which makes its notes stale. It keeps the noted logit below which the blocks
// are sure to be empty, so that a rescan can leave those closed.
FN void change_chain(Row row, Change change) {
    if (change.kind == WITHOUT_NAN || change.kind == REPAIR) {
        // These two can turn any block's maximum into a number.
        row->noted_top = GONE;
    } else if (row->detail != NOTHING) {
        float least = change.kind == ONLY_INFINITE ? INFINITE : is_cut(change.kind) ? lowest_logit(order_of(change), change.low) : -LARGEST;
        row->noted_top = noted_floor(row, least);
    }
    row->detail = NOTHING;
    move_ending_to_chain(row);
    append_change(row, change);
}

// Applies a change to a row of either form.
OUTLINED void apply(Row row, Change change) {
    if (is_list(row)) change_list(row, change);
    else if (updates(row) && !joins_ending(row, change)) change_chain(row, change);
}

// Divides a row by a temperature. If dividing the top would overflow, saturating would make the largest logits equal.
// The row is then shifted by its top before it is divided, which keeps their distances.
FN Change division_by(Row row, float temperature) {
    bool needs_shift = row->top != INFINITE && magnitude(row->top / temperature) > LARGEST;
    if (needs_shift && row.group.index == 0u) row->is_shifted = true;
    return affine(needs_shift ? row->top : 0.0f, temperature, 0.0f);
}
