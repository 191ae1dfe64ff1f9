// Bitmasks and edits. They are applied to an octet in registers, so that no row is ever copied. In each function,
// `first` is the octet's first token, and must be in the vocabulary.

// The arguments of an edit op, as `encode/mod.rs` writes them. After these words comes an index, and then pairs of a
// token and its amount, in ascending order of token. The index says where the pairs of each bucket of 2^BUCKET_BITS
// ids start, so that an octet searches only its own bucket.
enum { DIVISOR, FACTOR, CAN_BAN, BUCKET_BITS, BUCKET_STARTS };

// Removes the octet's tokens whose bits are clear in `bitmask`.
FN void mask_octet(THREAD Octet &octet, u32 first, GLOBAL const u32 *bitmask) {
    u32 bits = bitmask[first / 32u] >> first % 32u;
    FOR_EIGHT octet.logits[place] = (bits >> place & 1u) != 0u ? octet.logits[place] : GONE;
}

// Returns one logit after an edit. A positive logit is divided by DIVISOR, any other is multiplied by FACTOR, and
// then `amount` is added. An infinite logit changes only by a ban.
FN float edited(float logit, float amount, GLOBAL const u32 *edits) {
    // An amount of -infinity bans the token only in an edit that can ban. In any other it is a very large penalty.
    if (edits[CAN_BAN] != 0u && amount == GONE) return GONE;
    if (logit == INFINITE || logit == GONE) return logit;
    float factor = float_from_bits(edits[logit > 0.0f ? DIVISOR : FACTOR]);
    return kept_finite(kept_finite(logit > 0.0f ? logit / factor : logit * factor) + amount);
}

// Applies an edit to those of the octet's tokens that it lists.
FN void edit_octet(THREAD Octet &octet, u32 first, GLOBAL const u32 *edits) {
    GLOBAL const u32 *bucket = edits + BUCKET_STARTS + (first >> edits[BUCKET_BITS]);
    // `at` and `end` count words from `edits`, and each pair takes two. The first loop bisects the bucket for the
    // first pair whose token is at least `first`.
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
