// Reading a job's row, whose two forms `state.h` explains.

// One thread's handle on its group's row. `row->top` and the like are the row's state, which all the threads share.
struct Row {
    Group group;
    Carried<Memory> memory;
    Carried<Outputs> outputs;

    METHOD SHARED RowState *operator->() const { return &group.shared->row; }
};

// Waits until every thread has done with the row's state, and returns true to the one that is to update it. Every
// thread must call it. The barrier before the next op publishes the update.
FN bool updates(Row row) {
    BARRIER();
    return row.group.index == 0u;
}

FN Memory memory_of(Row row) { return row.memory.value(row.group.shared->memory); }
FN Outputs outputs_of(Row row) { return row.outputs.value(row.group.shared->outputs); }
FN Chain chain_of(Row row) { return in_shared(&row.group.shared->chain); }
FN bool is_list(Row row) { return row->listed != NONE; }
FN GLOBAL const u32 *view_of(Row row) { return memory_of(row).words + row->view; }
FN Source source_of(Row row) { return source_at(memory_of(row), row->address, row->dtype, row->first_id, row->end_id); }
FN Ending ending_of(Row row) { return stored_ending(&row->ending); }
FN u32 vocab_size_of(Row row) { return row->end_id; }
FN u32 blocks_of(Row row) { return blocks_of(row->end_id); }

// The notes on a wide row's blocks. A loop over the blocks takes this copy first, as the compiler would otherwise read
// the row's state again at each turn.
struct Notes {
    GLOBAL const float *floats;
    u32 blocks;
    // The noted logit that stands for the row's top, and the factor that turns a distance from it into a depth.
    float top;
    float scale;
};

FN Notes notes_of(Row row) {
    Notes notes = {memory_of(row).scratch + row->notes, blocks_of(row), row->noted_top, row->ending.reciprocal};
    return notes;
}

// Runs the body for this thread's share of the blocks. The block's number is called `block`.
#define FOR_OWN_BLOCKS(group, notes) ROLLED for (u32 block = (group).index; block < (notes).blocks; block += THREADS)

// Returns one of a block's notes. The row's `detail` must include that kind.
FN float noted(Notes notes, u32 kind, u32 block) { return notes.floats[kind * notes.blocks + block]; }

// Returns the depth of a block's noted maximum.
FN float depth_of_block(Notes notes, u32 block) { return depth_of(noted(notes, MAXIMUM, block), notes.top) * notes.scale; }

// Returns a block's mass against the row's top. The row's `detail` must be at least MASSES.
FN float mass_of_block(Notes notes, u32 block) { return exp_of(larger(depth_of_block(notes, block), -200.0f)) * noted(notes, MASS, block); }

// Returns a noted logit below which no token of a wide row reaches `least`.
FN float noted_floor(Row row, float least) { return before_ending(ending_of(row), from_floor(least)).floor; }

FN Order by_logit(Row row) {
    Order order = {false, row->top, 0.0f};
    return order;
}

FN Item item_of(u64 rank) {
    Item item = {id_of_rank(rank), key_of_rank(rank)};
    return item;
}

// Loads the octet of a wide row that starts at token `first`, and applies the row's changes to it.
OUTLINED Octet octet_at(Row row, u32 first) {
    Octet octet;
    load_octets<1, 0>(source_of(row), first, &octet);
    if (row->changes != 0u && first < vocab_size_of(row)) octet = changed(octet, first, chain_of(row), memory_of(row), row->changes);
    end_octet(octet, first, ending_of(row));
    return octet;
}

// Applies all the changes of a wide row to a token's logit from the caller's row.
OUTLINED float changed_in_full(Row row, Item item) {
    if (item.id >= vocab_size_of(row)) return GONE;
    Ending ending = ending_of(row);
    return after_cut(ending, item.id, divided(ending, changed_token(item, chain_of(row), memory_of(row), 0u, row->changes)));
}

// Loads one token's logit from a wide row, and applies the row's changes to it. An id past the vocabulary gives GONE.
FN float logit_at(Row row, u32 id) {
    Item item = {id, load_logit(source_of(row), id)};
    Ending ending = ending_of(row);
    return ((row->changes != 0u) | cuts(ending)) ? changed_in_full(row, item) : divided(ending, item.logit);
}

// Returns a token's logit in a row of either form, or GONE. It has no barrier, so one thread can call it alone.
OUTLINED float logit_of(Row row, u32 id) {
    if (!is_list(row)) return logit_at(row, id);
    ROLLED for (u32 at = 0; at < row->listed; at++) {
        if (id_of_rank(row.group.shared->list[at]) == id) return key_of_rank(row.group.shared->list[at]);
    }
    return GONE;
}

// Returns a token's logit to every thread. The threads share the search of a list, so every thread must call this.
OUTLINED float shared_logit_of(Row row, u32 id) {
    if (!is_list(row)) return logit_at(row, id);
    float logit = GONE;
    FOR_SHARE(row.group, row->listed) {
        Item item = item_of(row.group.shared->list[at]);
        if (item.id == id) logit = item.logit;
    }
    return group_max(row.group, logit);
}
