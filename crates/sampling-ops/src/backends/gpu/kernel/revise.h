// Starting a row, and giving it new logits.

// Goes to a view of the caller's logits, without reading them. Returns the first token that is NaN, or NONE.
FN u32 restart(THREAD Row &row, u32 place) {
    GLOBAL const u32 *view = row.memory.words + place;
    row.view = place;
    row.vocab_size = view[END_ID];
    row.maxima = view[SUMMARY];
    row.detail = view[TEMPERATURE] == bits_of(1.0f) ? view[DETAIL] : (u32)MAXIMA;
    row.changes = 0;
    row.is_list = false;

    // A NaN maximum ranks above every number.
    u64 best = 0;
    FOR_OWN_BLOCKS(row) best = better(best, rank_of(maximum_of(row, block), block));
    best = best_rank(row.group, best);
    row.top = key_of_rank(best);
    if (!is_nan_bits(row.top)) return NONE;
    u32 id = id_of_rank(best) * BLOCK + row.group.index;
    return ~(u32)best_rank(row.group, is_nan_bits(logit_of(row, id)) ? ~id : 0u);
}

FN void force(THREAD Row &row, u32 token) {
    row.is_list = row.is_sorted = true;
    row.detail = MAXIMA;
    row.listed = token != NONE ? 1u : 0u;
    row.top = token != NONE ? 0.0f : GONE;
    if (row.group.index == 0u && token != NONE) row.group.shared->list[0] = rank_of(0.0f, token);
}

FN void change_list(THREAD Row &row, u32 kind) {
    SHARED u64 *list = row.group.shared->list;
    float top = GONE, kept = 0.0f;
    FOR_SHARE(row.group, row.listed) {
        u32 id = id_of_rank(list[at]);
        Octet octet;
        FOR_EIGHT octet.logits[place] = place == id % OCTET ? key_of_rank(list[at]) : GONE;
        float logit = highest_of(changed(octet, id / OCTET * OCTET, row.group.shared, row.memory.words, row.changes, row.changes + 1u));
        list[at] = rank_of(logit, id);
        top = larger(top, logit);
        kept += logit != GONE ? 1.0f : 0.0f;
    }
    row.top = group_max(row.group, top);
    // Even a division can make two logits equal, and then their ids order them. Bans come before any list.
    row.is_sorted = is_cut(kind);
    if (!row.is_sorted) return;
    sort_list(row.group, row.listed, BY_RANK);
    row.listed = (u32)group_sum(row.group, kept);
}

// Takes the maxima anew. Blocks that were below `least` are known to have been emptied.
FN void rescan(THREAD Row &row, GLOBAL float *maxima, float least) {
    FOR_OWN_BLOCKS(row) maxima[block] = maximum_of(row, block) >= least ? maximum_of(row, block) : GONE;
    float top = GONE;
    FOR_CHOSEN_BLOCKS(row, maxima[block] != GONE) {
        float highest = warp_max(row.group, highest_of(octet_at(row, first_of(row, block))));
        if (owns(row.group, block)) maxima[block] = highest;
        top = larger(top, highest);
    }
    row.top = group_max(row.group, top);
}

// The group's own maxima are at `own_maxima` in the scratch. `is_foreseen` if the summary already has the change.
FN void apply(THREAD Row &row, Change change, u32 own_maxima, bool is_foreseen) {
    if (row.group.index == 0u) store_change(row.group.shared->changes[row.changes], change);
    if (row.is_list || !(is_foreseen || change.kind == AFFINE)) BARRIER();
    if (row.is_list) {
        change_list(row, change.kind);
        return;
    }
    row.changes++;
    if (is_foreseen) return;

    row.detail = MAXIMA;
    GLOBAL float *maxima = row.memory.scratch + own_maxima;
    if (change.kind == AFFINE) {
        FOR_OWN_BLOCKS(row) maxima[block] = by_affine(change, maximum_of(row, block));
        row.top = by_affine(change, row.top);
    } else {
        float least = change.kind == ONLY_INFINITE ? INFINITE : -LARGEST;
        rescan(row, maxima, is_cut(change.kind) ? lowest_logit(order_of(change), change.low) : least);
    }
    row.maxima = own_maxima;
}

// Saturating the largest logits would make them equal; shifting keeps their distances.
FN bool needs_shift(THREAD const Row &row, float temperature) { return magnitude(row.top / temperature) > LARGEST; }

// How much of the view's summary describes the row once it is divided. The summary divides depths,
// and the row divides logits, which rounds otherwise unless they are small.
FN u32 detail_after_dividing(THREAD const Row &row, float temperature) {
    GLOBAL const u32 *view = view_of(row);
    bool is_as_viewed = !row.is_list && row.maxima == view[SUMMARY] && bits_of(temperature) == view[TEMPERATURE];
    return is_as_viewed && magnitude(row.top / temperature) <= 128.0f ? view[DETAIL] : (u32)MAXIMA;
}
