// The cuts that look at the shape of the leading ranks.

// Those by entropy and by a Zipf curve look at this many.
enum { LEADING_RANKS = 100 };

// These three read the first ranks in order, on one thread, and say how many ranks to keep.

FN u32 count_by_entropy(SHARED const u64 *ranks, u32 count, float share) {
    if (count == 1u) return 1u;
    // Weights are in units of the second rank's, so that they keep their proportions on any row.
    float second = larger(key_of_rank(ranks[1]) - key_of_rank(ranks[0]), -1e30f);
    Sum rivals = {0.0f, 0.0f};
    ROLLED for (u32 at = 1; at < count; at++) add_to(rivals, weight_of(key_of_rank(ranks[at]), key_of_rank(ranks[1])));
    float excess = rivals.total * exp_of(second), log_total = log_one_plus(excess);
    float first = excess > 1e-30f ? log_total / exp_of(second) : rivals.total, entropy = 0.0f;

    ROLLED for (u32 pass = 0;; pass++) {
        Sum sum = {first, 0.0f};
        ROLLED for (u32 at = 1; at < count; at++) {
            float surprise = log_total - larger(key_of_rank(ranks[at]) - key_of_rank(ranks[0]), -1e30f);
            add_to(sum, weight_of(key_of_rank(ranks[at]), key_of_rank(ranks[1])) * surprise);
            if (pass == 1u && sum.total / entropy > share) return at;
        }
        if (pass == 1u) return count;
        entropy = sum.total;
    }
}

FN u32 count_by_curvature(SHARED const u64 *ranks, u32 count, u32 vocab_size, float share) {
    u32 end = count + 2u < vocab_size ? count + 2u : vocab_size;
    float total = 0.0f;
    ROLLED for (u32 pass = 0; pass < 2u; pass++) {
        Sum sum = {0.0f, 0.0f};
        float weight = 1.0f, drop = 0.0f;
        ROLLED for (u32 at = 1; at < end; at++) {
            float next = at < count ? weight_of(key_of_rank(ranks[at]), key_of_rank(ranks[0])) : 0.0f;
            if (at > 1u) add_to(sum, magnitude(drop - (weight - next)));
            if (pass == 1u && sum.total > share * total) return at - 1u;
            drop = weight - next;
            weight = next;
        }
        total = sum.total;
    }
    return vocab_size;
}

FN u32 count_by_zipf(SHARED const u64 *ranks, u32 count, u32 vocab_size, float mu) {
    Sum products = {0.0f, 0.0f}, squares = {0.0f, 0.0f};
    ROLLED for (u32 at = 1; at < count; at++) {
        float step = log_one_plus(1.0f / (float)at);
        add_to(products, step * smaller(key_of_rank(ranks[at - 1u]) - key_of_rank(ranks[at]), 1e30f));
        add_to(squares, step * step);
    }
    if (products.total == 0.0f) return vocab_size;
    float s = products.total / squares.total, log_size = log_of((float)vocab_size);
    float ratio = s == 1.0f ? 1.0f / log_size : (1.0f - s) / exp_minus_one((1.0f - s) * log_size);
    float kept = exp_of((mu * 0.69314718f + log_of(ratio)) / s);
    return (u32)smaller(larger(kept, 1.0f), (float)vocab_size);
}

FN bool is_by_curvature(u32 op) { return op == KeepCurvature || op == KeepSurvivorCurvature; }

FN u32 count_from_sorted(THREAD const Row &row, u32 op, u32 listed, float value) {
    SHARED const u64 *ranks = row.group.shared->list;
    u32 count = 0;
    if (row.group.index == 0u) {
        if (is_by_curvature(op)) count = count_by_curvature(ranks, listed, op == KeepCurvature ? row.vocab_size : listed, value);
        else if (op == KeepEntropy) count = count_by_entropy(ranks, listed, value);
        else count = count_by_zipf(ranks, listed, row.vocab_size, value);
        if (op == KeepSurvivorCurvature) {
            count = count > 1u ? count - 1u : 1u;
            if (count + 3u > listed) count = listed;
        }
    }
    return from_first(row.group, count);
}
