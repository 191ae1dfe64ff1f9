// Walking over the tokens of a row that reach some logit.
//
// Most tokens of a wide row fall short, so a walk narrows them down in three stages, each of which costs more for a
// token than the one before. The notes choose the blocks to open. Each warp then opens four of those at a time, and
// finds the *hits*, which are the tokens that may reach the logit. It can usually do so from the caller's own logits,
// with no change applied. Last, the warp deals its hits out to its lanes, to be loaded again and changed in full.

// Each thread judges this many consecutive blocks at a time.
enum { JUDGED = 4 };

// Runs the body once for each THREADS * JUDGED blocks, on every thread, so that it can call `choose`. This thread's
// blocks start at `first`, and can be past the row's end.
#define FOR_BLOCKS_TOGETHER(group, notes) \
    ROLLED for (u32 first = (group).index * JUDGED; first - (group).index * JUDGED < (notes).blocks; first += THREADS * JUDGED)
// Runs the body for each of those blocks. `block` stops at the row's last, so that its notes can be read with no test.
#define FOR_JUDGED(notes) \
    UNROLLED for (u32 turn = 0, block; block = first + turn < (notes).blocks ? first + turn : (notes).blocks - 1u, turn < JUDGED; turn++)

// Appends blocks to the chosen ones, of which there are `count`, and returns the new count. `wanted` has a bit for each
// of this thread's JUDGED blocks. Every thread must call it, and it ends with a barrier.
FN u32 choose(Group group, Notes notes, u32 count, u32 first, u32 wanted) {
    SHARED u64 *slots = next_slots(group);
    u32 lane = lane_of(group), before = 0;
    UNROLLED for (u32 turn = 0; turn < JUDGED; turn++) {
        if (first + turn >= notes.blocks) wanted &= ~(1u << turn);
        before += count_bits(ballot((wanted >> turn & 1u) != 0u) & ((1u << lane) - 1u));
    }
    publish(group, slots, before + count_bits(wanted));
    u32 of_warp = (u32)slots[lane % WARPS], place = count + before + total_in_warp(lane < warp_of(group) ? of_warp : 0u);
    count += total_in_warp(lane < WARPS ? of_warp : 0u);
    UNROLLED for (u32 turn = 0; turn < JUDGED; turn++) {
        bool is_wanted = (wanted >> turn & 1u) != 0u;
        if (is_wanted & (place < MOST_CHOSEN)) group.shared->chosen[place] = (u16)(first + turn);
        place += is_wanted ? 1u : 0u;
    }
    BARRIER();
    return count;
}

// Returns how many blocks to open, once `count` have been chosen. If those are too many to list, it is every block.
FN u32 blocks_to_open(Notes notes, u32 count) { return count > MOST_CHOSEN ? notes.blocks : count; }

// Chooses the blocks whose noted maxima reach `floor`, and returns how many blocks to open.
OUTLINED u32 choose_from(Row row, float floor) {
    Notes notes = notes_of(row);
    u32 count = 0;
    FOR_BLOCKS_TOGETHER(row.group, notes) {
        u32 wanted = 0;
        FOR_JUDGED(notes) wanted |= noted(notes, MAXIMUM, block) >= floor ? 1u << turn : 0u;
        count = choose(row.group, notes, count, first, wanted);
    }
    return blocks_to_open(notes, count);
}

// Returns the block at `position` among the `chosen` that are to be opened, or NONE if there are not so many.
FN u32 chosen_block(Group group, u32 chosen, u32 position) {
    u32 listed = position < chosen ? (u32)group.shared->chosen[position % MOST_CHOSEN] : NONE;
    return ((chosen > MOST_CHOSEN) & (position < chosen)) ? position : listed;
}

// The group opens ROUND chosen blocks at a time. A warp's tile of them is named by the position of its first block.
enum { ROUND = WARPS * BLOCKS_OF_TILE };
#define FOR_OWN_TILES(group, chosen) ROLLED for (u32 tile = warp_of(group); tile < (chosen); tile += ROUND)

// Returns this lane's block of a tile, or NONE. Neighbouring blocks go to different warps, because likely tokens crowd
// into the low ids.
FN u32 block_of_tile(Group group, u32 chosen, u32 tile) { return chosen_block(group, chosen, tile + lane_of(group) / LANES_OF_BLOCK * WARPS); }

