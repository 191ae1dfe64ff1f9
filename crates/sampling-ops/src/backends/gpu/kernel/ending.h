// The ending of a wide row, which `state.h` describes: applying it to logits, and carrying bounds back across it.

// The rank below every survivor's, at which an ending's cut keeps them all.
#define LOWEST_RANK last_rank_with(-LARGEST)

FN Ending no_ending() {
    Ending ending = {0.0f, 1.0f, 1.0f, 0.0f, LOWEST_RANK, NO_RANK};
    return ending;
}

// Metal cannot copy a struct between address spaces, so these two copy an ending field by field.
FN Ending stored_ending(SHARED const Ending *stored) {
    Ending ending = {stored->shift, stored->divisor, stored->reciprocal, stored->offset, stored->low, stored->high};
    return ending;
}

FN void store_ending(SHARED Ending *stored, Ending ending) {
    stored->shift = ending.shift;
    stored->divisor = ending.divisor;
    stored->reciprocal = ending.reciprocal;
    stored->offset = ending.offset;
    stored->low = ending.low;
    stored->high = ending.high;
}

FN bool divides(Ending ending) { return (ending.shift != 0.0f) | (ending.divisor != 1.0f) | (ending.offset != 0.0f); }
FN bool cuts(Ending ending) { return (ending.low != LOWEST_RANK) | (ending.high != NO_RANK); }

// Whether an ending can have this divisor, which must suit `quotient`.
FN bool is_moderate(float divisor) { return (divisor > 1e-18f) & (divisor < 1e18f); }

// Returns a logit after the ending's division, as `by_affine` would.
FN float divided(Ending ending, float logit) {
    float result = kept_finite(quotient(logit - ending.shift, ending.divisor, ending.reciprocal) - ending.offset);
    return magnitude(logit) == INFINITE ? logit : result;
}

// Returns a token's logit after the ending's cut.
FN float after_cut(Ending ending, u32 id, float logit) { return is_between(rank_of(logit, id), ending.low, ending.high) ? logit : GONE; }

// Applies an ending to the octet that starts at token `first`.
FN void end_octet(THREAD Octet &octet, u32 first, Ending ending) {
    if (divides(ending)) FOR_EIGHT octet.logits[place] = divided(ending, octet.logits[place]);
    if (cuts(ending)) FOR_EIGHT octet.logits[place] = after_cut(ending, first + place, octet.logits[place]);
}

// Returns what an ending makes of a block's noted maximum, or GONE if it removes every token that is so low.
FN float maximum_after(Ending ending, float maximum) {
    float logit = divided(ending, maximum);
    return logit >= key_of_rank(ending.low) ? logit : GONE;
}

// The logits from `floor` up to `ceiling`. A ceiling of INFINITE sets no bound.
struct Span {
    float floor;
    float ceiling;
};

FN Span from_floor(float floor) {
    Span span = {floor, INFINITE};
    return span;
}

// Returns a margin around a float that covers several roundings of it, and the flushing of subnormal numbers.
FN float rounding_of(float x) { return 1e-6f * magnitude(x) + 1e-37f; }

// Returns a span that holds every noted logit which the ending takes into `span`. Its floor is finite, and its ceiling
// is above all those logits.
FN Span before_ending(Ending ending, Span span) {
    float shift = ending.shift, divisor = ending.divisor, offset = ending.offset;
    float least = smaller(larger(span.floor, key_of_rank(ending.low)), LARGEST), margin = rounding_of(offset) * divisor + rounding_of(shift);
    float floor = kept_finite((least + offset) * divisor + shift) - (rounding_of(least) * divisor + margin);
    float ceiling = (span.ceiling + offset) * divisor + shift + (rounding_of(span.ceiling) * divisor + margin);
    // Many logits saturate to the same end of the range, so a bound that is near an end says nothing of them.
    bool has_ceiling = (magnitude(span.ceiling) < 1e30f) & (magnitude((span.ceiling + offset) * divisor) < 1e30f);
    Span before = {least > -LARGEST ? larger(floor, -LARGEST) : -LARGEST, has_ceiling ? ceiling : INFINITE};
    return before;
}
