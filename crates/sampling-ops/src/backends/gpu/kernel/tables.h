// A filter's tables, which are the caller's tensors with an entry for each token. `program/filter.rs` defines their
// rules.

// A table is named by three words, which are an address and a dtype as at the start of a view. In an edit, the rule
// and its three values follow.
enum { TABLE_WORDS = DTYPE + 1, RULE = TABLE_WORDS, RULE_VALUES, TABLE_EDIT_WORDS = RULE_VALUES + 3 };

// The rules, numbered as in `edit_words` of `encode/filter.rs`.
enum { ALLOW, BAN, BIAS, REPETITION, FAVOUR, COUNTS, REPEATS, GROW };

// Returns entry number `at` of a table as a float, which holds every token id exactly. An i64 that is negative or
// has over 32 bits gives LARGEST, which is no token's id.
FN float entry_of(Memory memory, GLOBAL const u32 *table, u32 at) {
    u32 dtype = table[DTYPE];
    if (dtype == BITS) return (float)(((GLOBAL const u32 *)memory.scratch)[table[ADDRESS_LOW] + at / 32u] >> at % 32u & 1u);
    GLOBAL const u8 *start = locate(memory.tensors, address_in(table));
    if (dtype == U8) return (float)start[at];
    if (dtype == BF16) return float_from_bits((u32)((GLOBAL const u16 *)start)[at] << 16);
    if (dtype == F16) return float_from_half(((GLOBAL const u16 *)start)[at]);
    GLOBAL const u32 *words = (GLOBAL const u32 *)start;
    if (dtype == I64) return words[2u * at + 1u] != 0u ? LARGEST : (float)words[2u * at];
    return dtype == F32 ? float_from_bits(words[at]) : (float)words[at];
}

// Returns the token that entry number `at` of a list of ids names, or NONE if it is outside the vocabulary.
FN u32 token_in(Memory memory, GLOBAL const u32 *ids, u32 at, u32 vocab_size) {
    float id = entry_of(memory, ids, at);
    return id < (float)vocab_size ? (u32)id : NONE;
}

// Returns the logit of a surviving token after an edit by a table. Only a removal changes +infinity.
FN float by_table(Memory memory, GLOBAL const u32 *edit, u32 id, float logit) {
    float entry = entry_of(memory, edit, id);
    u32 rule = edit[RULE];
    if (entry == 0.0f) return rule == ALLOW ? GONE : logit;
    if (rule == BAN || entry == GONE) return GONE;
    if (rule == ALLOW || logit == INFINITE) return logit;

    GLOBAL const float *values = (GLOBAL const float *)edit + RULE_VALUES;
    if (rule == BIAS) return kept_finite(logit + entry);
    if (rule == COUNTS) return kept_finite(logit - (values[0] * entry + values[1]));
    if (rule == GROW) return kept_finite(logit + magnitude(logit) * (values[0] - 1.0f));
    if (rule == REPEATS) {
        float excess = entry - values[2];
        if (excess < 0.0f) return logit;
        float growth = excess == 0.0f ? 1.0f : exp_of(excess * log_of(values[1]));
        return kept_finite(logit - kept_finite(values[0] * kept_finite(growth)));
    }
    // Metal reads a subnormal divisor as 0, so a logit of 0 is never divided.
    bool divides = rule == REPETITION ? logit > 0.0f : logit < 0.0f;
    return kept_finite(divides ? logit / values[0] : logit * values[0]);
}

// Applies an edit by a table to an octet, whose first token is `first`. No entry is read for a token that is GONE,
// as those past the vocabulary are.
FN void edit_octet_by_table(THREAD Octet &octet, u32 first, Memory memory, GLOBAL const u32 *edit) {
    ROLLED for (u32 id = first; id < first + OCTET; id++) {
        float logit = octet.logits[0];
        rotate(octet, logit == GONE ? GONE : by_table(memory, edit, id, logit));
    }
}