// Prefetches this lane's part of a block, unless that is NONE. The block must not be the row's first.
FN void prefetch_share(Group group, Source source, u32 block) {
    u32 id = block * BLOCK + lane_of(group) % LANES_OF_BLOCK * (BLOCK / LANES_OF_BLOCK);
    if (id < source.end) prefetch(address_of(source, id));
}

// A lane's hits in its share of a block.
struct Hits {
    // The share's first token.
    u32 first;
    // A bit for each of the share's 32 tokens, in order.
    u32 bits;
};

// Returns a bit for each of a lane's 32 logits at which `Test` gives a negative number. Taking a sign costs half the
// instructions of a comparison.
template <typename Test> FN u32 signs_of(THREAD const Octet *octets, Test test) {
    u32 bits = 0;
    FOR_OWN_OCTETS {
        u32 of_octet = 0;
        FOR_EIGHT of_octet = of_octet << 1 | bits_of(test.of(octets[turn].logits[OCTET - 1u - place])) >> 31;
        bits |= of_octet << turn * OCTET;
    }
    return bits;
}

// Is negative for the logits below a finite bound.
struct Below {
    // This is 0 - bound. With either zero as the bound it is +0, so that no logit of 0 gives a difference of -0.
    float negated_bound;
    METHOD float of(float logit) const { return logit + negated_bound; }
};

// Is negative for the logits that are further than `radius` from `middle`.
struct Outside {
    float middle;
    float radius;
    METHOD float of(float logit) const { return radius - magnitude(logit - middle); }
};

// Finds the tokens of a tile that the row's bitmask allows, and whose logits in the caller's row are within `span`.
// The span's floor must be finite. If it has a ceiling, some tokens just outside it may be found too.
OUTLINED Hits hits_in_source(Row row, u32 chosen, u32 tile, Span span) {
    Source source = source_of(row);
    u32 mask = row->mask, block = block_of_tile(row.group, chosen, tile), next = block_of_tile(row.group, chosen, tile + ROUND);
    Hits hits = {first_of_share(block, lane_of(row.group)), 0u};
    if (block == NONE) return hits;
    Octet octets[SHARE];
    load_octets<SHARE, STRIDE>(source, hits.first, octets);
    prefetch_share(row.group, source, next);
    if (span.ceiling == INFINITE) {
        Below below = {0.0f - span.floor};
        hits.bits = ~signs_of(octets, below);
    } else {
        float margin = rounding_of(span.floor) + rounding_of(span.ceiling);
        Outside outside = {0.5f * span.floor + 0.5f * span.ceiling, 0.5f * span.ceiling - 0.5f * span.floor + margin};
        hits.bits = ~signs_of(octets, outside);
    }
    if (mask == NONE) return hits;
    FOR_OWN_OCTETS {
        u32 id = hits.first + turn * STRIDE, allowed = id < source.end ? bits_from(memory_of(row).words + mask, id) : 0u;
        hits.bits &= ~((~allowed & 0xffu) << turn * OCTET);
    }
    return hits;
}

// Finds exactly the tokens of a tile whose logits in the row are within `span`, which includes its ceiling.
OUTLINED Hits hits_in_row(Row row, u32 chosen, u32 tile, Span span) {
    u32 block = block_of_tile(row.group, chosen, tile);
    prefetch_share(row.group, source_of(row), block_of_tile(row.group, chosen, tile + ROUND));
    Hits hits = {first_of_share(block, lane_of(row.group)), 0u};
    ROLLED for (u32 turn = 0; turn < SHARE && block != NONE; turn++) {
        Octet octet = octet_at(row, hits.first + turn * STRIDE);
        u32 of_octet = 0;
        FOR_EIGHT of_octet |= ((octet.logits[place] >= span.floor) & (octet.logits[place] <= span.ceiling)) ? 1u << place : 0u;
        hits.bits |= of_octet << turn * OCTET;
    }
    return hits;
}

