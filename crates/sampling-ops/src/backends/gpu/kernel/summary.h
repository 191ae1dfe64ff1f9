// The first launch, which is the one pass over every logit. A group here is one warp, which is small enough for a
// single row to fill the card.

enum { TILE = BLOCKS_OF_TILE * BLOCK };

// Where a tile is put while it is edited.
struct alignas(16) SharedStage {
    float logits[TILE];
};

// Sums one lane's share of a block of a draft's probabilities. A negative probability makes the sum NaN, so that
// the draft is refused.
FN float sum_of_share(THREAD const Octet *octets, Source source, u32 first) {
    float sum = 0.0f;
    FOR_OWN_OCTETS FOR_EIGHT {
        float probability = (int)(turn * STRIDE + place) < (int)source.end - (int)first ? octets[turn].logits[place] : 0.0f;
        sum += probability < 0.0f ? float_from_bits(NONE) : probability;
    }
    return sum;
}

// Applies an edit to the tile that starts at token `start`. `octets` is this lane's share, which starts at token
// `first`. The edited tokens can crowd into one lane's share, so the tile goes through shared memory, where each
// lane can edit any token.
FN void edit_tile(THREAD Octet *octets, u32 start, u32 first, u32 vocab_size, GLOBAL const u32 *edits, InShared<SharedStage> stage, u32 lane) {
    u32 last = start + TILE < vocab_size ? start + TILE - 1u : vocab_size - 1u;
    u32 at = edits[BUCKET_STARTS + (start >> edits[BUCKET_BITS])], end = edits[BUCKET_STARTS + (last >> edits[BUCKET_BITS]) + 1u];
    if (at == end) return;
    FOR_OWN_OCTETS FOR_EIGHT stage->logits[first % TILE + turn * STRIDE + place] = octets[turn].logits[place];
    WARP_BARRIER();
    ROLLED for (at += 2u * lane; at < end; at += 2u * LANES) {
        u32 own = edits[at] - start;
        float amount = float_from_bits(edits[at + 1u]);
        if (own < TILE) stage->logits[own] = edited(stage->logits[own], amount, edits);
    }
    WARP_BARRIER();
    FOR_OWN_OCTETS FOR_EIGHT octets[turn].logits[place] = stage->logits[first % TILE + turn * STRIDE + place];
}

// Takes the notes on every `chunks`-th tile of a view, starting with tile number `chunk`. Together they are the
// view's summary. A NaN logit makes its block's maximum NaN.
FN void summarise(Memory memory, GLOBAL const u32 *view, u32 chunk, u32 chunks, InShared<SharedStage> stage, u32 lane) {
    Source source = source_of(memory, view);
    GLOBAL float *summary = memory.scratch + view[SUMMARY];
    u32 blocks = blocks_of(source.end), detail = view[DETAIL];
    float temperature = float_from_bits(view[TEMPERATURE]);
    // The foreseen repair, masks and edits follow the view in its program.
    GLOBAL const u32 *first_op = view + VIEW_WORDS, *last_op = first_op + view[EDITS_LENGTH];

    ROLLED for (u32 tile = chunk; tile * BLOCKS_OF_TILE < blocks; tile += chunks) {
        u32 block = tile * BLOCKS_OF_TILE + lane / LANES_OF_BLOCK, first = first_of_share(block, lane);
        Page page = {summary + block, blocks, lane, lane % LANES_OF_BLOCK == 0u && block < blocks};
        Octet octets[SHARE];
        load_octets<SHARE, STRIDE>(source, first, octets);
        if (detail == SUMS) {
            note_sum(page, 0u, sum_of_share(octets, source, first));
            continue;
        }

        // A sum of magnitudes is NaN only if one of the logits is. It is taken before the masks, because a NaN
        // fails the row even if it is masked.
        float total = 0.0f;
        FOR_OWN_OCTETS FOR_EIGHT total += magnitude(octets[turn].logits[place]);
        ROLLED for (GLOBAL const u32 *op = first_op; op < last_op; op += OP_HEADER + op[OP_LENGTH]) {
            if (op[OP_CODE] == Edit) {
                edit_tile(octets, tile * TILE, first, source.end, op + OP_HEADER, stage, lane);
            } else if (op[OP_CODE] == Bitmask) {
                FOR_OWN_OCTETS if (first + turn * STRIDE < source.end) mask_octet(octets[turn], first + turn * STRIDE, op + OP_HEADER);
            } else if (FOR_STEPS && op[OP_CODE] == Repair) {
                FOR_OWN_OCTETS FOR_EIGHT octets[turn].logits[place] = first + turn * STRIDE + place < source.end ? repaired(octets[turn].logits[place]) : GONE;
                total = 0.0f;
            } else if (FOR_FILTERS && op[OP_CODE] == EditByTable) {
                FOR_OWN_OCTETS edit_octet_by_table(octets[turn], first + turn * STRIDE, memory, op + OP_HEADER);
            }
        }
        take_notes(octets, page, detail, temperature, is_nan_bits(total));
    }
}
