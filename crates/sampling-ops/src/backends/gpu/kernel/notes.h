// The notes on a row's blocks. The first launch takes them for each view, and `rescan.h` takes them again once a
// row has changed.
//
// A warp reads one tile of four blocks at a time. Eight lanes share a block, and each lane has four octets of it.
// So a block's sums are always taken in the same order, however the row is aligned, and whichever blocks share its
// tile.

// How much the notes tell, as in `Detail` of `view.rs`. Each detail up to SPREADS includes those before it.
enum {
    NOTHING,
    // A bound on each block's logits, which is its maximum until a cut removes tokens.
    MAXIMA,
    // A bound on each block's mass, which is all that a draw needs.
    MASS_BOUNDS,
    MASSES,
    // Each block's moment and its number of survivors.
    MOMENTS,
    // The sums of each block's depths and of their squares.
    SPREADS,
    // The plain sum of each block, for a row of a draft's probabilities.
    SUMS
};

// A list's sums come from its entries, which must be sorted for that, so that they are always added in the same order.
// So a list that is sorted meets every op's needs, and one that is not meets those of a draw.
enum { UNSORTED = MASS_BOUNDS, SORTED = SPREADS };

// The kinds of note. The notes of a row are all the blocks' maxima, then all their masses, and so on, as far as the
// detail asks. Depths and weights are taken against the block's own maximum. A moment is the sum of weight times
// depth.
enum { MAXIMUM, MASS, MOMENT, SURVIVORS, DEPTHS, SQUARED_DEPTHS, NOTE_KINDS };

// Returns how many kinds of note a row of logits has at this detail.
FN u32 kinds_of_note(u32 detail) { return detail == MAXIMA ? 1u : detail == MASSES ? 2u : detail == MOMENTS ? 4u : (u32)NOTE_KINDS; }

// SHARE is the number of octets that a lane reads of its block, and STRIDE is the distance between them in tokens.
enum { SHARE = 4, LANES_OF_BLOCK = BLOCK / OCTET / SHARE, STRIDE = LANES_OF_BLOCK * OCTET, BLOCKS_OF_TILE = LANES / LANES_OF_BLOCK };

#define FOR_OWN_OCTETS UNROLLED for (u32 turn = 0; turn < SHARE; turn++)

// Returns the first token of a lane's share of a block.
FN u32 first_of_share(u32 block, u32 lane) { return block * BLOCK + lane % LANES_OF_BLOCK * OCTET; }

// Where a lane's block has its notes.
struct Page {
    // The block's maximum. Each further note is `blocks` floats after the one before it.
    GLOBAL float *notes;
    u32 blocks;
    u32 lane;
    // One lane of each block writes, unless the tile has fewer than four blocks.
    bool writes;
};

// Adds up the shares of a block's eight lanes, and writes the sum as a note. The whole warp must call it.
FN void note_sum(Page page, u32 kind, float share) {
    float sum = float_from_bits(fold_lanes<Plus, LANES_OF_BLOCK>(bits_of(share), page.lane));
    if (page.writes) page.notes[kind * page.blocks] = sum;
}

// Takes the notes on a tile, of which `octets` is this lane's share, and returns the maximum of the lane's block.
// The sums are taken after a division by `temperature`, and the maximum before it. With `has_nan`, the maximum is NaN.
// The whole warp must call it, and the octets are overwritten.
FN float take_notes(THREAD Octet *octets, Page page, u32 detail, float temperature, bool has_nan) {
    float top = GONE;
    FOR_OWN_OCTETS top = larger(top, highest_of(octets[turn]));
    top = from_ordered(fold_lanes<Larger, LANES_OF_BLOCK>(has_nan ? NONE : ordered(top), page.lane));
    if (page.writes) page.notes[MAXIMUM] = top;
    if (detail == MAXIMA) return top;

    float bits_per_logit = BITS_PER_NAT / temperature;
    if (detail >= MOMENTS) {
        float survivors = 0.0f;
        FOR_OWN_OCTETS FOR_EIGHT survivors += octets[turn].logits[place] != GONE ? 1.0f : 0.0f;
        note_sum(page, SURVIVORS, survivors);
    }
    if (detail == SPREADS) {
        float depths = 0.0f, squares = 0.0f;
        FOR_OWN_OCTETS FOR_EIGHT {
            float logit = octets[turn].logits[place], depth = logit != GONE ? logit - top : 0.0f;
            depths += depth;
            squares = fused(depth, depth, squares);
        }
        note_sum(page, DEPTHS, depths / temperature);
        note_sum(page, SQUARED_DEPTHS, squares / temperature / temperature);
    }

    // From here on, the octets hold depths in bits. The clamp also turns the NaNs of an empty block into a number.
    float mass = 0.0f;
    FOR_OWN_OCTETS FOR_EIGHT {
        float depth = larger(depth_of(octets[turn].logits[place], top) * bits_per_logit, -300.0f);
        mass += quick_power_of_two(depth);
        octets[turn].logits[place] = depth;
    }
    note_sum(page, MASS, mass);
    if (detail == MASSES) return top;

    // Few programs need the moment, so it has a loop of its own. The loop converts each depth to nats and computes
    // its weight again from that, which stops the compiler from keeping all the weights above in registers.
    float moment = 0.0f;
    FOR_OWN_OCTETS FOR_EIGHT {
        float depth = octets[turn].logits[place] * NATS_PER_BIT;
        moment += quick_power_of_two(depth * BITS_PER_NAT) * depth;
    }
    note_sum(page, MOMENT, moment);
    return top;
}
