// Finding a prefix of ranks, which is what every cut keeps.
//
// `guess.h` usually gives a logit just below the prefix's end. The tokens that reach that guess are gathered into the
// list and sorted once, and the end is found among them. If the guess lists too many tokens or too few, the radix
// search in `search.h` finds the end.

// What a prefix must have. The prefix is the shortest that meets all three needs, or else the whole row.
struct Need {
    // The least number of tokens, which is at least 1.
    u32 count;
    // The least total weight. With 0, any weight will do.
    float weight;
    // The prefix includes every token whose rank is at least this one. NO_RANK asks for no token.
    u64 last;
};

struct Prefix {
    // If `listed` is not 0, the prefix is that many entries of the list, sorted by logit.
    u32 listed;
    // If `listed` is 0, the prefix is the tokens whose ranks are at least `last`.
    u64 last;
};

// Returns how many of the sorted list's first `listed` entries it takes to reach `weight`, or NONE if all of them
// fall short. With `is_share`, `weight` is a share of those entries' total.
//
// Each thread sums a consecutive run of entries, and a prefix sum gives it the weight before its run.
OUTLINED u32 count_by_weight(Row row, u32 listed, float weight, bool is_share) {
    InShared<Shared> shared = row.group.shared;
    u32 each = (listed + THREADS - 1u) / THREADS, start = row.group.index * each, count = 0;
    u32 end = start + each < listed ? start + each : listed;
    float own = 0.0f, top = row->top;
    ROLLED for (u32 at = start; at < end; at++) own += shared->floats[at] = weight_of(key_of_rank(shared->list[at]), top);
    Pair sums = sums_before(row.group, own);
    if (is_share) weight *= sums.second;
    ROLLED for (u32 at = start; at < end; sums.first += shared->floats[at++]) count += sums.first < weight ? 1u : 0u;
    count = group_total(row.group, count);
    return sums.second < weight ? NONE : count;
}

// Counts the list's first `listed` entries whose ranks are at least `last`.
FN u32 count_by_rank(Group group, u32 listed, u64 last) {
    u32 count = 0;
    FOR_SHARE(group, listed) count += group.shared->list[at] >= last ? 1u : 0u;
    return group_total(group, count);
}

// Returns the length of the prefix within a sorted list. `is_all` says that the list holds every survivor. If it
// does not, and the list falls short of the count or the weight that is needed, the result is 0.
FN u32 length_in_list(Row row, Need need, u32 listed, bool is_all) {
    u32 length = need.weight > 0.0f ? count_by_weight(row, listed, need.weight, false) : 0u;
    length = length > need.count ? length : need.count;
    if (length > listed) return is_all ? listed : 0u;
    if (need.last == NO_RANK) return length;
    u32 by_rank = count_by_rank(row.group, listed, need.last);
    return length > by_rank ? length : by_rank;
}

// Guesses a logit just below the end of a prefix by logit, in a wide row. It returns GONE if the prefix is unlikely to
// fit the list with the margin of a guess.
FN float guess_short_prefix(Row row, Need need, float mass) {
    float least = need.last != NO_RANK ? key_of_rank(need.last) : row->top;
    if (need.count > 1u) {
        if (vocab_size_of(row) <= LIST_CAPACITY) return -LARGEST;
        if (need.count > LIST_CAPACITY / 2) return GONE;
        // The blocks' guess is sure, but lists ever more tokens than it must as the count nears the number of blocks.
        float by_count = guess_count_from_blocks(row, need.count);
        if (need.count > blocks_of(row) / 3u) by_count = larger(by_count, guess_from_sample(row, false, (float)need.count));
        least = smaller(least, by_count);
    }
    if (need.weight == 0.0f) return least;
    return vocab_size_of(row) <= LIST_CAPACITY ? -LARGEST : smaller(least, guess_weight_from_blocks(row, need.weight, mass));
}

