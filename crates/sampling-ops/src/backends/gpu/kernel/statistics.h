// Sums and counts over a row.

struct Moments {
    // The sum of the weights, exp(logit - top).
    float mass;
    // The mean of logit - top under the row's distribution.
    float mean_depth;
};

// Returns a block's mass against the row's top. The row's `detail` must be at least MASSES.
FN float mass_of_block(THREAD const Row &row, u32 block) {
    return weight_of(maximum_of(row, block), row.top) * noted(row, MASSES, block);
}

// Returns the row's mass, and with a `detail` of MOMENTS also its mean depth. With MASSES, the mean depth means
// nothing. The sums come from the summary if it still describes the row, and otherwise from the tokens.
FN Moments moments_of(THREAD const Row &row, u32 detail) {
    Sum mass = {0.0f, 0.0f}, moment = {0.0f, 0.0f};
    if (row.detail >= detail) {
        FOR_OWN_BLOCKS(row) {
            float own = mass_of_block(row, block), depth = depth_below(maximum_of(row, block), row.top);
            add_to(mass, own);
            if (detail == MOMENTS) add_to(moment, own * depth + exp_of(depth) * noted(row, MOMENTS, block));
        }
    } else {
        // Tokens deeper than 36 are skipped. Even the largest vocabulary of them weighs less than the total's
        // rounding.
        float least = larger(row.top - 36.0f, -LARGEST);
        FOR_SURVIVORS(row, least) {
            float depth = depth_of(walk.item.logit, row.top), weight = exp_of(depth);
            add_to(mass, weight);
            add_to(moment, weight * depth);
        }
    }
    Pair sums = group_sums(row.group, mass.total, moment.total);
    Moments moments = {sums.first, sums.second / sums.first};
    return moments;
}

FN float mass_of(THREAD const Row &row) { return moments_of(row, MASSES).mass; }

// Counts the tokens whose ranks by logit are at least `rank`. `first` is the count, which a float holds exactly.
// `second` is their total weight if `is_weighed`, and otherwise 0.
FN Pair reaching(THREAD const Row &row, u64 rank, bool is_weighed) {
    float least = key_of_rank(rank), count = 0.0f;
    Sum weight = {0.0f, 0.0f};
    FOR_SURVIVORS(row, least) {
        if (rank_of(walk.item.logit, walk.item.id) < rank) continue;
        count += 1.0f;
        if (is_weighed) add_to(weight, weight_of(walk.item.logit, row.top));
    }
    return group_sums(row.group, count, weight.total);
}

// Counts the logits that are at least `least`, which must be above GONE.
FN float count_from(THREAD const Row &row, float least) { return reaching(row, last_rank_with(least), false).first; }

// Returns the rank of the best token. The row must have a survivor.
FN u64 first_rank(THREAD const Row &row) {
    u64 best = 0;
    if (row.is_list) {
        FOR_SHARE(row.group, row.listed) best = better(best, row.group.shared->list[at]);
        return best_rank(row.group, best);
    }
    FOR_CHOSEN_BLOCKS(row, maximum_of(row, block) == row.top) {
        Octet octet = octet_at(row, first_of(row, block));
        FOR_EIGHT best = better(best, rank_of(octet.logits[place], first_of(row, block) + place));
        // The warp's later blocks can only tie with this one, and a tie goes to the lower id.
        break;
    }
    return best_rank(row.group, best);
}

// Returns the lowest logit that is within `sigmas` standard deviations of the top, for top-n-sigma.
//
// It makes three passes over the survivors: for their range and count, for their mean, and for their variance.
// Logits are halved, and measured against their range, so that nothing overflows. +infinity counts as LARGEST.
FN float sigma_floor(THREAD const Row &row, float sigmas) {
    float top = smaller(row.top, LARGEST), half_top = top * 0.5f, range = 0.0f, count = 0.0f;
    FOR_SURVIVORS(row, -LARGEST) {
        range = larger(range, half_top - smaller(walk.item.logit, top) * 0.5f);
        count += 1.0f;
    }
    range = group_max(row.group, range);
    count = group_sum(row.group, count);
    if (range == 0.0f) return -LARGEST;

    // The last two passes share one loop, to keep the code small. In the first of them, `variance` holds the mean.
    float mean = 0.0f, variance = 0.0f;
    ROLLED for (u32 pass = 0; pass < 2u; pass++) {
        Sum sum = {0.0f, 0.0f};
        FOR_SURVIVORS(row, -LARGEST) {
            float offset = (half_top - smaller(walk.item.logit, top) * 0.5f) / range - mean;
            add_to(sum, pass == 0u ? offset : offset * offset);
        }
        variance = group_sum(row.group, sum.total) / count;
        if (pass == 0u) mean = variance;
    }
    float half_depth = sigmas * root_of(variance) * range;
    if (half_depth > 1e37f) return larger(2.0f * (half_top - half_depth), -LARGEST);
    return at_least(top, -2.0f * half_depth);
}

// Returns the dynamic temperature, which goes from `lowest` to `highest` as the row's entropy goes from 0 to that
// of equal survivors.
FN float temperature_by_entropy(THREAD const Row &row, float lowest, float highest, float exponent) {
    float survivors = count_from(row, -LARGEST);
    if (survivors == 1.0f) return 1.0f;
    Moments moments = moments_of(row, MOMENTS);
    float flatness = smaller(larger((log_of(moments.mass) - moments.mean_depth) / log_of(survivors), 0.0f), 1.0f);
    return lowest + (highest - lowest) * (exponent == 0.0f ? 1.0f : power_of(flatness, exponent));
}
