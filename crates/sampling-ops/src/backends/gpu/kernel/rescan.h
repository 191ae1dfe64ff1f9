// Taking a wide row's notes again, when they tell less than an op needs. This is the one place where a single group
// may pass over a whole row in full, so ops take their sums over a wide row from the notes.

// Tokens deeper than this are left out of masses. Even the largest vocabulary of them weighs less than the rounding
// of the total.
#define NEGLIGIBLE_DEPTH 36.0f

// Appends a change to a wide row's chain. Only the thread that updates the row may call it.
FN void append_change(Row row, Change change) {
    store_change(chain_of(row)->links[row->changes++], change);
    row->must_apply_chain = 1u;
}

// Moves a wide row's ending into its chain, so that other changes can follow it. Only the thread that updates the row
// may call it.
OUTLINED void move_ending_to_chain(Row row) {
    Ending ending = ending_of(row);
    if (divides(ending)) append_change(row, affine(ending.shift, ending.divisor, ending.offset));
    if (cuts(ending)) append_change(row, keep_ranks(by_logit(row), ending.low, ending.high));
    store_ending(&row->ending, no_ending());
}

// Chooses the blocks that a rescan for `detail` must open, and returns how many to open. It writes the notes of the
// others to `new_notes`. Those blocks are empty or negligible, so a bound on their masses will do.
FN u32 choose_for_rescan(Row row, u32 detail, GLOBAL float *new_notes) {
    Notes notes = notes_of(row);
    bool is_stale = row->detail == NOTHING;
    // MOMENTS counts the survivors, however deep they are.
    float floor = is_stale ? notes.top : noted_floor(row, detail >= MOMENTS ? -LARGEST : larger(row->top - NEGLIGIBLE_DEPTH, -LARGEST));
    u32 count = 0;
    FOR_BLOCKS_TOGETHER(row.group, notes) {
        u32 wanted = 0;
        ROLLED for (u32 block = first; block < first + JUDGED && block < notes.blocks; block++) {
            // A maximum that is NaN is not below any floor.
            float maximum = noted(notes, MAXIMUM, block);
            if (!(maximum < floor)) {
                wanted |= 1u << (block - first);
                continue;
            }
            new_notes[block] = is_stale ? GONE : maximum_after(ending_of(row), maximum);
            UNROLLED for (u32 kind = MASS; kind < NOTE_KINDS; kind++) new_notes[kind * notes.blocks + block] = kind == MASS ? (float)BLOCK : 0.0f;
        }
        count = choose(row.group, notes, count, first, wanted);
    }
    return blocks_to_open(notes, count);
}

// Loads a lane's share of a block, which starts at token `first`, and applies the row's changes to it.
FN void open_share(Row row, u32 first, THREAD Octet *octets) {
    load_octets<SHARE, STRIDE>(source_of(row), first, octets);
    if (row->changes != 0u) FOR_OWN_OCTETS {
        u32 id = first + turn * STRIDE;
        if (id < vocab_size_of(row)) octets[turn] = changed(octets[turn], id, chain_of(row), memory_of(row), row->changes);
    }
    Ending ending = ending_of(row);
    if (divides(ending)) FOR_OWN_OCTETS FOR_EIGHT octets[turn].logits[place] = divided(ending, octets[turn].logits[place]);
    if (cuts(ending)) FOR_OWN_OCTETS FOR_EIGHT octets[turn].logits[place] = after_cut(ending, first + turn * STRIDE + place, octets[turn].logits[place]);
}

// Gives a wide row notes that tell at least `needed`. They go to the group's own place in the scratch, which can be
// where the old notes are.
OUTLINED void rescan(Row row, u32 needed) {
    // Masses add little to the cost of opening the blocks, and nearly every program goes on to need them.
    u32 detail = needed > MASSES ? needed : (u32)MASSES, lane = lane_of(row.group);
    GLOBAL float *notes = memory_of(row).scratch + row.group.shared->own_notes;
    u32 chosen = choose_for_rescan(row, detail, notes);
    float top = GONE;
    FOR_OWN_TILES(row.group, chosen) {
        u32 block = block_of_tile(row.group, chosen, tile);
        prefetch_share(row.group, source_of(row), block_of_tile(row.group, chosen, tile + ROUND));
        Octet octets[SHARE];
        FOR_OWN_OCTETS FOR_EIGHT octets[turn].logits[place] = GONE;
        if (block != NONE) open_share(row, first_of_share(block, lane), octets);
        Page page = {notes + (block != NONE ? block : 0u), blocks_of(row), lane, block != NONE && lane % LANES_OF_BLOCK == 0u};
        top = larger(top, take_notes(octets, page, detail, 1.0f, false));
    }
    top = group_max(row.group, top);
    if (row.group.index != 0u) return;
    move_ending_to_chain(row);
    row->top = row->noted_top = top;
    row->notes = row.group.shared->own_notes;
    row->detail = detail;
}
