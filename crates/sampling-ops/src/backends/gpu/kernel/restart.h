// Starting a row from its view.

// Where a row has had NaNs, which only a repair or a filter lets pass. The row itself has removed tokens in their place.
// NANS_EVERYWHERE comes from guidance, in which one NaN leaves no logprob defined.
enum { NO_NANS, NANS_AS_IN_SOURCE, NANS_EVERYWHERE };

// Returns the change of a mask or an edit whose arguments are at `words[start]`, or no change for any other op.
FN Change change_of_edit(u32 op, u32 start) {
    Change change = change_of(op == Bitmask ? MASK : op == Edit ? EDITS : op == EditByTable || op == PenalizeIds ? TABLE : NO_CHANGE, 0.0f, 0.0f, 0.0f);
    change.low = start;
    return change;
}

// Sets the state to that of the view at `words[place]`, as it is after the view's foreseen ops. Only the top is left to
// be found. One thread calls it.
FN void take_in_view(Row row, u32 place) {
    GLOBAL const u32 *words = memory_of(row).words, *view = words + place;
    u32 start = place + VIEW_WORDS, end = start + view[EDITS_LENGTH], changes = 0, mask = NONE, must_apply_chain = 0;
    Ending ending = no_ending();
    ending.divisor = float_from_bits(view[TEMPERATURE]);
    ending.reciprocal = 1.0f / ending.divisor;
    store_ending(&row->ending, ending);
    row->address = address_in(view);
    row->dtype = view[DTYPE];
    row->first_id = view[FIRST_ID];
    row->end_id = view[END_ID];
    row->notes = view[SUMMARY];
    row->detail = view[DETAIL];
    row->listed = NONE;
    row->view = place;
    row->is_shifted = row->had_infinity = false;
    ROLLED for (u32 op = start; op < end; op += OP_HEADER + words[op + OP_LENGTH]) {
        u32 code = words[op + OP_CODE];
        Change change = code == Repair ? repair(view[END_ID], false) : change_of_edit(code, op + OP_HEADER);
        if (change.kind == NO_CHANGE) continue;
        store_change(chain_of(row)->links[changes++], change);
        if (change.kind == MASK) mask = op + OP_HEADER;
        else must_apply_chain |= change.kind == EDITS ? words[op + OP_HEADER + CAN_RAISE] : 1u;
    }
    row->changes = changes;
    row->mask = mask;
    row->must_apply_chain = must_apply_chain;
}

// Takes the foreseen ops out of the state again, so that they can run one by one. The notes already include the masks
// and edits, but the first of those makes them stale. One thread calls it.
FN void forget_foreseen_ops(Row row) {
    if (row->ending.divisor != 1.0f) row->detail = MAXIMA;
    store_ending(&row->ending, no_ending());
    row->changes = row->must_apply_chain = 0u;
    row->mask = NONE;
}

// Whether a row with this top has no infinities to resolve, and cannot overflow at a foreseen temperature.
FN bool is_ordinary(float top) { return magnitude(top) < 1e30f; }

// Resets the row to the view at `words[place]`, and returns its top before any division. That is NaN if any logit is.
// The top comes from the summary, so no logit is read. If it is ordinary, the view's foreseen ops have run too.
OUTLINED float restart(Row row, u32 place) {
    GLOBAL const u32 *view = memory_of(row).words + place;
    Notes notes = {memory_of(row).scratch + view[SUMMARY], blocks_of(view[END_ID]), 0.0f, 0.0f};
    prefetch_words((GLOBAL const u32 *)notes.floats, kinds_of_note(view[DETAIL]) * notes.blocks, row.group.index);
    if (row.group.index == 0u) take_in_view(row, place);

    // The NaN that the first launch notes orders above every number.
    u32 highest = 0;
    FOR_BLOCKS_TOGETHER(row.group, notes) FOR_JUDGED(notes) highest = Larger().of(highest, ordered(noted(notes, MAXIMUM, block)));
    float top = from_ordered(group_largest(row.group, highest));
    if (row.group.index != 0u) return top;

    if (!is_ordinary(top)) forget_foreseen_ops(row);
    Ending ending = ending_of(row);
    row->noted_top = top;
    row->top = is_ordinary(top) ? quotient(top, ending.divisor, ending.reciprocal) : top;
    // The summary divided depths, and the row divides logits. The two round alike only while the quotients are small.
    if ((ending.divisor != 1.0f) & (magnitude(top) > 128.0f * ending.divisor)) row->detail = MAXIMA;
    return top;
}

// Returns the first token that is NaN, in a row that has just been restarted and has one.
OUTLINED u32 first_nan(Row row) {
    // The greatest inverted number is the lowest number.
    Notes notes = {memory_of(row).scratch + row->notes, blocks_of(row), 0.0f, 0.0f};
    u32 inverted = 0;
    FOR_OWN_BLOCKS(row.group, notes) inverted = Larger().of(inverted, is_nan_bits(noted(notes, MAXIMUM, block)) ? ~block : 0u);
    u32 id = ~group_largest(row.group, inverted) * BLOCK + row.group.index;
    return ~group_largest(row.group, is_nan_bits(load_logit(source_of(row), id)) ? ~id : 0u);
}
