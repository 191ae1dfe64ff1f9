// The first launch, which is the one pass over every logit. A group here is one warp, which needs no barrier and no
// shared memory, and is small enough for a single row to fill the card.
//
// A warp reads one tile of four blocks at a time. Eight lanes share a block, and each lane has four octets of it.
// So a block's sums are always taken in the same order, however the row is aligned, and however it is cut into
// chunks.

// SHARE is the number of octets that a lane reads of its block, and STRIDE is the distance between them in tokens.
enum { SHARE = 4, LANES_OF_BLOCK = BLOCK / OCTET / SHARE, STRIDE = LANES_OF_BLOCK * OCTET, BLOCKS_OF_TILE = LANES / LANES_OF_BLOCK };

#define FOR_OWN_OCTETS UNROLLED for (u32 turn = 0; turn < SHARE; turn++)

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

// Writes the summary of every `chunks`-th tile of a view, starting with tile number `chunk`.
//
// A summary is the maxima of all the blocks, then their masses, and then their moments, as far as the view's DETAIL
// asks. A moment is the sum of weight times depth. Masses and moments are taken against the block's own maximum,
// after the temperature. A NaN logit makes its block's maximum NaN.
FN void summarise(Memory memory, GLOBAL const u32 *view, u32 chunk, u32 chunks, u32 lane) {
    Source source = source_of(memory, view);
    GLOBAL float *summary = memory.scratch + view[SUMMARY];
    u32 blocks = blocks_of(source.end), detail = view[DETAIL];
    // This is log2(e) / temperature, which turns a depth into an exponent of two.
    float bits_per_logit = 1.44269504f / float_from_bits(view[TEMPERATURE]);
    // The foreseen masks and edits follow the view in its program.
    GLOBAL const u32 *first_op = view + VIEW_WORDS, *last_op = first_op + view[FORESEEN];

    ROLLED for (u32 tile = chunk; tile * BLOCKS_OF_TILE < blocks; tile += chunks) {
        u32 block = tile * BLOCKS_OF_TILE + lane / LANES_OF_BLOCK, first = block * BLOCK + lane % LANES_OF_BLOCK * OCTET;
        bool writes = lane % LANES_OF_BLOCK == 0u && block < blocks;
        Octet octets[SHARE];
        load_octets<SHARE, STRIDE>(source, first, octets);
        if (detail == SUMS) {
            u32 sum = fold_lanes<Plus, LANES_OF_BLOCK>(bits_of(sum_of_share(octets, source, first)), lane);
            if (writes) summary[block] = float_from_bits(sum);
            continue;
        }

        // A sum of magnitudes is NaN only if one of the logits is. It is taken before the masks, because a NaN
        // fails the row even if it is masked.
        float total = 0.0f;
        FOR_OWN_OCTETS FOR_EIGHT total += magnitude(octets[turn].logits[place]);
        bool has_nan = is_nan_bits(total);
        ROLLED for (GLOBAL const u32 *op = first_op; op < last_op; op += 2u + op[1]) {
            FOR_OWN_OCTETS {
                u32 id = first + turn * STRIDE;
                if (op[0] == Bitmask && id < source.end) mask_octet(octets[turn], id, op + 2);
                if (op[0] == Edit && id < source.end) edit_octet(octets[turn], id, op + 2);
                if (FOR_FILTERS && op[0] == EditByTable) edit_octet_by_table(octets[turn], id, memory, op + 2);
            }
        }
        float top = GONE;
        FOR_OWN_OCTETS top = larger(top, highest_of(octets[turn]));
        top = from_ordered(fold_lanes<Larger, LANES_OF_BLOCK>(has_nan ? NONE : ordered(top), lane));
        if (writes) summary[block] = top;
        if (detail == MAXIMA) continue;

        float mass = 0.0f, moment = 0.0f;
        FOR_OWN_OCTETS FOR_EIGHT {
            float depth = larger((octets[turn].logits[place] - top) * bits_per_logit, -300.0f);
            mass += quick_power_of_two(depth);
            octets[turn].logits[place] = depth;
        }
        mass = float_from_bits(fold_lanes<Plus, LANES_OF_BLOCK>(bits_of(mass), lane));
        if (writes) summary[blocks + block] = mass;
        if (detail == MASSES) continue;

        // Few programs need the moment, so it has a loop of its own. The loop converts each depth to nats and
        // computes its weight again from that, which stops the compiler from keeping all the weights above in
        // registers.
        FOR_OWN_OCTETS FOR_EIGHT {
            float depth = octets[turn].logits[place] * 0.69314718f;
            moment += quick_power_of_two(depth * 1.44269504f) * depth;
        }
        moment = float_from_bits(fold_lanes<Plus, LANES_OF_BLOCK>(bits_of(moment), lane));
        if (writes) summary[2u * blocks + block] = moment;
    }
}
