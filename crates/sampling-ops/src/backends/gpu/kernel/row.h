// A row in either of its two forms, and the ways of walking over it.
//
// A wide row is the caller's logits and a chain of changes. Each block's maximum is known, so most
// blocks are never opened. A row that is cut to few tokens becomes a list in shared memory.

// The state of a job's row. Every thread has its own copy, and the copies differ only in `group.index`. The struct
// is kept small, to spare registers.
struct Row {
    Group group;
    Memory memory;
    // The place of the row's view among the launch's words.
    u32 view;
    // How much of the view's summary still describes the row as it now stands.
    u32 detail;
    u32 vocab_size;
    // The place of the blocks' maxima in the scratch. They are the summary's at first, and the group's own after a
    // change that the summary did not foresee.
    u32 maxima;
    // The length of the chain of changes.
    u32 changes;
    // Whether the row is a list. If so, it is the first `listed` entries of the shared list, and `is_sorted` says
    // whether they are in order of logit.
    bool is_list;
    bool is_sorted;
    u32 listed;
    // The largest logit, or GONE if no token survives.
    float top;
};

FN GLOBAL const u32 *view_of(THREAD const Row &row) { return row.memory.words + row.view; }

// Returns a block's largest logit. Only the thread that owns a block reads or writes its maximum, so no barrier
// guards it.
FN float maximum_of(THREAD const Row &row, u32 block) { return row.memory.scratch[row.maxima + block]; }

// Returns a block's mass if `detail` is MASSES, or its moment if it is MOMENTS. Both come from the summary, and are
// against the block's own maximum.
FN float noted(THREAD const Row &row, u32 detail, u32 block) {
    return row.memory.scratch[view_of(row)[SUMMARY] + detail * blocks_of(row.vocab_size) + block];
}

FN Order by_logit(THREAD const Row &row) {
    Order order = {false, row.top, 0.0f};
    return order;
}

FN Item item_of(u64 rank) {
    Item item = {id_of_rank(rank), key_of_rank(rank)};
    return item;
}

// Each block is owned by one thread, which owns every THREADS-th block from this one on. Neighbouring blocks go to
// different warps, because likely tokens crowd into the low ids.
FN u32 first_own_block(Group group) { return lane_of(group) * WARPS + warp_of(group); }
FN bool owns(Group group, u32 block) { return block % THREADS == first_own_block(group); }
#define FOR_OWN_BLOCKS(row) ROLLED for (u32 block = first_own_block(row.group); block < blocks_of(row.vocab_size); block += THREADS)

// Returns a bit for each lane of the warp that wants its `block` opened. It also prefetches those blocks, one
// 128-byte line at a time, so that their loads overlap. The whole warp must call it.
OUTLINED u32 choose(Memory memory, u32 view, u32 block, bool is_wanted) {
    if (is_wanted) {
        Source source = source_of(memory, memory.words + view);
        u32 first = block * BLOCK, line = 128u / bytes_of(source.dtype);
        ROLLED for (u32 id = first; id < first + BLOCK && id < source.end; id += line) {
            if (id >= source.first) prefetch(address_of(source, id));
        }
    }
    return ballot(is_wanted);
}

// Takes the lowest lane off the bits that `choose` returned, and sets `block` to that lane's block. `first_block`
// is the block of lane 0. It returns false once no lane is left.
FN bool take_chosen(THREAD u32 &chosen, u32 first_block, THREAD u32 &block) {
    if (chosen == 0u) return false;
    block = first_block + lowest_bit(chosen) * WARPS;
    chosen &= chosen - 1u;
    return true;
}

// Runs the body for each `block` for which `is_wanted` holds. The block's owner evaluates `is_wanted`, and then the
// owner's whole warp runs the body, so that each lane can take one octet of the block.
#define FOR_CHOSEN_BLOCKS(row, is_wanted)                                                                               \
    ROLLED for (u32 first_block = warp_of(row.group), blocks = blocks_of(row.vocab_size); first_block < blocks; first_block += THREADS) \
    ROLLED for (u32 block = first_block + lane_of(row.group) * WARPS,                                                   \
                    chosen = choose(row.memory, row.view, block, block < blocks && (is_wanted));                        \
                take_chosen(chosen, first_block, block);)

// Returns the first token of this lane's octet of a block.
FN u32 first_of(THREAD const Row &row, u32 block) { return block * BLOCK + lane_of(row.group) * OCTET; }

// Loads the octet of a wide row that starts at token `first`, and applies the row's changes to it.
FN Octet octet_at(THREAD const Row &row, u32 first) {
    Octet octet = load_octet(row.memory, row.view, first);
    if (row.changes == 0u || first >= row.vocab_size) return octet;
    return changed(octet, first, row.group.shared->changes, row.memory, 0u, row.changes);
}

// Returns a token's logit, or GONE. It has no barrier, so one thread can call it alone.
FN float logit_of(THREAD const Row &row, u32 id) {
    if (id >= row.vocab_size) return GONE;
    if (!row.is_list) return pick(octet_at(row, id / OCTET * OCTET), id % OCTET);
    ROLLED for (u32 at = 0; at < row.listed; at++) {
        if (id_of_rank(row.group.shared->list[at]) == id) return key_of_rank(row.group.shared->list[at]);
    }
    return GONE;
}

// Returns a token's logit to every thread. Thread 0 looks it up, and every thread must call this.
FN float shared_logit_of(THREAD const Row &row, u32 id) {
    return float_from_bits(from_first(row.group, bits_of(row.group.index == 0u ? logit_of(row, id) : 0.0f)));
}

// One thread's progress through its share of a row of either form. See FOR_SURVIVORS.
struct Walk {
    // The current token.
    Item item;
    // For a list, this thread's next entry. For a wide row, the first block that the warp has yet to judge.
    u32 next;
    // The lanes whose blocks have been chosen, and have yet to be opened.
    u32 chosen;
    // The open octet, of which the first `left` logits have yet to be visited.
    Octet octet;
    u32 left;
};

FN Walk walk_of(THREAD const Row &row) {
    Walk walk = {};
    walk.next = row.is_list ? row.group.index : warp_of(row.group);
    return walk;
}

// Moves the walk to this thread's next token, and returns false at the end. It skips the blocks of a wide row whose
// maxima are below `least`, but it can still stop at tokens that are below `least`.
FN bool advance(THREAD const Row &row, THREAD Walk &walk, float least) {
    if (row.is_list) {
        if (walk.next >= row.listed) return false;
        walk.item = item_of(row.group.shared->list[walk.next]);
        walk.next += THREADS;
        return true;
    }
    walk.item.id++;
    if (walk.left == 0u) {
        u32 block = 0, blocks = blocks_of(row.vocab_size);
        ROLLED while (!take_chosen(walk.chosen, walk.next - THREADS, block)) {
            if (walk.next >= blocks) return false;
            block = walk.next + lane_of(row.group) * WARPS;
            walk.chosen = choose(row.memory, row.view, block, block < blocks && maximum_of(row, block) >= least);
            walk.next += THREADS;
        }
        walk.item.id = first_of(row, block);
        walk.octet = octet_at(row, walk.item.id);
        walk.left = OCTET;
    }
    walk.item.logit = walk.octet.logits[0];
    rotate(walk.octet, GONE);
    walk.left--;
    return true;
}

// Runs the body for this thread's share of the tokens whose logits are at least `least`, which must be above GONE.
// The token is `walk.item`.
#define FOR_SURVIVORS(row, least) ROLLED for (Walk walk = walk_of(row); advance(row, walk, least);) if (walk.item.logit >= (least))
