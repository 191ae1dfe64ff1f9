// A radix search for the end of a prefix of ranks. It works in either order and for a prefix of any length, so no
// wide row is ever sorted.
//
// The search keeps a range of ranks that may hold the end. Each pass spreads the tokens of that range over 256
// bins, and adds the bins up from the best until they reach the target. The bin in which they do becomes the next
// range, until a single token decides. If the whole range falls short of the target, the search goes on with a
// range further down. Once the tokens of a range fit the list, the later passes read that and not the wide row.

// Returns the factor that turns a weight into an integer, so that sums of weights are exact in any order. It is a power
// of two at which a whole row's sum fits in 63 bits.
FN float fixed_scale_of(Row row) { return float_from_bits((127u + 61u - highest_bit(vocab_size_of(row))) << 23); }

// Converts a weight to an integer. Every survivor weighs at least 1.
FN u64 fixed_point(float weight, float scale) { return (u64)larger(weight * scale, 1.0f); }

// The ranks from `low` to `high`, and how they are spread over the bins. Bin 0 has the best ranks.
//
// A narrow range is spread by the bits of its ranks, with 2^shift of them in a bin. Those bits would spend most bins
// on the floats near 0, so a wide range is spread evenly by key instead. A key's *step* is then key * steps_per_unit,
// rounded down, which is exact because the factor is a power of two.
struct Range {
    u64 low;
    u64 high;
    u32 shift;
    // With 0, the range is spread by bits.
    float steps_per_unit;
    // The step of bin 0. Any higher steps are in that bin too.
    float first_step;
};

// Spreads the ranks from `low` to `high` over the bins. With `ends_low`, the end is expected near `low`, so the lowest
// part of a wide range gets all the bins but one.
FN Range range_of(u64 low, u64 high, bool ends_low) {
    u64 length = high - low;
    u32 bits = length >> 32 != 0 ? highest_bit((u32)(length >> 32)) + 33u : highest_bit((u32)length | 1u) + 1u;
    Range range = {low, high, bits > 8u ? bits - 8u : 0u, 0.0f, 0.0f};
    float lowest = key_of_rank(low), width = key_of_rank(high) - lowest;
    // Within these limits, a step is an integer that a float holds, and no key underflows on its way to its step.
    if (width >= 0.25f && width <= 250.0f && magnitude(lowest) < 1000.0f) {
        float steps = ends_low ? 4.0f * (float)THREADS : (float)(THREADS - 2);
        range.steps_per_unit = float_from_bits(bits_of(steps / width) & 0x7f800000u);
        range.first_step = rounded_down(lowest * range.steps_per_unit) + (float)(THREADS - 1);
    }
    return range;
}

FN u32 bin_of(Range range, u64 rank) {
    float by_key = smaller(larger(range.first_step - rounded_down(key_of_rank(rank) * range.steps_per_unit), 0.0f), (float)(THREADS - 1));
    return range.steps_per_unit != 0.0f ? (u32)by_key : (u32)((range.high - rank) >> range.shift);
}

// Returns the range of one bin's ranks, spread over all the bins.
FN Range narrowed(Range range, u32 bin, u32 vocab_size) {
    u64 low = range.low, high = range.high;
    if (range.steps_per_unit == 0.0f) {
        high -= (u64)bin << range.shift;
        if ((high - low) >> range.shift != 0) low = high - (((u64)1 << range.shift) - 1);
    } else {
        float step = range.first_step - (float)bin, width = 1.0f / range.steps_per_unit;
        u64 next_up = last_rank_with((step + 1.0f) * width);
        low = better(low, last_rank_with(step * width));
        if (bin != 0u && next_up <= high) high = next_up - 1;
    }
    // Only the ids tell apart tokens that share a key, and most ids are past the vocabulary.
    if (low >> 32 == high >> 32) low = better(low, high >> 32 << 32 | ~(vocab_size - 1u));
    return range_of(low, high, false);
}

// Adds a token to the histogram if it is in `range`. Its weight is added up only if `fixed_scale` is not 0.
FN void add_to_bins(Group group, Order order, float fixed_scale, Range range, Item item) {
    u64 rank = rank_in(order, item);
    u32 bin = bin_of(range, rank);
    u64 weight = fixed_point(weight_of(item.logit, order.top), fixed_scale);
    if (!is_between(rank, range.low, range.high)) return;
    add_to_counter(&group.shared->bin_count[bin], 1u);
    if (fixed_scale == 0.0f) return;
    u32 before = add_to_counter(&group.shared->bin_low[bin], (u32)weight);
    add_to_counter(&group.shared->bin_high[bin], (u32)(weight >> 32) + (before + (u32)weight < before ? 1u : 0u));
}

