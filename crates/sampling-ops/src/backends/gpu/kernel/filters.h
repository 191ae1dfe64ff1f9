// The ops of the second launch that only a filter has. `program/filter.rs` says how a filter differs from a step.

#define NOT_A_NUMBER float_from_bits(0x7fc00000u)

// The arguments of a HandOver op: the place of the handover in the scratch, and whether the output is the softmax.
enum { HANDOVER, WANTS_SOFTMAX };
// The words of a handover, which is what the third launch needs to know of a row. After them come the entries of a
// list, as two words each, or else the changes to a wide row. HANDED_COUNT is the number of those.
enum { HANDED_VIEW, HANDED_NANS, HANDED_IS_LIST, HANDED_COUNT, HANDED_TOP, HANDED_MASS, HANDED_WORDS };

// Writes a row's handover. The row must have just been measured if its softmax is wanted.
OUTLINED void hand_over(Row row, GLOBAL const u32 *arguments) {
    if (updates(row)) move_ending_to_chain(row);
    BARRIER();
    GLOBAL u32 *handover = (GLOBAL u32 *)memory_of(row).scratch + arguments[HANDOVER];
    InShared<Shared> shared = row.group.shared;
    if (row.group.index == 0u) {
        handover[HANDED_VIEW] = row->view;
        handover[HANDED_NANS] = row->nans;
        handover[HANDED_IS_LIST] = is_list(row);
        handover[HANDED_COUNT] = is_list(row) ? row->listed : row->changes;
        handover[HANDED_TOP] = bits_of(row->top);
        handover[HANDED_MASS] = bits_of(arguments[WANTS_SOFTMAX] != 0u && row->top != GONE ? shared->measured_mass : 1.0f);
    }
    if (!is_list(row)) {
        FOR_SHARE(row.group, row->changes * CHANGE_WORDS) handover[HANDED_WORDS + at] = chain_of(row)->links[at / CHANGE_WORDS][at % CHANGE_WORDS];
        return;
    }
    FOR_SHARE(row.group, row->listed) {
        Item item = item_of(shared->list[at]);
        handover[HANDED_WORDS + 2u * at] = item.id;
        handover[HANDED_WORDS + 2u * at + 1u] = bits_of(item.logit);
    }
}

// Turns a list of ids into the bitmask of an edit by a table. `arguments` is that edit, the table of the ids, and
// their number.
OUTLINED void mark_ids(Row row, GLOBAL const u32 *arguments) {
    GLOBAL u32 *bitmask = (GLOBAL u32 *)memory_of(row).scratch + arguments[ADDRESS_LOW];
    GLOBAL const u32 *ids = arguments + TABLE_EDIT_WORDS;
    FOR_SHARE(row.group, (vocab_size_of(row) + 31u) / 32u) bitmask[at] = 0u;
    BARRIER();
    FOR_SHARE(row.group, ids[TABLE_WORDS]) {
        u32 id = token_in(memory_of(row), ids, at, vocab_size_of(row));
        if (id != NONE) set_bits(bitmask + id / 32u, 1u << id % 32u);
    }
}

// Writes the ranks of a row that has just been cut to at most `count` tokens, and fills the places that are left.
// That cut has left a list in order of rank, so only a row that is too long for the list needs sorting.
OUTLINED void write_ranks(Row row, u32 count, GLOBAL float *logits, GLOBAL u32 *ids) {
    u32 survivors = is_list(row) ? row->listed : sort_long_list(row, -LARGEST, logits, ids);
    FOR_SHARE(row.group, count) {
        if (at < survivors && !is_list(row)) continue;
        Item none = {NONE, GONE}, item = at < survivors ? item_of(row.group.shared->list[at]) : none;
        ids[at] = item.id;
        logits[at] = item.logit;
    }
}

// Writes the logprobs of the tokens in the first `count` entries of the table `ids`.
OUTLINED void write_logprobs(Row row, Normalizer normalizer, GLOBAL const u32 *ids, u32 count, GLOBAL float *logprobs) {
    FOR_SHARE(row.group, count) {
        u32 id = token_in(memory_of(row), ids, at, vocab_size_of(row));
        bool is_nan = id != NONE && is_nan_bits(entry_of(memory_of(row), view_of(row), id));
        logprobs[at] = is_nan ? NOT_A_NUMBER : normalized(normalizer, logit_of(row, id));
    }
}
