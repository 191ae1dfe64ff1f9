// Finding a prefix of ranks, which is what every cut keeps.
//
// The blocks' maxima and masses usually give a logit just below the prefix's end. The tokens that reach that guess
// are gathered into the list and sorted once, and the end is found among them. If the guess lists too many tokens
// or too few, the radix search in `search.h` finds the end. So a guess affects only the speed.

// What a prefix must have. The prefix is the shortest that meets all three needs, or else the whole row.
struct Need {
    // The least number of tokens, which is at least 1.
    u32 count;
    // The least total weight. With 0, any weight will do.
    float weight;
    // The prefix includes every token whose rank is at least this one. NO_RANK asks for no token.
    u64 last;
};

#define NO_RANK (~(u64)0)

struct Prefix {
    // If `listed` is not 0, the prefix is that many entries of the list, sorted by logit.
    u32 listed;
    // If `listed` is 0, the prefix is the tokens whose ranks are at least `last`.
    u64 last;
};

// Returns a logit that at least `count` tokens reach, or else -LARGEST.
//
// Each thread takes the highest maximum of the blocks that it owns. If the values of `count` threads reach a logit,
// so do that many different tokens. The result is therefore the `count`-th largest of those values.
FN float guess_by_count(THREAD const Row &row, u32 count) {
    if (count == 1u) return row.top;
    u32 blocks = blocks_of(row.vocab_size), owners = blocks < THREADS ? blocks : (u32)THREADS;
    if (count > owners) return -LARGEST;
    SHARED float *highest = row.group.shared->floats;
    float own = -LARGEST;
    FOR_OWN_BLOCKS(row) own = larger(own, maximum_of(row, block));
    highest[first_own_block(row.group)] = own;
    BARRIER();
    u32 reaching = 0;
    ROLLED for (u32 other = 0; other < owners; other += OCTET) FOR_EIGHT reaching += highest[other + place] >= own ? 1u : 0u;
    return group_max(row.group, reaching >= count ? own : -LARGEST);
}

// Guesses a logit such that the tokens which reach it have at least `weight`, of the row's `mass`.
//
// The blocks' masses are binned by the depths of their maxima. The guess is the highest border between bins at
// which the blocks that stay closed hold at most `closed_part` of the weight that may be cut away. The remainder of
// that weight allows for the low tokens of the blocks that are opened.
FN float guess_by_weight(THREAD const Row &row, float weight, float mass) {
    if (row.detail < MASSES) return -LARGEST;
    // `whole` is 2^31, the integer that stands for the row's mass in the bins.
    const float bins_per_unit = 8.0f, whole = 2147483648.0f, closed_part = 0.3f;
    SHARED Counter *bins = row.group.shared->bin_low;
    write_counter(&bins[row.group.index], 0u);
    BARRIER();
    FOR_OWN_BLOCKS(row) {
        u32 bin = (u32)smaller(-depth_below(maximum_of(row, block), row.top) * bins_per_unit, (float)(THREADS - 1));
        add_to_counter(&bins[bin], (u32)(mass_of_block(row, block) / mass * whole));
    }
    BARRIER();
    // Thread 0 takes the deepest bin, so the prefix sum gives each thread the mass that is deeper than its bin.
    u32 bin = THREADS - 1u - row.group.index;
    float deeper = sums_before(row.group, (float)read_counter(&bins[bin])).first;
    bool is_enough = deeper <= closed_part * (1.0f - weight / mass) * whole;
    return group_max(row.group, is_enough ? larger(row.top - (float)(bin + 1u) / bins_per_unit, -LARGEST) : -LARGEST);
}

// Returns how many of the sorted list's first `listed` entries it takes to reach `weight`, or NONE if all of them
// fall short. Each thread sums a consecutive run of entries, and a prefix sum gives it the weight before its run.
FN u32 count_by_weight(THREAD const Row &row, u32 listed, float weight) {
    SHARED Shared *shared = row.group.shared;
    u32 each = (listed + THREADS - 1u) / THREADS, start = row.group.index * each;
    u32 end = start + each < listed ? start + each : listed;
    float own = 0.0f, count = 0.0f;
    ROLLED for (u32 at = start; at < end; at++) own += shared->floats[at] = weight_of(key_of_rank(shared->list[at]), row.top);
    Pair sums = sums_before(row.group, own);
    if (sums.second < weight) return NONE;
    ROLLED for (u32 at = start; at < end; sums.first += shared->floats[at++]) count += sums.first < weight ? 1.0f : 0.0f;
    return (u32)group_sum(row.group, count);
}

// Returns the length of the prefix within a sorted list. `is_all` says that the list holds every survivor. If it
// does not, and the list falls short of the weight that is needed, the result is 0.
FN u32 length_in_list(THREAD const Row &row, Need need, u32 listed, bool is_all) {
    u32 length = need.weight > 0.0f ? count_by_weight(row, listed, need.weight) : 0u;
    if (length == NONE && !is_all) return 0u;
    u32 by_rank = need.last == NO_RANK ? 0u : entries_before(row.group.shared->list, 0u, listed, need.last - 1u, BY_RANK);
    length = length > by_rank ? length : by_rank;
    length = length > need.count ? length : need.count;
    return length < listed ? length : listed;
}

// Finds the shortest prefix in `order` that meets `need`. The row must have a survivor. It keeps all its tokens,
// though a row that is a list may be sorted on the way. `mass` is the row's, and is read only if the need has a
// weight.
FN Prefix find_prefix(THREAD const Row &row, Order order, Need need, float mass) {
    Prefix prefix = {0u, need.last};
    float least = -LARGEST;
    if (!order.is_typical) {
        u32 listed = row.listed;
        if (!row.is_list) {
            least = guess_by_count(row, need.count);
            if (need.weight > 0.0f) least = smaller(least, guess_by_weight(row, need.weight, mass));
            if (need.last != NO_RANK) least = smaller(least, key_of_rank(need.last));
            listed = gather(row, order, last_rank_with(least));
        } else if (!row.is_sorted) {
            sort_list(row.group, listed, BY_RANK);
        }
        if (listed != 0u) prefix.listed = length_in_list(row, need, listed, least == -LARGEST);
        if (prefix.listed != 0u) return prefix;
    }

    // The list did not settle the prefix, or the order is not by logit. The weight and the count are each searched
    // for, and the lowest of their ends and `need.last` is the prefix's end.
    if (least == -LARGEST) least = larger((order.is_typical ? 0.0f : row.top) - (row.is_list ? 15.0f : 6.0f), -LARGEST);
    ROLLED for (u32 pass = 0; pass < 2u; pass++) {
        bool by_mass = pass == 0u;
        if (by_mass ? need.weight == 0.0f : need.count == 1u && prefix.last != NO_RANK) continue;
        u64 last = !by_mass && need.count == 1u && !order.is_typical
                       ? first_rank(row)
                       : search(row, order, by_mass, by_mass ? fixed_point(row, need.weight) : need.count, least);
        prefix.last = last < prefix.last ? last : prefix.last;
    }
    if (!row.is_list) prefix.listed = gather(row, order, prefix.last);
    return prefix;
}

// Finds the prefix of the `count` best tokens by logit.
FN Prefix first_ranks(THREAD const Row &row, u32 count) {
    Need need = {count, 0.0f, NO_RANK};
    return find_prefix(row, by_logit(row), need, 0.0f);
}
