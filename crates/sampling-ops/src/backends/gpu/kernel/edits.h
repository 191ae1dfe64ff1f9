// Bitmasks and edits. They are applied to an octet in registers, so that no row is ever copied. In each function,
// `first` is the octet's first token, and must be in the vocabulary.

// The arguments of an edit op, as `encode/arguments.rs` writes them. After these words comes an index, and then pairs of a
// token and its amount, in ascending order of token. The index says where the pairs of each bucket of 2^BUCKET_BITS
// ids start, so that an octet searches only its own bucket.
enum { DIVISOR, FACTOR, CAN_BAN, CAN_RAISE, BUCKET_BITS, BUCKET_STARTS };

// Returns the bits of a bitmask from that of token `id` to the end of its word.
FN u32 bits_from(GLOBAL const u32 *bitmask, u32 id) { return bitmask[id / 32u] >> id % 32u; }

// Turns NaN into 0, and an infinity into the nearest finite number.
FN float repaired(float logit) { return is_nan_bits(logit) ? 0.0f : kept_finite(logit); }

// Removes the octet's tokens whose bits are clear in `bitmask`.
FN void mask_octet(THREAD Octet &octet, u32 first, GLOBAL const u32 *bitmask) {
    u32 bits = bits_from(bitmask, first);
    FOR_EIGHT octet.logits[place] = (bits >> place & 1u) != 0u ? octet.logits[place] : GONE;
}

// Returns one logit after an edit. A positive logit is divided by DIVISOR, any other is multiplied by FACTOR, and
// then `amount` is added. An infinite logit changes only by a ban.
FN float edited(float logit, float amount, GLOBAL const u32 *edits) {
    float divisor = float_from_bits(edits[DIVISOR]), factor = float_from_bits(edits[FACTOR]);
    // An amount of -infinity bans the token only in an edit that can ban. In any other it is a very large penalty.
    bool is_banned = (edits[CAN_BAN] != 0u) & (amount == GONE), divides = (logit > 0.0f) & (logit != INFINITE);
    float divided = (divides ? logit : 1.0f) / divisor;
    float changed = kept_finite(kept_finite(divides ? divided : logit * factor) + amount);
    return is_banned ? GONE : magnitude(logit) == INFINITE ? logit : changed;
}

// A run of an edit's pairs. `at` and `end` count words from the edit's start, and each pair takes two.
struct Pairs {
    u32 at;
    u32 end;
};

// Returns the pairs of the bucket of token `id`, from the first whose token is at least `id`.
FN Pairs pairs_from(u32 id, GLOBAL const u32 *edits) {
    GLOBAL const u32 *bucket = edits + BUCKET_STARTS + (id >> edits[BUCKET_BITS]);
    Pairs pairs = {bucket[0], bucket[1]};
    ROLLED for (u32 high = pairs.end; pairs.at < high;) {
        u32 middle = pairs.at + (high - pairs.at) / 4u * 2u;
        if (edits[middle] < id) pairs.at = middle + 2u;
        else high = middle;
    }
    return pairs;
}

// Returns one token's logit after an edit, which may not list the token.
FN float edit_token(u32 id, float logit, GLOBAL const u32 *edits) {
    Pairs pairs = pairs_from(id, edits);
    bool is_listed = pairs.at < pairs.end && edits[pairs.at] == id;
    return is_listed ? edited(logit, float_from_bits(edits[pairs.at + 1u]), edits) : logit;
}

// Applies an edit to those of the octet's tokens that it lists.
FN void edit_octet(THREAD Octet &octet, u32 first, GLOBAL const u32 *edits) {
    ROLLED for (Pairs pairs = pairs_from(first, edits); pairs.at < pairs.end && edits[pairs.at] < first + OCTET; pairs.at += 2u) {
        u32 own = edits[pairs.at] - first;
        float logit = edited(pick(octet, own), float_from_bits(edits[pairs.at + 1u]), edits);
        FOR_EIGHT octet.logits[place] = place == own ? logit : octet.logits[place];
    }
}
