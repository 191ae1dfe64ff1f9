// A row in either of its two forms, and the ways of walking over it.
//
// A wide row is the caller's logits and a chain of changes. Each block's maximum is known, so most
// blocks are never opened. A row that is cut to few tokens becomes a list in shared memory.

// All of it but the thread's index is the same in every thread. It is kept small, to spare registers.
struct Row {
    Group group;
    Memory memory;
    // Where its view is among the words. The view's summary describes the row as it now stands up to `detail`.
    u32 view;
    u32 detail;
    u32 vocab_size;
    // Where its maxima are in the scratch: the summary's, or after a change the group's own.
    u32 maxima;
    u32 changes;
    bool is_list;
    bool is_sorted;
    u32 listed;
    float top;
};

FN GLOBAL const u32 *view_of(THREAD const Row &row) { return row.memory.words + row.view; }

// Only a block's owner reads or writes its maximum, so no barrier guards it.
FN float maximum_of(THREAD const Row &row, u32 block) { return row.memory.scratch[row.maxima + block]; }

// The block's mass for MASSES, or its moment for MOMENTS, against its own maximum.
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

// Neighbouring blocks go to different warps, as likely tokens crowd into the low ids.
FN u32 first_own_block(Group group) { return lane_of(group) * WARPS + warp_of(group); }
FN bool owns(Group group, u32 block) { return block % THREADS == first_own_block(group); }
#define FOR_OWN_BLOCKS(row) ROLLED for (u32 block = first_own_block(row.group); block < blocks_of(row.vocab_size); block += THREADS)

// Which of a warp's lanes want their blocks opened. Those are fetched at once, and not one by one.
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

FN bool take_chosen(THREAD u32 &chosen, u32 first_block, THREAD u32 &block) {
    if (chosen == 0u) return false;
    block = first_block + lowest_bit(chosen) * WARPS;
    chosen &= chosen - 1u;
    return true;
}

// Each owner judges its `block`, and then its whole warp runs the body for each that is wanted.
#define FOR_CHOSEN_BLOCKS(row, is_wanted)                                                                               \
    ROLLED for (u32 first_block = warp_of(row.group), blocks = blocks_of(row.vocab_size); first_block < blocks; first_block += THREADS) \
    ROLLED for (u32 block = first_block + lane_of(row.group) * WARPS,                                                   \
                    chosen = choose(row.memory, row.view, block, block < blocks && (is_wanted));                        \
                take_chosen(chosen, first_block, block);)

// The first token of this lane's octet of a block.
FN u32 first_of(THREAD const Row &row, u32 block) { return block * BLOCK + lane_of(row.group) * OCTET; }

FN Octet octet_at(THREAD const Row &row, u32 first) {
    Octet octet = load_octet(row.memory, row.view, first);
    if (row.changes == 0u || first >= row.vocab_size) return octet;
    return changed(octet, first, row.group.shared, row.memory.words, 0u, row.changes);
}

// One thread's lookup.
FN float logit_of(THREAD const Row &row, u32 id) {
    if (id >= row.vocab_size) return GONE;
    if (!row.is_list) return pick(octet_at(row, id / OCTET * OCTET), id % OCTET);
    ROLLED for (u32 at = 0; at < row.listed; at++) {
        if (id_of_rank(row.group.shared->list[at]) == id) return key_of_rank(row.group.shared->list[at]);
    }
    return GONE;
}

// The same, for every thread.
FN float shared_logit_of(THREAD const Row &row, u32 id) {
    return float_from_bits(from_first(row.group, bits_of(row.group.index == 0u ? logit_of(row, id) : 0.0f)));
}

// A thread's way through its share of a row of either form.
struct Walk {
    Item item;
    // A place in the list, or the first block that the warp has yet to judge.
    u32 next;
    u32 chosen;
    // What is left of the octet that is open.
    Octet octet;
    u32 left;
};

FN Walk walk_of(THREAD const Row &row) {
    Walk walk = {};
    walk.next = row.is_list ? row.group.index : warp_of(row.group);
    return walk;
}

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

// Runs the body for each `walk.item` whose logit is at least `least`, which is above GONE.
#define FOR_SURVIVORS(row, least) ROLLED for (Walk walk = walk_of(row); advance(row, walk, least);) if (walk.item.logit >= (least))