// Fills the histogram with the tokens that are in `range`, among the first `listed` entries of the list or, with NONE,
// in the wide row.
OUTLINED void fill_bins(Row row, Order order, bool by_mass, Range range, u32 listed) {
    InShared<Shared> shared = row.group.shared;
    float fixed_scale = by_mass ? fixed_scale_of(row) : 0.0f;
    write_counter(&shared->bin_count[row.group.index], 0u);
    write_counter(&shared->bin_low[row.group.index], 0u);
    write_counter(&shared->bin_high[row.group.index], 0u);
    if (listed != NONE) {
        BARRIER();
        FOR_SHARE(row.group, listed) add_to_bins(row.group, order, fixed_scale, range, item_of(shared->list[at]));
    } else {
        Walk walk = walk_of(row, span_of_ranks(order, range.low, range.high));
        ROLLED while (advance(row, walk)) add_to_bins(row.group, order, fixed_scale, range, walk.item);
    }
    BARRIER();
}

// The bin in which the sum of the bins reaches a target.
struct Crossing {
    // THREADS if all the bins together fall short.
    u32 bin;
    // The number of tokens in the bin.
    u32 count;
    // The number of tokens in the bins before it, which may be too low if it is at least MANY, and what those bins add
    // towards the target.
    u32 count_before;
    u64 before;
};

// A number of tokens that is far more than the list holds.
enum { MANY = 16384 };

// Finds where the bins' weights, or without `by_mass` their counts, reach `target`.
FN Crossing find_crossing(Group group, bool by_mass, u64 target) {
    InShared<Shared> shared = group.shared;
    u32 count = read_counter(&shared->bin_count[group.index]);
    u64 own = by_mass ? (u64)read_counter(&shared->bin_high[group.index]) << 32 | read_counter(&shared->bin_low[group.index]) : count;
    Scan<u64> sums = scan<Total>(group, own);
    // The sums ascend, so the bins before the crossing are those that fall short. One thread has the crossing itself,
    // unless all of them do.
    bool is_short = sums.before + own < target;
    if (!is_short && sums.before < target) {
        shared->crossing_before = sums.before;
        shared->crossing_count = count;
    }
    // One sum has the number of those bins in its low 9 bits, and of their tokens above them. A bin's tokens count only
    // up to MANY, so that the sum cannot overflow.
    u32 earlier = group_total(group, is_short ? (count < MANY ? count : (u32)MANY) << 9 | 1u : 0u);
    Crossing crossing = {earlier % 512u, 0u, earlier >> 9, sums.all};
    if (crossing.bin < THREADS) {
        crossing.before = shared->crossing_before;
        crossing.count = shared->crossing_count;
    }
    return crossing;
}

// Returns the range to search after `range` has fallen short. `best` is the best possible key.
FN Range range_below(Range range, float best) {
    u64 high = range.low - 1, low = range.low;
    float depth = best - key_of_rank(low);
    ROLLED while (low > high) {
        depth = depth * 1.25f + 1.0f;
        low = last_rank_with(depth <= 50.0f ? larger(best - depth, -LARGEST) : -LARGEST);
    }
    return range_of(low, high, false);
}

// Where a prefix ends. The prefix is the tokens whose ranks are at least `last`. Their `count` may be too low if it is
// at least MANY.
struct PrefixEnd {
    u64 last;
    u32 count;
};

// Finds the shortest prefix that has `target` tokens, or with `by_mass` that fixed-point weight. It is the whole row
// if the row falls short. `least` is a guess at the prefix's lowest key, and `may_fit` says that the tokens which reach
// it may fit the list. Any guess gives the same prefix. The list is overwritten, unless the row is that list.
OUTLINED PrefixEnd search(Row row, Order order, bool by_mass, u64 target, float least, bool may_fit) {
    float best = order.is_typical ? 0.0f : row->top;
    u32 listed = row->listed;
    Range range = range_of(last_rank_with(smaller(least, best)), rank_of(best, 0u), !may_fit);
    // `count` is the number of tokens above the range, and `target` is what they leave to be reached.
    ROLLED for (u32 count = 0;;) {
        if (listed == NONE && may_fit) listed = collect(row, order, range.low, range.high, NONE);
        fill_bins(row, order, by_mass, range, listed);
        Crossing crossing = find_crossing(row.group, by_mass, target);
        target -= crossing.before;
        count += crossing.count_before;

        PrefixEnd end = {range.low, count + crossing.count};
        if (crossing.bin == THREADS) {
            if (range.low <= last_rank_with(-LARGEST)) return end;
            range = range_below(range, best);
            listed = row->listed;
            may_fit = count < LIST_CAPACITY / 2;
            continue;
        }
        range = narrowed(range, crossing.bin, vocab_size_of(row));
        end.last = range.low;
        if (crossing.count == 1u || (!by_mass && crossing.count == target)) return end;
        may_fit = crossing.count <= LIST_CAPACITY;
    }
}
