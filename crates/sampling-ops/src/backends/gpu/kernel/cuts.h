// The primitives that remove tokens.

// Returns scale * mass^p * exp(mean depth)^q, where `terms` is the scale, p and q. This is `Weight` in
// `program/op.rs`.
FN float threshold_weight(GLOBAL const float *terms, Moments moments) {
    float weight = terms[2] == 0.0f ? terms[0] : terms[0] * exp_of(terms[2] * moments.mean_depth);
    ROLLED for (float power = terms[1]; power > 0.0f; power -= 1.0f) weight *= moments.mass;
    ROLLED for (float power = terms[1]; power < 0.0f; power += 1.0f) weight /= moments.mass;
    return weight;
}

// Returns the lowest rank that a threshold keeps, or NO_RANK if the threshold is above the top.
//
// `values` is the three terms of each of two weights, and then an offset. The least depth that is kept is the
// logarithm of the lower weight, plus the offset. The row's moments are computed only if a term uses them.
FN u64 end_by_threshold(Row row, GLOBAL const float *values) {
    float weight = smaller(values[0], values[3]), offset = values[6];
    bool needs_mean = (values[2] != 0.0f) | (values[5] != 0.0f);
    if (needs_mean | (values[1] != 0.0f) | (values[4] != 0.0f)) {
        Moments moments = {1.0f, 0.0f};
        if (needs_mean) moments = moments_of(row);
        else moments.mass = mass_of(row);
        weight = smaller(threshold_weight(values, moments), threshold_weight(values + 3, moments));
    }
    float depth = log_of(weight) + offset;
    return depth <= 0.0f ? last_rank_with(at_least(row->top, depth)) : NO_RANK;
}

// Cuts the row to the shortest prefix in `order` that meets `need`. `mass` is as for `find_prefix`.
FN void keep_prefix(Row row, Order order, Need need, float mass) {
    if (need.count >= vocab_size_of(row)) return;
    Prefix prefix = find_prefix(row, order, need, mass);
    if (prefix.listed != 0u) become_list(row, prefix.listed, SORTED);
    else apply(row, keep_ranks(order, prefix.last, NO_RANK));
}

// Cuts the row to its `count` best tokens. `only_draws_next` says that the program does nothing more with the row but
// draw from it.
OUTLINED void keep_count(Row row, u32 count, bool only_draws_next) {
    Need need = {count, 0.0f, NO_RANK, only_draws_next && row->detail >= MASS_BOUNDS};
    keep_prefix(row, by_logit(row), need, 0.0f);
}

// Cuts the row to its best tokens that have `share` of its mass, or with `is_typical` to its most typical ones. At least
// `min_keep` tokens stay. `only_draws_next` is as for `keep_count`.
OUTLINED void keep_share(Row row, bool is_typical, float share, u32 min_keep, bool only_draws_next) {
    u32 listed = row->listed;
    if (!is_typical & (listed != NONE)) {
        // One prefix sum gives both the mass of a list and the end of the cut.
        u32 count = Larger().of(count_by_weight(row, listed, share, true), min_keep);
        return become_list(row, count < listed ? count : listed, SORTED);
    }
    Moments moments = {1.0f, 0.0f};
    if (is_typical) moments = moments_of(row);
    else moments.mass = mass_of(row);
    Order order = {is_typical, row->top, moments.mean_depth};
    // A cut in the typical order would leave a wide row's notes stale.
    Need need = {min_keep, share * moments.mass, NO_RANK, only_draws_next && !is_typical};
    keep_prefix(row, order, need, moments.mass);
}

// Cuts the row to the tokens whose ranks by logit are at least `last`, and to no fewer than `min_keep`.
OUTLINED void keep_from(Row row, u64 last, u32 min_keep) {
    // The best token reaches any threshold but NO_RANK. So with no more to keep, the threshold is itself the cut's end.
    bool is_end = (min_keep == 1u) & (last != NO_RANK);
    if (is_end & !is_list(row)) {
        u32 listed = collect(row, by_logit(row), last, NO_RANK, NONE);
        if (listed != NONE) become_list(row, listed, UNSORTED);
        else apply(row, keep_ranks(by_logit(row), last, NO_RANK));
    } else if (is_end & (row->detail == SORTED)) {
        become_list(row, count_by_rank(row.group, row->listed, last), SORTED);
    } else {
        Need need = {min_keep, 0.0f, last, false};
        keep_prefix(row, by_logit(row), need, 0.0f);
    }
}

