// A radix search for the end of a prefix of ranks. It works in either order and for a prefix of any length, so no
// wide row is ever sorted.
//
// The search keeps a range of ranks that may hold the end. Each pass spreads the tokens of that range over 256
// bins, and adds the bins up from the best until they reach the target. The bin in which they do becomes the next
// range, until a single token decides. If the whole range falls short of the target, the search goes on with a
// range further down. Once the tokens of a range fit the list, the later passes read that and not the wide row.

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

// Where a search starts.
struct Start {
    // A guess at the prefix's lowest key.
    float least;
    // The number of entries of the list, if it already has all the tokens that reach the guess, or else NONE.
    u32 listed;
    // Whether those tokens may fit the list.
    bool may_fit;
};

// Finds the shortest prefix that has `target` tokens, or with `by_mass` that fixed-point weight. It is the whole row
// if the row falls short. Any start gives the same prefix. The list is overwritten, unless the row is that list.
FN PrefixEnd search(Row row, Order order, bool by_mass, u64 target, Start start) {
    float best = order.is_typical ? 0.0f : row->top;
    u32 listed = start.listed;
    bool may_fit = start.may_fit;
    Range range = range_of(last_rank_with(smaller(start.least, best)), rank_of(best, 0u), !may_fit);
    // `count` is the number of tokens above the range, and `target` is what they leave to be reached.
    ROLLED for (u32 count = 0;;) {
        if (listed == NONE && may_fit) listed = collect(row, order, range.low, range.high, NONE);
        u32 visits = fill_bins(row, order, by_mass, range, listed);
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
        if (!may_fit || visits == NONE) continue;
        listed = crossing.count;
        list_from_log(row, visits, crossing.bin, listed);
        range = range_of_list(row.group, order, listed);
    }
}
