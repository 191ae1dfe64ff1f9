// A radix search for the end of a prefix, in any order and however long. No wide row is ever sorted.

// A weight as an integer, so that its sums are exact in any order. A whole row fits in 63 bits.
FN u64 fixed_point(THREAD const Row &row, float weight) {
    u32 row_bits = (bits_of((float)row.vocab_size) >> 23) - 126u;
    u64 fixed = (u64)(weight * float_from_bits((127u + 62u - row_bits) << 23));
    return fixed > 0 ? fixed : 1;
}

FN u64 bin_weight(SHARED Shared *shared, bool by_mass, u32 bin) {
    if (!by_mass) return read_counter(&shared->bin_count[bin]);
    return (u64)read_counter(&shared->bin_high[bin]) << 32 | read_counter(&shared->bin_low[bin]);
}

// Bins the ranks from `high` down to `low`, 2^shift to a bin, and sums each run of bins.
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

// A rank that ends the shortest prefix with `target` tokens, or with that fixed-point weight.
//
// It bins the keys from `least` up. If they are not enough it looks further down, and once they
// are it bins the deciding bin again, until that holds one token.
FN u64 search(THREAD const Row &row, Order order, bool by_mass, u64 target, float least) {
    SHARED Shared *shared = row.group.shared;
    float best = order.is_typical ? 0.0f : row.top, depth = 6.0f;
    u64 high = rank_of(best, 0u), low = last_rank_with(least), before = 0;
    for (;;) {
        u32 shift = 0, run = 0;
        while ((high - low) >> shift >= THREADS) shift++;
        fill_bins(row, order, by_mass, low, high, shift);
        for (; run < RUN && before + shared->by_run[run] < target; run++) before += shared->by_run[run];

        if (run == RUN) {
            if (low <= last_rank_with(-LARGEST)) return low;
            for (high = low - 1; low > high;) {
                depth *= 1.6f;
                low = last_rank_with(depth > 50.0f ? -LARGEST : larger(best - depth, -LARGEST));
            }
            continue;
        }
        u32 bin = run * RUN;
        for (; before + bin_weight(shared, by_mass, bin) < target; bin++) before += bin_weight(shared, by_mass, bin);
        u32 count = read_counter(&shared->bin_count[bin]);
        high -= (u64)bin << shift;
        if ((high - low) >> shift != 0) low = high - (((u64)1 << shift) - 1);
        if (count == 1u || (!by_mass && before + count == target)) return low;
    }
}
