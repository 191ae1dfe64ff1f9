// Starting a row, and giving it new logits.

// Resets the row to the view at `words[place]`. The top comes from the summary, so no logit is read unless the row
// has a NaN. It returns the first token that is NaN, or NONE.
FN u32 restart(THREAD Row &row, u32 place) {
    GLOBAL const u32 *view = row.memory.words + place;
    row.view = place;
    row.vocab_size = view[END_ID];
    row.maxima = view[SUMMARY];
    // Masses that were taken at another temperature describe the row only once it has been divided.
    row.detail = view[TEMPERATURE] == bits_of(1.0f) ? view[DETAIL] : (u32)MAXIMA;
    row.changes = 0;
    row.is_list = false;

    // A NaN maximum ranks above every number, so the best block is the first with a NaN if there is one.
    u64 best = 0;
    FOR_OWN_BLOCKS(row) best = better(best, rank_of(maximum_of(row, block), block));
    best = best_rank(row.group, best);
    row.top = key_of_rank(best);
    // The summary has no masses for a block with +infinity.
    if (row.top == INFINITE) row.detail = MAXIMA;
    if (!is_nan_bits(row.top)) return NONE;
    // Each thread tests one token of that block. The greatest inverted id is the lowest id.
    u32 id = id_of_rank(best) * BLOCK + row.group.index;
    return ~(u32)best_rank(row.group, is_nan_bits(logit_of(row, id)) ? ~id : 0u);
}

// Makes the row a list that holds only `token`, with a logit of 0. With NONE, the row has no survivor.
FN void force(THREAD Row &row, u32 token) {
    row.is_list = row.is_sorted = true;
    row.detail = MAXIMA;
    row.listed = token != NONE ? 1u : 0u;
    row.top = token != NONE ? 0.0f : GONE;
    if (row.group.index == 0u && token != NONE) row.group.shared->list[0] = rank_of(0.0f, token);
}

// Applies the change that has just been stored, at index `row.changes` of the chain, to each entry of a list. Each
// token is put into an octet of its own, so that `changed` serves both forms of row.
FN void change_list(THREAD Row &row, u32 kind) {
    SHARED u64 *list = row.group.shared->list;
    float top = GONE, kept = 0.0f;
    FOR_SHARE(row.group, row.listed) {
        u32 id = id_of_rank(list[at]);
        Octet octet;
        FOR_EIGHT octet.logits[place] = place == id % OCTET ? key_of_rank(list[at]) : GONE;
        float logit = highest_of(changed(octet, id / OCTET * OCTET, row.group.shared->changes, row.memory, row.changes, row.changes + 1u));
        list[at] = rank_of(logit, id);
        top = larger(top, logit);
        kept += logit != GONE ? 1.0f : 0.0f;
    }
    row.top = group_max(row.group, top);
    // Most changes can disturb the order: even a division can make two logits equal, and then their ids order them.
    // The list is sorted at once only if the change can remove tokens, which the sort moves to the end. A step's
    // masks and bans come before any list.
    row.is_sorted = kind >= ONLY_INFINITE;
    if (!row.is_sorted) return;
    sort_list(row.group, row.listed, BY_RANK);
    row.listed = (u32)group_sum(row.group, kept);
}

// Opens the blocks of a wide row to find their maxima after a change, and writes those to `maxima`. The change is
// known to have emptied every block whose old maximum was below `least`, so those stay closed. With GONE, every
// block is opened, even one whose old maximum was GONE or NaN.
FN void rescan(THREAD Row &row, GLOBAL float *maxima, float least) {
    FOR_OWN_BLOCKS(row) maxima[block] = maximum_of(row, block) < least ? GONE : 0.0f;
    float top = GONE;
    FOR_CHOSEN_BLOCKS(row, maxima[block] != GONE) {
        float highest = warp_max(row.group, highest_of(octet_at(row, first_of(row, block))));
        if (owns(row.group, block)) maxima[block] = highest;
        top = larger(top, highest);
    }
    row.top = group_max(row.group, top);
}

// Applies a change to a row of either form. A list is rewritten at once. A wide row adds the change to its chain,
// and brings its maxima up to date.
//
// `own_maxima` is the place of the group's own maxima in the scratch. `keeps_maxima` says that they need no
// update, because the first launch applied the change too, or because no later op reads them.
FN void apply(THREAD Row &row, Change change, u32 own_maxima, bool keeps_maxima) {
    if (row.group.index == 0u) store_change(row.group.shared->changes + row.changes * CHANGE_WORDS, change);
    // The barrier is needed only if this call goes on to read the chain. Otherwise the one before the next op
    // serves.
    if (row.is_list || !(keeps_maxima || change.kind == AFFINE)) BARRIER();
    if (row.is_list) {
        change_list(row, change.kind);
        return;
    }
    row.changes++;
    if (keeps_maxima) return;

    row.detail = MAXIMA;
    GLOBAL float *maxima = row.memory.scratch + own_maxima;
    if (change.kind == AFFINE) {
        FOR_OWN_BLOCKS(row) maxima[block] = by_affine(change, maximum_of(row, block));
        row.top = by_affine(change, row.top);
    } else {
        bool opens_all = change.kind == WITHOUT_NAN || change.kind == REPAIR;
        float least = opens_all ? GONE : change.kind == ONLY_INFINITE ? INFINITE : -LARGEST;
        rescan(row, maxima, is_cut(change.kind) ? lowest_logit(order_of(change), change.low) : least);
    }
    row.maxima = own_maxima;
}

// Whether dividing the top would overflow. Saturating would make the largest logits equal, so the row is then
// shifted by its top before it is divided, which keeps their distances.
FN bool needs_shift(THREAD const Row &row, float temperature) {
    return row.top != INFINITE && magnitude(row.top / temperature) > LARGEST;
}

// Returns how much of the view's summary describes the row once it is divided by `temperature`.
//
// The summary must have been taken at that temperature, of the row as it still is. The summary divided depths, and
// the row divides logits. The two round alike only while the quotients are small, so the top's is limited to 128.
FN u32 detail_after_dividing(THREAD const Row &row, float temperature) {
    GLOBAL const u32 *view = view_of(row);
    bool is_as_viewed = !row.is_list && row.maxima == view[SUMMARY] && bits_of(temperature) == view[TEMPERATURE];
    return is_as_viewed && magnitude(row.top / temperature) <= 128.0f ? view[DETAIL] : (u32)MAXIMA;
}
