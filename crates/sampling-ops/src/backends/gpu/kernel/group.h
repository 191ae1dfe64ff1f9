// What the threads of a group share, and how they agree on a number. Sums are taken in a fixed
// order and atomics add only integers, so no result depends on the order in which threads run.

enum {
    // The longest chain of changes that a row can have. Each op adds at most one change. No step has this many ops
    // that do, and `filtering/mod.rs` keeps a filter's program shorter.
    MOST_CHANGES = 64,
    // The size of a Change, as `store_change` packs it.
    CHANGE_WORDS = 8,
    // The most blocks that can be chosen to be opened. If more are wanted, every block is opened.
    MOST_CHOSEN = 1024,
    // The length of a warp's ring. Up to 95 ids wait in it, and lanes may still be reading the 32 before them.
    RING = 128,
    // The number of bins that can hold a weight. A draw from a list has one for each block.
    WEIGHED_BINS = 1024
};

// A row's chain of changes, oldest first.
struct alignas(16) SharedChain {
    // The op that fills the chain can add the two changes of an ending before its own.
    u32 links[MOST_CHANGES + 2][CHANGE_WORDS];
};
typedef InShared<SharedChain> Chain;

// The outputs of the second launch. `kept` stays on the device, and holds the batch's tokens, or with the goal of a row
// each job's row, or a filter's ids. A filter has no records, and its output of floats takes their place.
struct Outputs {
    GLOBAL float *records;
    GLOBAL u32 *kept;
};

// The memory that the threads of one group of the second launch share.
struct alignas(16) Shared {
    // The list of tokens, as ranks that `rank_of` makes from their logits.
    u64 list[LIST_CAPACITY];
    // Working space. It usually holds the weight of each entry of the list.
    float floats[LIST_CAPACITY];

    // Each warp's value in a reduction. Reductions take turns between two sets of slots, so that each needs only
    // one barrier: no thread can overwrite a set that a slower thread has yet to read.
    u64 by_warp[2][WARPS];
    // For each thread, the set of slots that its latest reduction used.
    u8 turns[THREADS];

    // The blocks that a walk opens, in ascending order.
    u16 chosen[MOST_CHOSEN];
    // During a walk, each warp has a ring of RING ids here, for the tokens that it has found and has yet to visit.
    // After it comes a spare word for each lane, to which a lane with nothing to queue writes instead of branching.
    u32 rings[WARPS][RING + LANES];

    // A histogram. A guess and a search use one bin for each thread. A bin's weight is an integer that is kept in two
    // parts, because Metal has no 64-bit atomics.
    Counter bin_count[THREADS];
    Counter bin_low[WEIGHED_BINS];
    Counter bin_high[WEIGHED_BINS];
    // How many places have been taken while tokens are being gathered.
    Counter gathered;
    // The total before the bin in which a search reaches its target, and the number of tokens in that bin.
    u64 crossing_before;
    u32 crossing_count;

    RowState row;
    SharedChain chain;
    Carried<Memory>::Slot memory;
    Carried<Outputs>::Slot outputs;

    // The job's number, the place among the launch's words where it starts, and the place of the group's own notes in
    // the scratch.
    u32 job;
    u32 job_head;
    u32 own_notes;
    // The job's token.
    u32 token;
    // The top, the logarithm of the mass, and the mass that the latest Measure op found.
    float measured_top;
    float measured_log_mass;
    float measured_mass;
    // The top and the logarithm of the mass of guidance's second row, as the Remember op left them.
    float second_top;
    float second_log_mass;
};

// One thread's handle on its group. `index` is the thread's number, from 0 to THREADS - 1.
struct Group {
    InShared<Shared> shared;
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
    METHOD u32 of(u32 a, u32 b) const { return a > b ? a : b; }
};

// Joins two lanes' integers in a scan, by adding them.
struct Total {
    template <typename Word> METHOD Word of(Word a, Word b) const { return a + b; }
};

// Joins two lanes' values in a fold, by adding the floats whose bits they hold. A u64 holds two floats.
struct Plus {
    METHOD u32 of(u32 a, u32 b) const { return bits_of(float_from_bits(a) + float_from_bits(b)); }
    METHOD u64 of(u64 a, u64 b) const { return (u64)of((u32)(a >> 32), (u32)(b >> 32)) << 32 | of((u32)a, (u32)b); }
};

