// Bitmasks and edits, which apply in registers, so that no row is ever copied.
// `first` is the octet's first token, and is in the vocabulary.

// The arguments of an edit, as in `encode.rs`. Its tokens ascend, and an index says where those of
// each bucket of 2^BUCKET_BITS ids start.
enum { DIVISOR, FACTOR, CAN_BAN, BUCKET_BITS, BUCKET_STARTS };

FN void mask_octet(THREAD Octet &octet, u32 first, GLOBAL const u32 *bitmask) {
    u32 bits = bitmask[first / 32u] >> first % 32u;
    FOR_EIGHT octet.logits[place] = (bits >> place & 1u) != 0u ? octet.logits[place] : GONE;
}

FN float edited(float logit, float amount, GLOBAL const u32 *edits) {
    // Otherwise an amount of -inf is only a very large penalty.
    if (edits[CAN_BAN] != 0u && amount == GONE) return GONE;
    if (logit == INFINITE || logit == GONE) return logit;
    float factor = float_from_bits(edits[logit > 0.0f ? DIVISOR : FACTOR]);
    return kept_finite(kept_finite(logit > 0.0f ? logit / factor : logit * factor) + amount);
}

FN void edit_octet(THREAD Octet &octet, u32 first, GLOBAL const u32 *edits) {
    GLOBAL const u32 *bucket = edits + BUCKET_STARTS + (first >> edits[BUCKET_BITS]);
    // These count words from `edits`. Each token is followed by its amount.
    u32 at = bucket[0], end = bucket[1];
    ROLLED for (u32 high = end; at < high;) {
        u32 middle = at + (high - at) / 4u * 2u;
        if (edits[middle] < first) at = middle + 2u;
        else high = middle;
    }
    ROLLED for (; at < end && edits[at] < first + OCTET; at += 2u) {
        u32 own = edits[at] - first;
        float logit = edited(pick(octet, own), float_from_bits(edits[at + 1u]), edits);
        FOR_EIGHT octet.logits[place] = place == own ? logit : octet.logits[place];
    }
}
