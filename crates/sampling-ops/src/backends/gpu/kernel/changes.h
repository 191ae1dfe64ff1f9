// Changes, which are what an op does to each logit by itself. A wide row is never rewritten. It keeps its changes
// as a chain, and applies them to each octet that it loads.

// The kinds of change. ONLY_INFINITE gives the whole row to its tokens at +infinity. The last two kinds are cuts,
// which keep a range of ranks by logit or by how typical a token is.
enum { NO_CHANGE, MASK, EDITS, ONLY_INFINITE, AFFINE, CUBIC, PEAK, KEEP_RANKS, KEEP_TYPICAL_RANKS };

struct Change {
    u32 kind;
    // A cut keeps the ranks from `low` to `high`. A mask or an edit has in `low` the place of its arguments among
    // the launch's words.
    u64 low;
    u64 high;
    // The meanings of `a`, `b` and `c` depend on the kind. See `affine`, `cubic`, `peak` and `keep_ranks`.
    float a;
    float b;
    float c;
};

// A token and its logit.
struct Item {
    u32 id;
    float logit;
};

// An order of tokens. It is by logit, or with `is_typical` by how close a token's depth is to `mean_depth`.
struct Order {
    bool is_typical;
    float top;
    float mean_depth;
};

// Returns a token's rank in an order. A removed token gets 0, which is below every survivor. In the typical order
// the key is minus the distance from the mean depth, so the best possible key is 0.
FN u64 rank_in(Order order, Item item) {
    if (item.logit == GONE) return 0;
    if (!order.is_typical) return rank_of(item.logit, item.id);
    return rank_of(larger(-magnitude(item.logit - order.top - order.mean_depth), -LARGEST), item.id);
}

// Returns a logit below which no token reaches `rank`, so that blocks below it can stay closed. In the typical
// order the bound is lowered a little, to allow for rounding.
FN float lowest_logit(Order order, u64 rank) {
    if (!order.is_typical) return key_of_rank(rank);
    float rounding = 0.01f + 1e-6f * magnitude(order.top) - 1e-6f * key_of_rank(rank);
    return larger(order.top + (order.mean_depth + key_of_rank(rank) - rounding), -LARGEST);
}

FN Change change_of(u32 kind, float a, float b, float c) {
    Change change = {kind, 0, 0, a, b, c};
    return change;
}

FN Change no_change() { return change_of(NO_CHANGE, 0.0f, 0.0f, 0.0f); }

// Makes the change (logit - shift) / divisor - offset. It never reverses two logits, so it can be applied to the
// blocks' maxima without opening the blocks.
FN Change affine(float shift, float divisor, float offset) { return change_of(AFFINE, shift, divisor, offset); }
FN float by_affine(Change change, float logit) {
    return logit == GONE ? logit : kept_finite((logit - change.a) / change.b - change.c);
}

// Makes the change of smoothing, which is `cubic` in `program/op.rs`.
FN Change cubic(float top, float factor, float curve) { return change_of(CUBIC, top, factor, curve); }
FN float by_cubic(Change change, float logit) {
    float top = change.a, factor = change.b, curve = change.c, depth = larger(logit - top, -1e12f);
    float shape = depth * depth * (depth * ((curve - 1.0f) * 0.5f) + (curve - 3.0f) * 0.5f);
    return kept_finite(shape * factor + top);
}

// Makes the change of adaptive-p, which is `peak` in `program/op.rs`. The new logit is highest for a token whose
// probability is `target`.
FN Change peak(float top, float mass, float target) { return change_of(PEAK, top, mass, target); }
FN float by_peak(Change change, float logit) {
    float distance = magnitude(weight_of(logit, change.a) / change.b - change.c) / 0.3f;
    return 5.0f - 10.0f * distance * distance / (1.0f + distance);
}

// Makes a cut that keeps the tokens whose ranks in `order` are from `low` to `high`, both included.
FN Change keep_ranks(Order order, u64 low, u64 high) {
    Change change = {order.is_typical ? (u32)KEEP_TYPICAL_RANKS : (u32)KEEP_RANKS, low, high, order.top, order.mean_depth, 0.0f};
    return change;
}

FN bool is_cut(u32 kind) { return kind == KEEP_RANKS || kind == KEEP_TYPICAL_RANKS; }

// Returns the order that `keep_ranks` stored in a cut.
FN Order order_of(Change change) {
    Order order = {change.kind == KEEP_TYPICAL_RANKS, change.a, change.b};
    return order;
}

// Returns a token's logit after a change that is not a mask, an edit or affine.
FN float mapped(Change change, Item item) {
    if (item.logit == GONE) return GONE;
    if (change.kind == ONLY_INFINITE) return item.logit == INFINITE ? 0.0f : GONE;
    if (change.kind == CUBIC) return by_cubic(change, item.logit);
    if (change.kind == PEAK) return by_peak(change, item.logit);
    u64 rank = rank_in(order_of(change), item);
    return rank >= change.low && rank <= change.high ? item.logit : GONE;
}

// Packs a change into CHANGE_WORDS words of shared memory. `stored_change` is its inverse.
FN void store_change(SHARED u32 *words, Change change) {
    words[0] = change.kind;
    words[1] = (u32)change.low;
    words[2] = (u32)(change.low >> 32);
    words[3] = (u32)change.high;
    words[4] = (u32)(change.high >> 32);
    words[5] = bits_of(change.a);
    words[6] = bits_of(change.b);
    words[7] = bits_of(change.c);
}

FN Change stored_change(SHARED const u32 *words) {
    Change change = {words[0], (u64)words[2] << 32 | words[1], (u64)words[4] << 32 | words[3],
                     float_from_bits(words[5]), float_from_bits(words[6]), float_from_bits(words[7])};
    return change;
}

// Returns the octet after the links of the chain from `from` up to `to`. `first` is the octet's first token, and
// must be in the vocabulary.
OUTLINED Octet changed(Octet octet, u32 first, SHARED const Shared *shared, GLOBAL const u32 *words, u32 from, u32 to) {
    ROLLED for (u32 link = from; link < to; link++) {
        Change change = stored_change(shared->changes[link]);
        if (change.kind == MASK) {
            mask_octet(octet, first, words + change.low);
        } else if (change.kind == EDITS) {
            edit_octet(octet, first, words + change.low);
        } else if (change.kind == AFFINE) {
            FOR_EIGHT octet.logits[place] = by_affine(change, octet.logits[place]);
        } else {
            ROLLED for (u32 id = first; id < first + OCTET; id++) {
                Item item = {id, octet.logits[0]};
                rotate(octet, mapped(change, item));
            }
        }
    }
    return octet;
}
