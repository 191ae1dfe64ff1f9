// A radix search for the end of a prefix of ranks. It works in either order and for a prefix of any length, so no
// wide row is ever sorted.
//
// The search keeps a range of ranks that may hold the end. Each pass spreads the tokens of that range over 256
// bins, and adds the bins up from the best until they reach the target. The bin in which they do becomes the next
// range, until a single token decides. If the whole range falls short of the target, the search goes on with a
// range further down.

// Converts a weight to an integer, so that sums of weights are exact in any order. The scale is a power of two at
// which a whole row's sum fits in 63 bits. Every survivor weighs at least 1.
FN u64 fixed_point(THREAD const Row &row, float weight) {
    // The exponent of the float gives the number of bits in the vocabulary's size.
    u32 row_bits = (bits_of((float)row.vocab_size) >> 23) - 126u;
    u64 fixed = (u64)(weight * float_from_bits((127u + 62u - row_bits) << 23));
    return fixed > 0 ? fixed : 1;
}

// Returns what a bin adds towards the target: its fixed-point weight if `by_mass`, and otherwise its count.
FN u64 bin_weight(SHARED Shared *shared, bool by_mass, u32 bin) {
    if (!by_mass) return read_counter(&shared->bin_count[bin]);
    return (u64)read_counter(&shared->bin_high[bin]) << 32 | read_counter(&shared->bin_low[bin]);
}

// Fills the histogram with the tokens whose ranks are from `high` down to `low`. Bin 0 has the best ranks, and each
// bin spans 2^shift of them. Each run of bins is then summed into `by_run`.
FN void fill_bins(THREAD const Row &row, Order order, bool by_mass, u64 low, u64 high, u32 shift) {
    SHARED Shared *shared = row.group.shared;
    u32 own = row.group.index;
    BARRIER();
    write_counter(&shared->bin_count[own], 0u);
    write_counter(&shared->bin_low[own], 0u);
    write_counter(&shared->bin_high[own], 0u);
    BARRIER();
    float least = lowest_logit(order, low);
    FOR_SURVIVORS(row, least) {
        u64 rank = rank_in(order, walk.item);
        if (rank < low || rank > high) continue;
        u32 bin = (u32)((high - rank) >> shift);
        add_to_counter(&shared->bin_count[bin], 1u);
        if (by_mass) {
            u64 weight = fixed_point(row, weight_of(walk.item.logit, row.top));
            u32 before = add_to_counter(&shared->bin_low[bin], (u32)weight);
            u32 carry = before + (u32)weight < before ? 1u : 0u;
            add_to_counter(&shared->bin_high[bin], (u32)(weight >> 32) + carry);
        }
    }
    BARRIER();
    if (own < RUN) {
        u64 run = 0;
        for (u32 bin = own * RUN; bin < (own + 1u) * RUN; bin++) run += bin_weight(shared, by_mass, bin);
        shared->by_run[own] = run;
    }
    BARRIER();
}

// Returns a rank that ends the shortest prefix which has `target` tokens, or with `by_mass` that fixed-point
// weight. The prefix is the tokens whose ranks are at least the result, and is the whole row if the row falls
// short. `least` is a guess at the prefix's lowest key, and any guess gives the same prefix.
FN u64 search(THREAD const Row &row, Order order, bool by_mass, u64 target, float least) {
    SHARED Shared *shared = row.group.shared;
    float best = order.is_typical ? 0.0f : row.top, depth = 6.0f;
    // The range is from `high` down to `low`, and `before` is the count or the weight of the tokens above it.
    u64 high = rank_of(best, 0u), low = last_rank_with(least), before = 0;
    for (;;) {
        u32 shift = 0, run = 0;
        while ((high - low) >> shift >= THREADS) shift++;
        fill_bins(row, order, by_mass, low, high, shift);
        for (; run < RUN && before + shared->by_run[run] < target; run++) before += shared->by_run[run];

        // The range falls short of the target. Unless it reached the lowest key, the next range lies below it.
        if (run == RUN) {
            if (low <= last_rank_with(-LARGEST)) return low;
            for (high = low - 1; low > high;) {
                depth *= 1.6f;
                low = last_rank_with(depth > 50.0f ? -LARGEST : larger(best - depth, -LARGEST));
            }
            continue;
        }
        // The target is reached in this run. The range narrows to the bin in which that happens.
        u32 bin = run * RUN;
        for (; before + bin_weight(shared, by_mass, bin) < target; bin++) before += bin_weight(shared, by_mass, bin);
        u32 count = read_counter(&shared->bin_count[bin]);
        high -= (u64)bin << shift;
        if ((high - low) >> shift != 0) low = high - (((u64)1 << shift) - 1);
        if (count == 1u || (!by_mass && before + count == target)) return low;
    }
}
