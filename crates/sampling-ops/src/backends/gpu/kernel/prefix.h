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
    // Whether only a draw from the notes' bounds is to follow. Listing a long prefix then costs more than it saves.
    bool may_stay_wide;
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

// Chooses where to start a search for `need.weight`, or without `by_mass` for `need.count` tokens.
FN Start start_of_search(Row row, Order order, Need need, bool by_mass, float mass) {
    Start start = {order.is_typical ? -1.0f : larger(row->top - 15.0f, -LARGEST), row->listed, order.is_typical || is_list(row)};
    if (!is_list(row) && !order.is_typical) start.least = guess_from_sample(row, by_mass, by_mass ? larger(mass - need.weight, 1e-30f) : (float)need.count);
    if (order.is_typical && by_mass) start.least = is_list(row) ? -15.0f : guess_typical_key(row, order, need.weight, mass);
    return start;
}

// What came of trying to find a prefix by logit in the list.
struct Attempt {
    // The prefix's length in the sorted list, or 0 if the list has not settled it.
    u32 length;
    // The number of tokens that have been left in the list unsorted, or NONE. They are all that reach `least`.
    u32 unsorted;
    float least;
};

// Finds a prefix that the list has not settled, or whose order is not by logit. The weight and the count are each
// searched for, and the lowest of their ends and `need.last` is the prefix's end.
OUTLINED Prefix search_for_prefix(Row row, Order order, Need need, float mass, Attempt attempt) {
    PrefixEnd end = {NO_RANK, 0u};
    ROLLED for (u32 pass = need.weight > 0.0f ? 0u : 1u; pass < 2u && end.count < need.count; pass++) {
        bool by_mass = pass == 0u;
        PrefixEnd found = {0, 1u};
        if (!by_mass && need.count == 1u && !order.is_typical) {
            found.last = first_rank(row);
        } else {
            Start start = {attempt.least, attempt.unsorted, true};
            if (attempt.unsorted == NONE) start = start_of_search(row, order, need, by_mass, mass);
            found = search(row, order, by_mass, by_mass ? fixed_point(need.weight, fixed_scale_of(row)) : need.count, start);
        }
        // The search has overwritten the list.
        attempt.unsorted = NONE;
        end.last = found.last < end.last ? found.last : end.last;
        end.count = found.count;
    }
    Prefix prefix = {0u, end.last < need.last ? end.last : need.last};
    if (!is_list(row) && !need.may_stay_wide && end.count <= LIST_CAPACITY) prefix.listed = gather(row, order, prefix.last, NONE);
    return prefix;
}

// Tries to find a prefix by logit in the list. A wide row is first gathered there from a guess, and a row that is a list
// is sorted.
OUTLINED Attempt list_prefix(Row row, Need need, float mass) {
    Attempt attempt = {0u, NONE, -LARGEST};
    u32 listed = row->listed;
    if (listed == NONE) {
        attempt.least = guess_short_prefix(row, need, mass);
        // A guess at a weight that opens most of the blocks is seldom right.
        bool is_doubtful = (need.weight > 0.0f) & (vocab_size_of(row) > LIST_CAPACITY);
        if (attempt.least != GONE) listed = collect(row, by_logit(row), last_rank_with(attempt.least), NO_RANK, is_doubtful ? blocks_of(row) / 2u : NONE);
        // A search is quicker than the sort of a list with more than one entry for each thread.
        if (need.may_stay_wide & (listed > THREADS)) attempt.unsorted = listed;
        if ((listed == NONE) | (listed == 0u) | (attempt.unsorted != NONE)) return attempt;
    }
    if (!is_list(row) | (row->detail != SORTED)) sort_list(row.group, listed);
    attempt.length = length_in_list(row, need, listed, attempt.least == -LARGEST);
    return attempt;
}

// Finds the shortest prefix in `order` that meets `need`. The row must have a survivor. It keeps all its tokens,
// though a row that is a list may be sorted on the way. `mass` is the row's, and is read only if the need has a
// weight. A prefix that fits the list is listed, unless the row may stay wide, or is a list in the typical order.
FN Prefix find_prefix(Row row, Order order, Need need, float mass) {
    Attempt attempt = {0u, NONE, 0.0f};
    if (!order.is_typical) attempt = list_prefix(row, need, mass);
    Prefix prefix = {attempt.length, need.last};
    return attempt.length != 0u ? prefix : search_for_prefix(row, order, need, mass, attempt);
}

// Finds the prefix of the `count` best tokens by logit.
FN Prefix first_ranks(Row row, u32 count) {
    Need need = {count, 0.0f, NO_RANK, false};
    return find_prefix(row, by_logit(row), need, 0.0f);
}
