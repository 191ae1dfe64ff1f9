// One pass of the search in `search.h`: spreading a range of ranks over the bins of a histogram, and finding the bin in
// which their sum reaches a target.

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

// Returns the bin of a rank whose key is `key`. For a rank outside the range it means nothing.
FN u32 bin_of(Range range, u64 rank, float key) {
    // Adding 2^23 leaves a small integer in the low bits of a float, which is quicker than a conversion.
    u32 by_key = bits_of(larger(range.first_step - rounded_down(key * range.steps_per_unit), 0.0f) + 8388608.0f);
    u32 by_bits = (u32)((range.high - rank) >> range.shift);
    return (range.steps_per_unit != 0.0f ? by_key : by_bits) % THREADS;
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

// Adds a token to the histogram if it is in `range`, and returns its bin, or else NONE. Its weight is added up only if
// `fixed_scale` is not 0.
FN u32 add_to_bins(Group group, Order order, float fixed_scale, Range range, Item item) {
    u64 rank = rank_in(order, item);
    u32 bin = bin_of(range, rank, key_in(order, item.logit));
    u64 weight = fixed_point(weight_of(item.logit, order.top), fixed_scale);
    if (!is_between(rank, range.low, range.high)) return NONE;
    add_to_counter(&group.shared->bin_count[bin], 1u);
    if (fixed_scale == 0.0f) return bin;
    u32 before = add_to_counter(&group.shared->bin_low[bin], (u32)weight);
    add_to_counter(&group.shared->bin_high[bin], (u32)(weight >> 32) + (before + (u32)weight < before ? 1u : 0u));
    return bin;
}

// A pass over a wide row keeps a *log* of the tokens that it visits, so that the tokens of one bin can then be listed
// without opening the blocks again. Each thread has a column of the log, with room for LOGGED_VISITS entries. An entry
// is a token's id and then its bin, in 24 and 8 bits, or NONE. `launch.rs` has the same number.
enum { LOGGED_VISITS = 32 };

// Returns this thread's first entry of the log, which follows the group's own notes in the scratch.
FN GLOBAL u32 *log_of_thread(Row row) {
    return (GLOBAL u32 *)memory_of(row).scratch + row.group.shared->own_notes + NOTE_KINDS * blocks_of(row) + row.group.index;
}

// Fills the histogram with the tokens that are in `range`, among the first `listed` entries of the list or, with NONE,
// in the wide row. It returns the length of this thread's column of the log, or NONE if there is no whole log.
OUTLINED u32 fill_bins(Row row, Order order, bool by_mass, Range range, u32 listed) {
    InShared<Shared> shared = row.group.shared;
    float fixed_scale = by_mass ? fixed_scale_of(row) : 0.0f;
    write_counter(&shared->bin_count[row.group.index], 0u);
    write_counter(&shared->bin_low[row.group.index], 0u);
    write_counter(&shared->bin_high[row.group.index], 0u);
    if (listed != NONE) {
        BARRIER();
        FOR_SHARE(row.group, listed) add_to_bins(row.group, order, fixed_scale, range, item_of(shared->list[at]));
        BARRIER();
        return NONE;
    }
    GLOBAL u32 *log = log_of_thread(row);
    u32 visits = 0;
    ROLLED for (Walk walk = walk_of(row, span_of_ranks(order, range.low, range.high)); advance(row, walk); visits++) {
        u32 bin = add_to_bins(row.group, order, fixed_scale, range, walk.item);
        if (visits < LOGGED_VISITS) log[visits * THREADS] = walk.item.id << 8 | bin;
    }
    // The last id of the largest vocabulary would make an entry that reads as NONE.
    return ((group_largest(row.group, visits) <= LOGGED_VISITS) & (vocab_size_of(row) < 1u << 24)) ? visits : NONE;
}

// Fills the list, in no fixed order, with the `count` tokens that the log has for `bin`. They must fit. `visits` is
// what `fill_bins` returned to this thread.
OUTLINED void list_from_log(Row row, u32 visits, u32 bin, u32 count) {
    InShared<Shared> shared = row.group.shared;
    GLOBAL const u32 *log = log_of_thread(row);
    reset_gathered(row.group);
    u32 wanted = 0;
    UNROLLED for (u32 visit = 0; visit < LOGGED_VISITS; visit++) {
        u32 entry = visit < visits ? log[visit * THREADS] : NONE;
        wanted |= ((entry != NONE) & (entry % THREADS == bin)) ? 1u << visit : 0u;
    }
    BARRIER();
    ROLLED for (u32 place = add_to_counter(&shared->gathered, count_bits(wanted)); wanted != 0u; place++) {
        u32 visit = highest_bit(wanted);
        shared->list[place] = log[visit * THREADS] >> 8;
        wanted ^= 1u << visit;
    }
    BARRIER();
    FOR_SHARE(row.group, count) {
        u32 id = (u32)shared->list[at];
        shared->list[at] = rank_of(logit_at(row, id), id);
    }
}

// Returns the range from the lowest to the highest rank among the list's first `listed` entries. It is far narrower than
// their bin where they all tie, as 16-bit logits often do. Each thread reads only its own share of the entries.
OUTLINED Range range_of_list(Group group, Order order, u32 listed) {
    // Reductions find only maxima, so the lowest rank is found as the greatest of the inverted ranks.
    u64 high = 0, inverted_low = 0;
    FOR_SHARE(group, listed) {
        u64 rank = rank_in(order, item_of(group.shared->list[at]));
        high = better(high, rank);
        inverted_low = better(inverted_low, ~rank);
    }
    u64 low = ~best_rank(group, inverted_low);
    return range_of(low, best_rank(group, high), false);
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
