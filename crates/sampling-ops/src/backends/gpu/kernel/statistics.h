// Sums and counts over a row.

struct Moments {
    // The sum of the weights, exp(logit - top).
    float mass;
    // The mean of logit - top under the row's distribution.
    float mean_depth;
};

// Returns the mass of a wide row, whose notes must have MASSES, or of a sorted list.
OUTLINED float mass_of(Row row) {
    Sum mass = {0.0f, 0.0f};
    if (is_list(row)) {
        float top = row->top;
        FOR_SHARE(row.group, row->listed) add_to(mass, weight_of(key_of_rank(row.group.shared->list[at]), top));
    } else {
        Notes notes = notes_of(row);
        FOR_BLOCKS_TOGETHER(row.group, notes) {
            float own = 0.0f;
            FOR_JUDGED(notes) own += mass_of_block(notes, block) * (first + turn < notes.blocks ? 1.0f : 0.0f);
            add_to(mass, own);
        }
    }
    return group_sum(row.group, mass.total);
}

// Returns the moments of a wide row, whose notes must have MOMENTS, or of a sorted list.
OUTLINED Moments moments_of(Row row) {
    Sum mass = {0.0f, 0.0f}, moment = {0.0f, 0.0f};
    Notes notes = notes_of(row);
    bool is_wide = !is_list(row);
    FOR_SHARE(row.group, is_wide ? notes.blocks : row->listed) {
        // An entry of a list is like a block of one token, whose mass is 1 and whose moment is 0.
        float depth = larger(is_wide ? depth_of_block(notes, at) : depth_of(key_of_rank(row.group.shared->list[at]), row->top), -200.0f);
        float weight = exp_of(depth), own_mass = weight * (is_wide ? noted(notes, MASS, at) : 1.0f);
        add_to(mass, own_mass);
        add_to(moment, own_mass * depth + (is_wide ? weight * noted(notes, MOMENT, at) : 0.0f));
    }
    Pair sums = group_sums(row.group, mass.total, moment.total);
    Moments moments = {sums.first, sums.second / sums.first};
    return moments;
}

// Returns the entropy of the row's distribution, in nats. The notes of a wide row must have MOMENTS.
FN float entropy_of(Row row) {
    Moments moments = moments_of(row);
    return log_of(moments.mass) - moments.mean_depth;
}

// Counts the logits that are at least `least`, which must be above GONE. A float holds the count exactly.
OUTLINED float count_from(Row row, float least) {
    u32 count = 0;
    if (is_list(row)) {
        FOR_SHARE(row.group, row->listed) count += key_of_rank(row.group.shared->list[at]) >= least ? 1u : 0u;
    } else if (least == -LARGEST && row->detail >= MOMENTS) {
        Notes notes = notes_of(row);
        FOR_OWN_BLOCKS(row.group, notes) count += (u32)noted(notes, SURVIVORS, block);
    } else {
        // The hits are exactly the tokens to count, so they need not be visited.
        bool is_as_given = row->changes == 0u && !divides(ending_of(row)) && !cuts(ending_of(row)) && least != INFINITE;
        u32 chosen = choose_from(row, noted_floor(row, least));
        FOR_OWN_TILES(row.group, chosen) {
            Hits hits = is_as_given ? hits_in_source(row, chosen, tile, from_floor(least)) : hits_in_row(row, chosen, tile, from_floor(least));
            count += count_bits(hits.bits);
        }
    }
    return (float)group_total(row.group, count);
}

// Returns the rank of the best token, by a walk over those that tie at the top.
OUTLINED u64 first_rank_by_walk(Row row) {
    u64 best = 0;
    FOR_SURVIVORS(row, row->top) best = better(best, rank_of(walk.item.logit, walk.item.id));
    return best_rank(row.group, best);
}