// Guesses a key just below the end of a typical prefix that has `weight`, of a wide row's `mass`.
FN float guess_typical_key(Row row, Order order, float weight, float mass) {
    float distance = order.mean_depth - depth_of(guess_weight_from_blocks(row, weight, mass), row->top);
    // The top token weighs 1. If that is more than may be cut away, the prefix reaches up to it.
    if (mass - weight < 1.0f) distance = larger(distance, -order.mean_depth * 1.001f);
    return -smaller(larger(distance, 0.5f), 50.0f);
}

// Finds where the shortest prefix ends that has `need.weight`, or without `by_mass` that has `need.count` tokens.
FN PrefixEnd search_for(Row row, Order order, Need need, bool by_mass, float mass) {
    float least = order.is_typical ? -1.0f : larger(row->top - 15.0f, -LARGEST);
    if (!is_list(row) && !order.is_typical) least = guess_from_sample(row, by_mass, by_mass ? larger(mass - need.weight, 1e-30f) : (float)need.count);
    if (order.is_typical && by_mass) least = is_list(row) ? -15.0f : guess_typical_key(row, order, need.weight, mass);
    return search(row, order, by_mass, by_mass ? fixed_point(need.weight, fixed_scale_of(row)) : need.count, least, order.is_typical || is_list(row));
}

// Finds a prefix that the list has not settled, or whose order is not by logit. The weight and the count are each
// searched for, and the lowest of their ends and `need.last` is the prefix's end.
OUTLINED Prefix search_for_prefix(Row row, Order order, Need need, float mass) {
    PrefixEnd end = {NO_RANK, 0u};
    ROLLED for (u32 pass = need.weight > 0.0f ? 0u : 1u; pass < 2u && end.count < need.count; pass++) {
        PrefixEnd found = {0, 1u};
        if (pass == 1u && need.count == 1u && !order.is_typical) found.last = first_rank(row);
        else found = search_for(row, order, need, pass == 0u, mass);
        end.last = found.last < end.last ? found.last : end.last;
        end.count = found.count;
    }
    Prefix prefix = {0u, end.last < need.last ? end.last : need.last};
    if (!is_list(row) && end.count <= LIST_CAPACITY) prefix.listed = gather(row, order, prefix.last, NONE);
    return prefix;
}

// Finds the length of a prefix by logit in the list, or returns 0 if the list cannot settle it. A wide row is first
// gathered there from a guess, and a row that is a list is sorted.
OUTLINED u32 list_prefix(Row row, Need need, float mass) {
    float least = -LARGEST;
    u32 listed = row->listed;
    if (listed == NONE) {
        least = guess_short_prefix(row, need, mass);
        // A guess at a weight that opens most of the blocks is seldom right.
        bool is_doubtful = (need.weight > 0.0f) & (vocab_size_of(row) > LIST_CAPACITY);
        listed = least != GONE ? gather(row, by_logit(row), last_rank_with(least), is_doubtful ? blocks_of(row) / 2u : NONE) : 0u;
    } else if (row->detail != SORTED) {
        sort_list(row.group, listed);
    }
    return listed != 0u ? length_in_list(row, need, listed, least == -LARGEST) : 0u;
}

// Finds the shortest prefix in `order` that meets `need`. The row must have a survivor. It keeps all its tokens,
// though a row that is a list may be sorted on the way. `mass` is the row's, and is read only if the need has a
// weight. A prefix that fits the list is always listed, unless the row is a list and the order is typical.
FN Prefix find_prefix(Row row, Order order, Need need, float mass) {
    Prefix prefix = {order.is_typical ? 0u : list_prefix(row, need, mass), need.last};
    return prefix.listed != 0u ? prefix : search_for_prefix(row, order, need, mass);
}

// Finds the prefix of the `count` best tokens by logit.
FN Prefix first_ranks(Row row, u32 count) {
    Need need = {count, 0.0f, NO_RANK};
    return find_prefix(row, by_logit(row), need, 0.0f);
}
