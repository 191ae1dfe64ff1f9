// The third launch, in which the whole card writes a filter's rows. Each group writes one tile of one row, from the
// handover that `filters.h` describes.
//
// A wide row is read again, and has its changes applied. A list's row is read only if it has NaNs to put
// back. The tile is put together in shared memory, so that neighbouring threads store neighbouring floats wherever
// the row starts.

// The number of tokens in a tile, which has an octet for each thread.
enum { WRITTEN_TILE = THREADS * OCTET };

struct SharedTile {
    float logits[WRITTEN_TILE];
    SharedChain chain;
};

// Writes tile number `tile` of the row of job number `job`. `arguments` are those of the job's HandOver op, and
// `index` is the thread's number.
FN void write_tile(Memory memory, GLOBAL const u32 *arguments, GLOBAL float *rows, u32 job, u32 tile, InShared<SharedTile> shared, u32 index) {
    Chain chain = in_shared(&shared->chain);
    GLOBAL const u32 *handover = (GLOBAL const u32 *)memory.scratch + arguments[HANDOVER], *handed = handover + HANDED_WORDS;
    Source source = source_of(memory, memory.words + handover[HANDED_VIEW]);
    u32 nans = handover[HANDED_NANS], count = handover[HANDED_COUNT], start = tile * WRITTEN_TILE, first = start + index * OCTET;
    bool is_list = handover[HANDED_IS_LIST] != 0u;

    Octet own;
    FOR_EIGHT own.logits[place] = GONE;
    Octet octet = own;
    if (first < source.end && (!is_list || nans == NANS_AS_IN_SOURCE)) load_octets<1, 0>(source, first, &own);
    ROLLED for (u32 at = index; !is_list && at < count * CHANGE_WORDS; at += THREADS) chain->links[at / CHANGE_WORDS][at % CHANGE_WORDS] = handed[at];
    BARRIER();
    if (first < source.end && !is_list) octet = changed(own, first, chain, memory, count);
    FOR_EIGHT {
        bool is_nan = nans == NANS_EVERYWHERE || (nans == NANS_AS_IN_SOURCE && is_nan_bits(own.logits[place]));
        shared->logits[index * OCTET + place] = is_nan ? NOT_A_NUMBER : octet.logits[place];
    }
    BARRIER();
    ROLLED for (u32 at = index; is_list && nans != NANS_EVERYWHERE && at < count; at += THREADS) {
        u32 place = handed[2u * at] - start;
        if (place < WRITTEN_TILE) shared->logits[place] = float_from_bits(handed[2u * at + 1u]);
    }
    BARRIER();

    GLOBAL float *output = rows + (u64)job * source.end + start;
    float top = float_from_bits(handover[HANDED_TOP]), mass = float_from_bits(handover[HANDED_MASS]);
    bool wants_softmax = arguments[WANTS_SOFTMAX] != 0u;
    ROLLED for (u32 at = index; at < WRITTEN_TILE && start + at < source.end; at += THREADS) {
        float logit = shared->logits[at];
        output[at] = wants_softmax && !is_nan_bits(logit) ? weight_of(logit, top) / mass : logit;
    }
}
