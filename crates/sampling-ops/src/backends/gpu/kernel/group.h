// What the threads of a group share, and how they agree on a number. Sums are taken in a fixed
// order and atomics add only integers, so no result depends on the order in which threads run.

enum {
    // The longest chain of changes that a row can have. Each op adds at most one change. No step has this many ops
    // that do, and `filtering/mod.rs` keeps a filter's program shorter.
    MOST_CHANGES = 64,
    // The size of a Change, as `store_change` packs it.
    CHANGE_WORDS = 8,
    // A search sums its bins in runs of this many.
    RUN = 16
};

// The memory that the threads of one group of the second launch share.
struct Shared {
    // The list of tokens, as ranks that `rank_of` makes from their logits.
    u64 list[LIST_CAPACITY];
    // Working space. It usually holds the weight of each entry of the list.
    float floats[LIST_CAPACITY];
    // How many places have been taken while tokens are being gathered.
    Counter gathered;

    // Each warp's value in a reduction. Reductions take turns between two sets of slots, so that each needs only
    // one barrier: no thread can overwrite a set that a slower thread has yet to read.
    u64 by_warp[2][WARPS];
    // For each thread, the set of slots that its latest reduction used.
    u8 turns[THREADS];

    // The histogram of a search, with one bin for each thread. A bin's weight is 64 bits, and is kept in two halves
    // because Metal has no 64-bit atomics.
    Counter bin_count[THREADS];
    Counter bin_low[THREADS];
    Counter bin_high[THREADS];
    // The total of each run of RUN bins.
    u64 by_run[RUN];

    // The row's chain of changes, oldest first.
    u32 changes[MOST_CHANGES * CHANGE_WORDS];

    // The mass that the latest Measure op found.
    float measured_mass;
    // The normalizer of guidance's second row, as the Remember op left it.
    float second_top;
    float second_log_mass;
};

// One thread's handle on its group. `index` is the thread's number, from 0 to THREADS - 1.
struct Group {
    SHARED Shared *shared;
    u32 index;
};

struct Pair {
    float first;
    float second;
};

// Packs two floats into one word, so that a single reduction can sum both.
FN u64 packed(float first, float second) { return (u64)bits_of(second) << 32 | bits_of(first); }

FN Pair unpacked(u64 bits) {
    Pair pair = {float_from_bits((u32)bits), float_from_bits((u32)(bits >> 32))};
    return pair;
}

// Joins two lanes' values in a fold, by taking the larger.
struct Larger {
    template <typename Word> METHOD Word of(Word a, Word b) const { return a > b ? a : b; }
};

// Joins two lanes' values in a fold, by adding the floats whose bits they hold. A u64 holds two floats.
struct Plus {
    METHOD u32 of(u32 a, u32 b) const { return bits_of(float_from_bits(a) + float_from_bits(b)); }
    METHOD u64 of(u64 a, u64 b) const { return (u64)of((u32)(a >> 32), (u32)(b >> 32)) << 32 | of((u32)a, (u32)b); }
};

FN u64 better(u64 rank, u64 other) { return rank > other ? rank : other; }
FN u32 lane_of(Group group) { return group.index % LANES; }
FN u32 warp_of(Group group) { return group.index / LANES; }
FN float warp_max(Group group, float value) { return from_ordered(fold_lanes<Larger, LANES>(ordered(value), lane_of(group))); }
FN float warp_sum(Group group, float value) { return float_from_bits(fold_lanes<Plus, LANES>(bits_of(value), lane_of(group))); }

// Publishes the value of each warp's last lane, and returns the values of all the warps. Every thread must call it,
// and it acts as a barrier.
FN SHARED const u64 *of_each_warp(Group group, u64 value) {
    SHARED u64 *slots = group.shared->by_warp[group.shared->turns[group.index] ^= 1u];
    if (lane_of(group) == LANES - 1u) slots[warp_of(group)] = value;
    BARRIER();
    return slots;
}

// Joins the values of all the threads, first within each warp and then across warps. Every thread gets the result.
template <typename Join> OUTLINED u64 reduce(Group group, u64 value) {
    SHARED const u64 *warps = of_each_warp(group, fold_lanes<Join, LANES>(value, lane_of(group)));
    u64 all = warps[0];
    UNROLLED for (u32 warp = 1; warp < WARPS; warp++) all = Join().of(all, (u64)warps[warp]);
    return all;
}

FN u64 best_rank(Group group, u64 rank) { return reduce<Larger>(group, rank); }
FN float group_max(Group group, float value) { return from_ordered((u32)best_rank(group, ordered(value))); }
FN Pair group_sums(Group group, float first, float second) { return unpacked(reduce<Plus>(group, packed(first, second))); }
FN float group_sum(Group group, float value) { return group_sums(group, value, 0.0f).first; }

// Gives every thread the value of thread 0.
FN u32 from_first(Group group, u32 value) { return (u32)of_each_warp(group, from_lane(value, 0u))[0]; }

// A prefix sum over the group. `first` is the sum of the values of the threads before this one, and `second` is the
// sum of all. Each warp scans its own lanes by shuffles, and then adds the totals of the warps before it.
OUTLINED Pair sums_before(Group group, float value) {
    u32 lane = lane_of(group);
    UNROLLED for (u32 step = 1; step < LANES; step *= 2u) {
        float earlier = float_from_bits(from_lane(bits_of(value), (lane - step) % LANES));
        value += lane >= step ? earlier : 0.0f;
    }
    float in_warp = float_from_bits(from_lane(bits_of(value), (lane - 1u) % LANES));
    SHARED const u64 *warps = of_each_warp(group, bits_of(value));
    Pair sums = {0.0f, 0.0f};
    UNROLLED for (u32 warp = 0; warp < WARPS; warp++) {
        if (warp == warp_of(group)) sums.first = sums.second + (lane > 0u ? in_warp : 0.0f);
        sums.second += float_from_bits((u32)warps[warp]);
    }
    return sums;
}

// Runs the body for this thread's share of the indices below `count`. The index is called `at`.
#define FOR_SHARE(group, count) ROLLED for (u32 at = (group).index; at < (count); at += THREADS)