// Runs one of the cuts in `sorted.h` with its parameter `value`, and keeps at least `min_keep` tokens. A cut by
// curvature sorts in `spare`, which is as long as the row, if there are more survivors than the list holds.
OUTLINED void keep_by_shape(Row row, u32 op, float value, u32 min_keep, GLOBAL float *spare) {
    // A cut by curvature needs every survivor in order. The other two need only the leading ranks.
    Need all = {1u, 0.0f, LOWEST_RANK, false};
    u32 listed = is_by_curvature(op) ? list_prefix(row, all, 0.0f).length : first_ranks(row, LEADING_RANKS).listed;
    u32 count = listed != 0u ? count_from_sorted(row, op, listed, value) : count_long_list_by_curvature(row, op, value, spare);
    count = Larger().of(count, min_keep);
    if (count <= listed) become_list(row, count, SORTED);
    else keep_count(row, count, false);
}

// Returns the change of XTC. Of the tokens whose probabilities reach `threshold`, it removes all but the last. It
// removes nothing if fewer than `min_keep` tokens would remain, or if a spared token would go. `spared` is a count
// and then that many tokens, or NONE and then a table whose entries are not 0 for the spared tokens.
OUTLINED Change remove_leaders(Row row, float threshold, u32 min_keep, GLOBAL const u32 *spared) {
    float depth = log_of(threshold * mass_of(row));
    if (depth > 0.0f) return no_change();
    // Reductions find only maxima, so the lowest rank is found as the greatest of the inverted ranks.
    u64 inverted = 0, best_spared = 0;
    float least = at_least(row->top, depth), leaders = 0.0f;
    bool has_table = FOR_FILTERS && spared[0] == NONE;
    FOR_SURVIVORS(row, least) {
        u64 rank = rank_of(walk.item.logit, walk.item.id);
        inverted = better(inverted, ~rank);
        leaders += 1.0f;
        if (has_table && entry_of(memory_of(row), spared + 1, walk.item.id) != 0.0f) best_spared = better(best_spared, rank);
    }
    float removed = group_sum(row.group, leaders) - 1.0f;
    if (removed == 0.0f || (min_keep > 1u && count_from(row, -LARGEST) - removed < (float)min_keep)) return no_change();

    u64 last = ~best_rank(row.group, inverted);
    FOR_SHARE(row.group, has_table ? 0u : spared[0]) {
        Item item = {spared[at + 1u], logit_of(row, spared[at + 1u])};
        best_spared = better(best_spared, rank_in(by_logit(row), item));
    }
    if (spared[0] != 0u && best_rank(row.group, best_spared) > last) return no_change();
    return keep_ranks(by_logit(row), last_rank_with(-LARGEST), last);
}

// Returns the change that removes the tokens below the id `first`, if the others together are likelier than each one
// of them. In a wide row, only the block in which `first` lies is opened, and the notes speak for the others.
OUTLINED Change prefer_from(Row row, u32 first) {
    float best_other = GONE;
    Sum preferred = {0.0f, 0.0f};
    FOR_SHARE(row.group, is_list(row) ? row->listed : (u32)BLOCK) {
        Item item = {first / BLOCK * BLOCK + at, GONE};
        if (is_list(row)) item = item_of(row.group.shared->list[at]);
        else item.logit = logit_of(row, item.id);
        if (item.id < first) best_other = larger(best_other, item.logit);
        else add_to(preferred, weight_of(item.logit, row->top));
    }
    Notes notes = notes_of(row);
    FOR_SHARE(row.group, is_list(row) ? 0u : notes.blocks) {
        if (at < first / BLOCK) best_other = larger(best_other, divided(ending_of(row), noted(notes, MAXIMUM, at)));
        if (at > first / BLOCK) add_to(preferred, mass_of_block(notes, at));
    }
    best_other = group_max(row.group, best_other);
    return group_sum(row.group, preferred.total) > weight_of(best_other, row->top) ? keep_ids(first, NONE, 0u, 0u) : no_change();
}
