// Changes, which are what an op does to each logit by itself. A wide row is never rewritten. It keeps its changes
// as a chain, and applies them to each octet that it loads.

// The kinds of change.
enum {
    NO_CHANGE, MASK, EDITS, AFFINE, CUBIC, PEAK, GUIDE, GREEN_BIAS, REPLACE,
    // WITHOUT_NAN removes the tokens that are NaN, and REPAIR makes every logit finite. Each can turn any block's
    // maximum into a number.
    WITHOUT_NAN, REPAIR,
    // From here on, a change can remove tokens from a list. ONLY_INFINITE gives the whole row to its tokens at
    // +infinity.
    ONLY_INFINITE, TABLE, KEEP_IDS,
    // The cuts keep a range of ranks, by logit or by how typical a token is.
    KEEP_RANKS, KEEP_TYPICAL_RANKS
};

struct Change {
    u32 kind;
    // A cut keeps the ranks from `low` to `high`. A mask, an edit or a table has in `low` the place of its arguments
    // among the launch's words. For any other kind, the function that makes it shows what these two hold.
    u64 low;
    u64 high;
    // The meanings of `a`, `b` and `c` depend on the kind. The function that makes each kind explains them.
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

// Returns the key of a logit in an order. In the typical order it is minus the distance from the mean depth, so the best
// possible key is 0.
FN float key_in(Order order, float logit) {
    float typical_key = larger(-magnitude(depth_of(logit, order.top) - order.mean_depth), -LARGEST);
    return order.is_typical ? typical_key : logit;
}

// Returns a token's rank in an order. A removed token gets 0, which is below every survivor.
FN u64 rank_in(Order order, Item item) {
    u64 rank = rank_of(key_in(order, item.logit), item.id);
    return item.logit != GONE ? rank : 0;
}

FN bool is_between(u64 rank, u64 low, u64 high) { return (rank >= low) & (rank <= high); }

// Returns a logit below which no token reaches `rank`, so that blocks below it can stay closed. In the typical
// order the bound is lowered a little, to allow for rounding.
FN float lowest_logit(Order order, u64 rank) {
    float key = key_of_rank(rank), rounding = 0.01f + 1e-6f * magnitude(order.top) - 1e-6f * key;
    float typical_logit = larger(order.top + (order.mean_depth + key - rounding), -LARGEST);
    return order.is_typical ? typical_logit : key;
}

FN Change change_of(u32 kind, float a, float b, float c) {
    Change change = {kind, 0, 0, a, b, c};
    return change;
}

FN Change no_change() { return change_of(NO_CHANGE, 0.0f, 0.0f, 0.0f); }

// Makes the change (logit - shift) / divisor - offset.
FN Change affine(float shift, float divisor, float offset) { return change_of(AFFINE, shift, divisor, offset); }
FN float by_affine(Change change, float logit) {
    return magnitude(logit) == INFINITE ? logit : kept_finite((logit - change.a) / change.b - change.c);
}

// Makes the change of smoothing, which is `cubic` in `program/op.rs`.
FN Change cubic(float top, float factor, float curve) { return change_of(CUBIC, top, factor, curve); }
FN float by_cubic(Change change, float logit) {
    float top = change.a, factor = change.b, curve = change.c, depth = larger(logit - top, -1e12f);
    float shape = depth * depth * (depth * ((curve - 1.0f) * 0.5f) + (curve - 3.0f) * 0.5f);
    return kept_finite(shape * factor + kept_finite(top));
}

// Makes the change of adaptive-p, which is `peak` in `program/op.rs`. The new logit is highest for a token whose
// probability is `target`.
FN Change peak(float top, float mass, float target) { return change_of(PEAK, top, mass, target); }
FN float by_peak(Change change, float logit) {
    float distance = magnitude(weight_of(logit, change.a) / change.b - change.c) / 0.3f;
    return 5.0f - 10.0f * distance * distance / (1.0f + distance);
}

// Makes the change of guidance, for a row of logprobs. `view` is the place of the second row's view, and `top` and
// `log_mass` are that row's.
FN Change guide(u32 view, float top, float log_mass, float scale) {
    Change change = {GUIDE, view, 0, top, log_mass, scale};
    return change;
}
// Returns a logprob after guidance, where `second` is the token's logit in the second row.
FN float by_guide(Change change, float logprob, float second) {
    float unconditional = kept_finite((second == INFINITE ? 0.0f : second - change.a) - change.b);
    // The second row gives no logprob to a token that it has removed, or that is finite beside a +infinity.
    bool stays = (logprob == GONE) | (second == GONE) | ((change.a == INFINITE) & (second != INFINITE));
    return stays ? logprob : kept_finite(unconditional + change.c * (logprob - unconditional));
}

// Makes the change that adds `bias` to the tokens of the bitmask at `words[bitmask]`.
FN Change favour(u32 bitmask, float bias) {
    Change change = {GREEN_BIAS, bitmask, 0, bias, 0.0f, 0.0f};
    return change;
}
FN float by_favour(Change change, float logit, u32 bit) { return logit == GONE ? GONE : kept_finite(logit + (bit != 0u ? change.a : 0.0f)); }

// Makes the change that gives each survivor its logit from a whole row at `scratch[place]`.
FN Change replacement(u32 place) {
    Change change = {REPLACE, place, 0, 0.0f, 0.0f, 0.0f};
    return change;
}

// Makes the change that turns NaN into 0, and an infinity into the nearest finite number. With `is_all_nan`, every
// logit counts as NaN.
FN Change repair(u32 vocab_size, bool is_all_nan) {
    Change change = {REPAIR, vocab_size, is_all_nan, 0.0f, 0.0f, 0.0f};
    return change;
}
FN float by_repair(Change change, Item item) {
    return item.id >= change.low ? GONE : repaired(change.high != 0 ? 0.0f : item.logit);
}

// Makes the change that keeps the tokens whose ids are in either of two ranges. A range includes its start, and not
// its end.
FN Change keep_ids(u32 start, u32 end, u32 other_start, u32 other_end) {
    Change change = {KEEP_IDS, (u64)end << 32 | start, (u64)other_end << 32 | other_start, 0.0f, 0.0f, 0.0f};
    return change;
}
FN bool is_in_range(u64 range, u32 id) { return id >= (u32)range && id < (u32)(range >> 32); }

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

// Returns one token's logit after a change.
FN float mapped(Change change, Item item, Memory memory) {
    if (change.kind == EDITS) return edit_token(item.id, item.logit, memory.words + change.low);
    if (change.kind == AFFINE) return by_affine(change, item.logit);
    if (change.kind == KEEP_RANKS) return is_between(rank_of(item.logit, item.id), change.low, change.high) ? item.logit : GONE;
    if (change.kind == REPAIR) return by_repair(change, item);
    if (change.kind == WITHOUT_NAN) return is_nan_bits(item.logit) ? GONE : item.logit;
    if (change.kind == KEEP_IDS) return is_in_range(change.low, item.id) || is_in_range(change.high, item.id) ? item.logit : GONE;
    if (FOR_FILTERS && item.logit == INFINITE && (change.kind == CUBIC || change.kind == PEAK)) return INFINITE;
    if (item.logit == GONE) return GONE;
    if (change.kind == GUIDE) return by_guide(change, item.logit, load_logit(source_of(memory, memory.words + change.low), item.id));
    if (change.kind == MASK) return (bits_from(memory.words + change.low, item.id) & 1u) != 0u ? item.logit : GONE;
    if (FOR_STEPS && change.kind == GREEN_BIAS) return by_favour(change, item.logit, bits_from(memory.words + change.low, item.id) & 1u);
    if (FOR_STEPS && change.kind == REPLACE) return memory.scratch[change.low + item.id];
    if (FOR_FILTERS && change.kind == TABLE) return by_table(memory, memory.words + change.low, item.id, item.logit);
    if (change.kind == ONLY_INFINITE) return item.logit == INFINITE ? 0.0f : GONE;
    if (change.kind == CUBIC) return by_cubic(change, item.logit);
    if (change.kind == PEAK) return by_peak(change, item.logit);
    return is_between(rank_in(order_of(change), item), change.low, change.high) ? item.logit : GONE;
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

// Returns a token's logit after the links of the chain from `from` up to `to`. The token must be in the vocabulary.
OUTLINED float changed_token(Item item, Chain chain, Memory memory, u32 from, u32 to) {
    ROLLED for (u32 link = from; link < to; link++) item.logit = mapped(stored_change(chain->links[link]), item, memory);
    return item.logit;
}

// Applies a change to each token of an octet. Where the caller has tested the change's kind, the compiler drops the
// other kinds and runs the eight tokens side by side.
FN void map_octet(THREAD Octet &octet, u32 first, Change change, Memory memory) {
    FOR_EIGHT {
        Item item = {first + place, octet.logits[place]};
        octet.logits[place] = mapped(change, item, memory);
    }
}

// Returns the octet after the first `links` links of the chain. `first` is the octet's first token, and must be in
// the vocabulary.
OUTLINED Octet changed(Octet octet, u32 first, Chain chain, Memory memory, u32 links) {
    ROLLED for (u32 link = 0; link < links; link++) {
        Change change = stored_change(chain->links[link]);
        if (change.kind == AFFINE && change.b == 1.0f) {
            FOR_EIGHT octet.logits[place] = by_affine(affine(change.a, 1.0f, change.c), octet.logits[place]);
        } else if (change.kind == AFFINE) {
            map_octet(octet, first, change, memory);
        } else if (change.kind == GUIDE) {
            Octet second = load_octet(source_of(memory, memory.words + change.low), first);
            FOR_EIGHT octet.logits[place] = by_guide(change, octet.logits[place], second.logits[place]);
        } else if (FOR_STEPS && change.kind == GREEN_BIAS) {
            u32 bits = bits_from(memory.words + change.low, first);
            FOR_EIGHT octet.logits[place] = by_favour(change, octet.logits[place], bits >> place & 1u);
        } else if (FOR_STEPS && change.kind == REPLACE) {
            // The row in the scratch ends with a whole octet, and has GONE for the removed tokens.
            FOR_EIGHT octet.logits[place] = memory.scratch[change.low + first + place];
        } else if (change.kind == REPAIR) {
            map_octet(octet, first, change, memory);
        } else if (change.kind == KEEP_IDS) {
            map_octet(octet, first, change, memory);
        } else if (change.kind == MASK) {
            mask_octet(octet, first, memory.words + change.low);
        } else if (change.kind == EDITS) {
            edit_octet(octet, first, memory.words + change.low);
        } else if (change.kind == KEEP_RANKS) {
            map_octet(octet, first, change, memory);
        } else if (change.kind == KEEP_TYPICAL_RANKS) {
            map_octet(octet, first, change, memory);
        } else if (change.kind == CUBIC) {
            map_octet(octet, first, change, memory);
        } else if (change.kind == PEAK) {
            map_octet(octet, first, change, memory);
        } else if (FOR_FILTERS && change.kind == TABLE) {
            edit_octet_by_table(octet, first, memory, memory.words + change.low);
        } else {
            // The rarer kinds take one token at a time, which keeps the code small.
            ROLLED for (u32 id = first; id < first + OCTET; id++) {
                Item item = {id, octet.logits[0]};
                rotate(octet, mapped(change, item, memory));
            }
        }
    }
    return octet;
}
