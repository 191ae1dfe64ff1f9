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
FN u64 end_by_threshold(THREAD const Row &row, GLOBAL const float *values) {
    Moments moments = {1.0f, 0.0f};
    bool needs_mean = values[2] != 0.0f || values[5] != 0.0f;
    if (needs_mean || values[1] != 0.0f || values[4] != 0.0f) moments = moments_of(row, needs_mean ? MOMENTS : MASSES);
    float depth = log_of(smaller(threshold_weight(values, moments), threshold_weight(values + 3, moments))) + values[6];
    return depth <= 0.0f ? last_rank_with(at_least(row.top, depth)) : NO_RANK;
}

// Runs the cut `op` with its parameters `values`, and keeps at least `min_keep` tokens.
//
// Each kind of cut is first turned into a Need, and one call then finds that prefix. If the prefix is found in the
// list, the row becomes that list. Otherwise `change` is set to the cut, which the caller must apply. The result is
// false if the kernel cannot make the cut, which is when a cut by curvature has more survivors than the list holds,
// and `spare`, a buffer as long as the row, is null.
FN bool cut(THREAD Row &row, u32 op, GLOBAL const float *values, u32 min_keep, GLOBAL float *spare, THREAD Change &change) {
    Order order = by_logit(row);
    Need need = {min_keep, 0.0f, NO_RANK};
    Moments moments = {1.0f, 0.0f};
    if (op == KeepEntropy || is_by_curvature(op) || op == KeepZipf) {
        // A cut by curvature needs every survivor in order. The other two need only the leading ranks.
        Need leaders = {LEADING_RANKS, 0.0f, is_by_curvature(op) ? last_rank_with(-LARGEST) : NO_RANK};
        if (is_by_curvature(op)) leaders.count = 1u;
        u32 listed = find_prefix(row, order, leaders, 0.0f).listed;
        if (listed == 0u && spare == nullptr) return false;
        row.is_sorted = true;
        u32 count = listed != 0u ? count_from_sorted(row, op, listed, values[0]) : count_long_list_by_curvature(row, op, values[0], spare);
        need.count = count > min_keep ? count : min_keep;
        if (need.count <= listed) {
            become_list(row, need.count);
            return true;
        }
    } else if (op == KeepDeviations) {
        need.last = last_rank_with(sigma_floor(row, values[0]));
    } else if (op == KeepThreshold) {
        need.last = end_by_threshold(row, values);
    } else if (op == KeepMass || op == KeepTypical) {
        order.is_typical = op == KeepTypical;
        moments = moments_of(row, order.is_typical ? MOMENTS : MASSES);
        order.mean_depth = moments.mean_depth;
        need.weight = values[0] * moments.mass;
    }

    if (need.count >= row.vocab_size) return true;
    Prefix prefix = find_prefix(row, order, need, moments.mass);
    if (prefix.listed != 0u) become_list(row, prefix.listed);
    else change = keep_ranks(order, prefix.last, NO_RANK);
    return true;
}

// Returns the change of XTC. Of the tokens whose probabilities reach `threshold`, it removes all but the last. It
// removes nothing if fewer than `min_keep` tokens would remain, or if a spared token would go. `spared` is a count
// and then that many tokens, or NONE and then a table whose entries are not 0 for the spared tokens.
FN Change remove_leaders(THREAD const Row &row, float threshold, u32 min_keep, GLOBAL const u32 *spared) {
    float depth = log_of(threshold * mass_of(row));
    if (depth > 0.0f) return no_change();
    float least = at_least(row.top, depth), removed = count_from(row, least) - 1.0f;
    if (removed == 0.0f || (min_keep > 1u && count_from(row, -LARGEST) - removed < (float)min_keep)) return no_change();

    // Reductions find only maxima, so the lowest rank is found as the greatest of the inverted ranks.
    u64 inverted = 0, best_spared = 0;
    bool has_table = FOR_FILTERS && spared[0] == NONE;
    FOR_SURVIVORS(row, least) {
        u64 rank = rank_of(walk.item.logit, walk.item.id);
        inverted = better(inverted, ~rank);
        if (has_table && entry_of(row.memory, spared + 1, walk.item.id) != 0.0f) best_spared = better(best_spared, rank);
    }
    u64 last = ~best_rank(row.group, inverted);
    FOR_SHARE(row.group, has_table ? 0u : spared[0]) {
        Item item = {spared[at + 1u], logit_of(row, spared[at + 1u])};
        best_spared = better(best_spared, rank_in(by_logit(row), item));
    }
    if (spared[0] != 0u && best_rank(row.group, best_spared) > last) return no_change();
    return keep_ranks(by_logit(row), last_rank_with(-LARGEST), last);
}

// Returns the change that removes the tokens below the id `first`, if the others together are likelier than each one
// of them.
FN Change prefer_from(THREAD const Row &row, u32 first) {
    float best_other = GONE;
    Sum preferred = {0.0f, 0.0f};
    FOR_SURVIVORS(row, -LARGEST) {
        if (walk.item.id < first) best_other = larger(best_other, walk.item.logit);
        else add_to(preferred, weight_of(walk.item.logit, row.top));
    }
    best_other = group_max(row.group, best_other);
    return group_sum(row.group, preferred.total) > weight_of(best_other, row.top) ? keep_ids(first, NONE, 0u, 0u) : no_change();
}