// One thread's progress through its share of a wide row.
struct Walk {
    // The current token.
    Item item;
    // The number of blocks to open, and the warp's next tile of them.
    u32 chosen;
    u32 tile;
    // Whether the hits are found in the row as it stands, and not in the caller's logits, and the span that they are in.
    bool is_exact;
    Span span;
    // The lane's hits that are not yet in the warp's ring, and whether any lane of the warp has some.
    Hits hits;
    bool has_hits;
    // How many ids the warp has put into its ring, and how many it has taken out.
    u32 queued;
    u32 taken;
};

// Starts a walk over a wide row's tokens within `span`, whose floor must be above GONE. It may visit some others too.
// Every thread must call it, and it acts as a barrier.
FN Walk walk_of(Row row, Span span) {
    Span noted_span = before_ending(ending_of(row), span);
    // A change can bring a token down from any height.
    if (row->changes != 0u) noted_span.ceiling = INFINITE;
    Walk walk = {};
    walk.tile = warp_of(row.group);
    walk.is_exact = row->must_apply_chain != 0u;
    walk.span = walk.is_exact ? span : noted_span;
    walk.chosen = choose_from(row, noted_span.floor);
    return walk;
}

// Moves one hit of each lane that has any into the warp's ring, as the first token of its share and its number there.
FN void queue_hits(Group group, THREAD Walk &walk) {
    u32 bits = walk.hits.bits, votes = ballot(bits != 0u), lane = lane_of(group), number = highest_bit(bits | 1u);
    u32 place = walk.queued + count_bits(votes & ((1u << lane) - 1u));
    group.shared->rings[warp_of(group)][bits != 0u ? place % RING : RING + lane] = walk.hits.first * LANES + number;
    walk.hits.bits = bits & ~(1u << number);
    walk.queued += count_bits(votes);
}

// Moves the walk to this lane's next token, and returns false at the end. The token can be a removed one, or none. The
// whole warp must call it, and every lane gets the same answer.
FN bool advance(Row row, THREAD Walk &walk) {
    ROLLED while ((walk.queued < walk.taken + LANES) & (walk.has_hits | (walk.tile < walk.chosen))) {
        if (!walk.has_hits) {
            walk.hits = walk.is_exact ? hits_in_row(row, walk.chosen, walk.tile, walk.span) : hits_in_source(row, walk.chosen, walk.tile, walk.span);
            walk.tile += ROUND;
        }
        // Two turns take little longer than one, as neither waits for the other.
        queue_hits(row.group, walk);
        queue_hits(row.group, walk);
        walk.has_hits = ballot(walk.hits.bits != 0u) != 0u;
    }
    if (walk.taken >= walk.queued) return false;
    WARP_BARRIER();
    u32 place = walk.taken + lane_of(row.group);
    u32 hit = place < walk.queued ? row.group.shared->rings[warp_of(row.group)][place % RING] : NONE;
    // NONE gives an id that is past any vocabulary.
    walk.item.id = hit / LANES + hit % LANES / OCTET * STRIDE + hit % OCTET;
    walk.item.logit = logit_at(row, walk.item.id);
    walk.taken += LANES;
    return true;
}

// Starts a walk over a row of either form. On a list, `tile` is this thread's next entry.
FN Walk walk_of_either(Row row, float least) {
    if (!is_list(row)) return walk_of(row, from_floor(least));
    Walk walk = {};
    walk.tile = row.group.index;
    return walk;
}

FN bool advance_in_either(Row row, THREAD Walk &walk) {
    if (!is_list(row)) return advance(row, walk);
    if (walk.tile >= row->listed) return false;
    walk.item = item_of(row.group.shared->list[walk.tile]);
    walk.tile += THREADS;
    return true;
}

// Runs the body for this thread's share of the tokens whose logits are at least `least`, which must be above GONE.
// The row can have either form, and the token is `walk.item`. Every thread must reach it.
#define FOR_SURVIVORS(row, least) \
    ROLLED for (Walk walk = walk_of_either(row, least); advance_in_either(row, walk);) if (walk.item.logit >= (least))

// Returns a span of logits that holds every token whose rank in `order` is from `low` to `high`.
FN Span span_of_ranks(Order order, u64 low, u64 high) {
    bool has_ceiling = !order.is_typical & (high < last_rank_with(order.top));
    Span span = {lowest_logit(order, low), has_ceiling ? key_of_rank(high) : INFINITE};
    return span;
}