// Returns the rank of the best token. The row must have a survivor.
OUTLINED u64 first_rank(Row row) {
    if (is_list(row) | divides(ending_of(row)) | cuts(ending_of(row))) return first_rank_by_walk(row);
    // The noted maxima are exact, so the best token is in the first block that has the top. The greatest inverted
    // number is the lowest number.
    Notes notes = notes_of(row);
    u32 inverted = 0;
    FOR_BLOCKS_TOGETHER(row.group, notes) FOR_JUDGED(notes) inverted = Larger().of(inverted, noted(notes, MAXIMUM, block) == notes.top ? ~block : 0u);
    u32 id = ~group_largest(row.group, inverted) * BLOCK + row.group.index;
    return best_rank(row.group, rank_of(logit_at(row, id), id));
}

// Returns the variance of the logits of a wide row whose notes have SPREADS, or NaN if the notes cannot be trusted to
// give it. Their sums of squares overflow for some rows, and lose the last bits, which matter only where a row has
// few survivors.
FN float noted_variance(Row row) {
    Notes notes = notes_of(row);
    float count = 0.0f, depths = 0.0f;
    FOR_OWN_BLOCKS(row.group, notes) {
        float survivors = noted(notes, SURVIVORS, block);
        count += survivors;
        if (survivors > 0.0f) depths += noted(notes, DEPTHS, block) + survivors * depth_of_block(notes, block);
    }
    Pair sums = group_sums(row.group, count, depths);

    // A token's distance from the mean is its depth in its block, plus the distance of the block's maximum.
    float mean = sums.second / sums.first, squares = 0.0f;
    FOR_OWN_BLOCKS(row.group, notes) {
        float survivors = noted(notes, SURVIVORS, block), distance = depth_of_block(notes, block) - mean;
        if (survivors > 0.0f) squares += noted(notes, SQUARED_DEPTHS, block) + distance * (2.0f * noted(notes, DEPTHS, block) + survivors * distance);
    }
    float variance = group_sum(row.group, squares) / sums.first;
    return sums.first > (float)LIST_CAPACITY && variance > 1e-4f && variance < 1e30f ? variance : float_from_bits(NONE);
}

// Returns the lowest logit that is within `sigmas` standard deviations of the top, for top-n-sigma.
//
// Where the notes do not give the variance, it makes three passes over the survivors: for their range and count, for
// their mean, and for their variance. Logits are halved, and measured against their range, so that nothing overflows.
// +infinity counts as LARGEST.
OUTLINED float sigma_floor(Row row, float sigmas) {
    if (!is_list(row)) {
        float variance = noted_variance(row);
        if (!is_nan_bits(variance)) return at_least(row->top, -sigmas * root_of(variance));
    }

    // The passes share one loop, to keep the code small. After the second of them, `variance` holds the mean.
    float top = smaller(row->top, LARGEST), half_top = top * 0.5f, range = 1.0f, count = 1.0f, mean = 0.0f, variance = 0.0f;
    ROLLED for (u32 pass = 0; pass < 3u; pass++) {
        Sum sum = {0.0f, 0.0f};
        float furthest = 0.0f;
        FOR_SURVIVORS(row, -LARGEST) {
            float offset = (half_top - smaller(walk.item.logit, top) * 0.5f) / range - mean;
            furthest = larger(furthest, offset);
            add_to(sum, pass == 0u ? 1.0f : pass == 1u ? offset : offset * offset);
        }
        variance = group_sum(row.group, sum.total) / count;
        if (pass == 1u) mean = variance;
        if (pass != 0u) continue;
        count = variance;
        range = group_max(row.group, furthest);
        if (range == 0.0f) return -LARGEST;
    }
    float half_depth = sigmas * root_of(variance) * range;
    if (half_depth > 1e37f) return larger(2.0f * (half_top - half_depth), -LARGEST);
    return at_least(top, -2.0f * half_depth);
}

// Returns the dynamic temperature, which goes from `lowest` to `highest` as the row's entropy goes from 0 to that
// of equal survivors.
FN float temperature_by_entropy(Row row, float lowest, float highest, float exponent) {
    float survivors = count_from(row, -LARGEST);
    if (survivors == 1.0f) return 1.0f;
    float flatness = smaller(larger(entropy_of(row) / log_of(survivors), 0.0f), 1.0f);
    return lowest + (highest - lowest) * (exponent == 0.0f ? 1.0f : power_of(flatness, exponent));
}