FN u64 better(u64 rank, u64 other) { return rank > other ? rank : other; }
FN u32 lane_of(Group group) { return group.index % LANES; }
FN u32 warp_of(Group group) { return group.index / LANES; }
FN float warp_sum(Group group, float value) { return float_from_bits(fold_lanes<Plus, LANES>(bits_of(value), lane_of(group))); }

// Returns the slots for this thread's next reduction. A reduction asks for them first, so that the answer arrives while
// it works within the warp.
FN SHARED u64 *next_slots(Group group) { return group.shared->by_warp[group.shared->turns[group.index] ^= 1u]; }

// Publishes the value of each warp's last lane in `slots`. Every thread must call it, and it acts as a barrier.
FN void publish(Group group, SHARED u64 *slots, u64 value) {
    if (lane_of(group) == LANES - 1u) slots[warp_of(group)] = value;
    BARRIER();
}

// Gives every lane the greatest of the warp's ranks.
FN u64 best_in_warp(u64 rank) {
    u32 high = largest_in_warp((u32)(rank >> 32));
    return (u64)high << 32 | largest_in_warp((u32)(rank >> 32) == high ? (u32)rank : 0u);
}

// Gives every thread the greatest of all the threads' ranks.
OUTLINED u64 best_rank(Group group, u64 rank) {
    SHARED u64 *slots = next_slots(group);
    publish(group, slots, best_in_warp(rank));
    return best_in_warp(slots[group.index % WARPS]);
}

// Gives every thread the largest of all the threads' integers.
FN u32 group_largest(Group group, u32 value) {
    SHARED u64 *slots = next_slots(group);
    publish(group, slots, largest_in_warp(value));
    return largest_in_warp((u32)slots[group.index % WARPS]);
}

FN float group_max(Group group, float value) { return from_ordered(group_largest(group, ordered(value))); }

// Gives every thread the sum of all the threads' integers.
FN u32 group_total(Group group, u32 value) {
    SHARED u64 *slots = next_slots(group);
    publish(group, slots, total_in_warp(value));
    return total_in_warp(lane_of(group) < WARPS ? (u32)slots[group.index % WARPS] : 0u);
}

// Gives every thread two sums over the group, which are taken first within each warp and then across the warps.
OUTLINED Pair group_sums(Group group, float first, float second) {
    SHARED u64 *slots = next_slots(group);
    publish(group, slots, fold_lanes<Plus, LANES>(packed(first, second), lane_of(group)));
    u64 all = slots[0];
    UNROLLED for (u32 warp = 1; warp < WARPS; warp++) all = Plus().of(all, (u64)slots[warp]);
    return unpacked(all);
}

FN float group_sum(Group group, float value) { return group_sums(group, value, 0.0f).first; }

// Gives every thread the value of thread 0.
FN u32 from_first(Group group, u32 value) { return group_largest(group, group.index == 0u ? value : 0u); }

// One thread's place in a prefix sum over the group.
template <typename Word> struct Scan {
    // The sum of the values of the threads before this one.
    Word before;
    Word all;
};

// Takes a prefix sum over the group. Each warp scans its own lanes by shuffles, and then adds the totals of the warps
// before it. A Word of 0 must stand for a value of 0.
template <typename Join, typename Word> OUTLINED Scan<Word> scan(Group group, Word value) {
    SHARED u64 *slots = next_slots(group);
    u32 lane = lane_of(group);
    UNROLLED for (u32 step = 1; step < LANES; step *= 2u) {
        Word earlier = from_lane(value, (lane - step) % LANES);
        value = Join().of(value, lane >= step ? earlier : (Word)0);
    }
    Word in_warp = from_lane(value, (lane - 1u) % LANES);
    publish(group, slots, value);
    Scan<Word> sums = {0, 0};
    UNROLLED for (u32 warp = 0; warp < WARPS; warp++) {
        if (warp == warp_of(group)) sums.before = sums.all;
        sums.all = Join().of(sums.all, (Word)slots[warp]);
    }
    sums.before = Join().of(sums.before, lane > 0u ? in_warp : (Word)0);
    return sums;
}

// Takes a prefix sum of floats. `first` is the sum over the threads before this one, and `second` is the sum of all.
FN Pair sums_before(Group group, float value) {
    Scan<u32> sums = scan<Plus>(group, bits_of(value));
    Pair pair = {float_from_bits(sums.before), float_from_bits(sums.all)};
    return pair;
}

// Runs the body for this thread's share of the indices below `count`. The index is called `at`.
#define FOR_SHARE(group, count) ROLLED for (u32 at = (group).index; at < (count); at += THREADS)
