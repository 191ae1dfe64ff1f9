// The cuts that look at the shape of the leading ranks: top-h, tail-free and mirostat 1. The files in `plain/`
// define them.
//
// Each `count_by_` function runs on one thread. It reads the first `count` of `ranks`, which are sorted by logit,
// and returns how many tokens to keep.

// The number of ranks that the cuts by entropy and by a Zipf curve look at.
enum { LEADING_RANKS = 100 };

// Top-h keeps the longest prefix whose running sum of -p ln p is at most `share` of the leading ranks' entropy. The
// first pass sums the entropy, and the second finds where the same running sum passes that share.
FN u32 count_by_entropy(SHARED const u64 *ranks, u32 count, float share) {
    if (count == 1u) return 1u;
    // Weights are in units of the second token's, so that they keep their proportions however far the first token
    // leads. `second` is that token's depth, and `first` is the first token's term of the entropy.
    float second = larger(depth_of(key_of_rank(ranks[1]), key_of_rank(ranks[0])), -1e30f);
    Sum rivals = {0.0f, 0.0f};
    ROLLED for (u32 at = 1; at < count; at++) add_to(rivals, weight_of(key_of_rank(ranks[at]), key_of_rank(ranks[1])));
    float excess = rivals.total * exp_of(second), log_total = log_one_plus(excess);
    float first = excess > 1e-30f ? log_total / exp_of(second) : rivals.total, entropy = 0.0f;

    ROLLED for (u32 pass = 0;; pass++) {
        Sum sum = {first, 0.0f};
        ROLLED for (u32 at = 1; at < count; at++) {
            float surprise = log_total - larger(depth_of(key_of_rank(ranks[at]), key_of_rank(ranks[0])), -1e30f);
            add_to(sum, weight_of(key_of_rank(ranks[at]), key_of_rank(ranks[1])) * surprise);
            if (pass == 1u && sum.total / entropy > share) return at;
        }
        if (pass == 1u) return count;
        entropy = sum.total;
    }
}

// Returns how much more a rank weighs than the next, whose logit is GONE if there is none. The drop comes from the gap
// between the logits, because subtracting close weights would leave mostly rounding.
FN float drop_between(float logit, float next, float top) { return -weight_of(logit, top) * exp_minus_one(depth_below(next, logit)); }

// Tail-free sampling ends where the running sum of the weights' absolute second differences passes `share` of its
// total. The first pass finds the total, and the second finds that place. If there is none, all tokens are kept.
FN u32 count_by_curvature(SHARED const u64 *ranks, u32 count, u32 vocab_size, float share) {
    // Removed tokens have a weight of 0, so only the first two of them add to the second differences.
    u32 end = count + 2u < vocab_size ? count + 2u : vocab_size;
    float total = 0.0f;
    ROLLED for (u32 pass = 0; pass < 2u; pass++) {
        Sum sum = {0.0f, 0.0f};
        float drop = 0.0f;
        ROLLED for (u32 at = 1; at < end; at++) {
            float next = at < count ? key_of_rank(ranks[at]) : GONE;
            float next_drop = at <= count ? drop_between(key_of_rank(ranks[at - 1u]), next, key_of_rank(ranks[0])) : 0.0f;
            if (at > 1u) add_to(sum, magnitude(drop - next_drop));
            if (pass == 1u && sum.total > share * total) return at - 1u;
            drop = next_drop;
        }
        total = sum.total;
    }
    return vocab_size;
}

// Mirostat 1 fits the exponent `s` of a Zipf curve to the gaps between the leading logits, by least squares. It
// then keeps the number of tokens at which such a curve gives a surprise of `mu` bits.
FN u32 count_by_zipf(SHARED const u64 *ranks, u32 count, u32 vocab_size, float mu) {
    Sum products = {0.0f, 0.0f}, squares = {0.0f, 0.0f};
    ROLLED for (u32 at = 1; at < count; at++) {
        float step = log_one_plus(1.0f / (float)at);
        add_to(products, step * smaller(-depth_of(key_of_rank(ranks[at]), key_of_rank(ranks[at - 1u])), 1e30f));
        add_to(squares, step * step);
    }
    if (products.total == 0.0f) return vocab_size;
    float s = products.total / squares.total, log_size = log_of((float)vocab_size);
    float ratio = s == 1.0f ? 1.0f / log_size : (1.0f - s) / exp_minus_one((1.0f - s) * log_size);
    float kept = exp_of((mu * 0.69314718f + log_of(ratio)) / s);
    return (u32)smaller(larger(kept, 1.0f), (float)vocab_size);
}

FN bool is_by_curvature(u32 op) { return op == KeepCurvature || op == KeepSurvivorCurvature; }

// Turns the count of a cut by curvature into that of its form over the survivors alone. That form ends one rank
// earlier, and keeps every survivor if it would remove fewer than three.
FN u32 one_rank_earlier(u32 count, u32 survivors) {
    count = count > 1u ? count - 1u : 1u;
    return count + 3u > survivors ? survivors : count;
}

// Returns to every thread the number of tokens that `op` keeps, from the first `listed` entries of the sorted list.
// `value` is the op's parameter.
FN u32 count_from_sorted(Row row, u32 op, u32 listed, float value) {
    SHARED const u64 *ranks = row.group.shared->list;
    u32 count = 0;
    if (row.group.index == 0u) {
        if (is_by_curvature(op)) count = count_by_curvature(ranks, listed, op == KeepCurvature ? vocab_size_of(row) : listed, value);
        else if (op == KeepEntropy) count = count_by_entropy(ranks, listed, value);
        else count = count_by_zipf(ranks, listed, vocab_size_of(row), value);
        if (op == KeepSurvivorCurvature) count = one_rank_earlier(count, listed);
    }
    return from_first(row.group, count);
}
