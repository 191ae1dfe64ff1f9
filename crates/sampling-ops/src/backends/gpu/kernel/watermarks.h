// The watermarks that are more than a change to each logit: SynthID's tournament, and the keyed draw. `noise/` defines
// their hashes and their noise.

// The arguments of a tournament: the place in the scratch of a float for each survivor, the number of bits in the
// table, the hash of the context, and the number of keys. The keys follow, and then the table. A hash or a key takes
// two words, the low one first.
enum { PLAYERS, TABLE_SIZE, CONTEXT_HASH, KEY_COUNT = CONTEXT_HASH + 2, KEYS };

FN u64 pair_in(GLOBAL const u32 *words) { return (u64)words[1] << 32 | words[0]; }
FN u64 hashed(u64 hash, u64 value) { return (hash + value) * 6364136223846793005u + 1u; }

// Returns the remainder of a signed hash, which is never negative. Few tables need this slow division.
OUTLINED u32 place_in_table(u64 hash, u32 size) {
    bool is_negative = hash >> 63 != 0;
    u32 remainder = (u32)((is_negative ? 0 - hash : hash) % size);
    return is_negative && remainder != 0u ? size - remainder : remainder;
}

// A player is a survivor's logprob, which is at most 0. Its sign bit is therefore free, and is clear if the token won
// the latest round. A logprob of HOPELESS stands for a probability of 0, which is what the CPU kernel's numbers
// underflow to: an f32 weight below FIRST_UNDERFLOW at the start, or an f64 one below LAST_UNDERFLOW at the end.
#define HOPELESS -1000.0f
#define FIRST_UNDERFLOW -103.97f
#define LAST_UNDERFLOW -745.0f

// What a round adds to the logprobs of its winners and of its losers.
struct Gains {
    float winner;
    float loser;
};

FN float logprob_of_player(float player, Gains gains) {
    float logprob = (bits_of(player) >> 31 == 0u ? gains.winner : gains.loser) - magnitude(player);
    return magnitude(player) == INFINITE ? GONE : smaller(larger(logprob, HOPELESS), 0.0f);
}

FN GLOBAL const u32 *table_of(GLOBAL const u32 *arguments) { return arguments + KEYS + 2u * arguments[KEY_COUNT]; }

// Whether a table of `size` bits is copied into the list, which a wide row does not use. Shared memory serves scattered
// loads several times faster than the cache does.
FN bool has_shared_table(Row row, u32 size) { return !is_list(row) && size % 64u == 0u && size <= 64u * LIST_CAPACITY; }

// Returns a bit for each of eight players that wins the round of `key`. They are every THREADS-th from `first` on.
FN u32 winners_among(Row row, GLOBAL const u32 *arguments, u64 key, u32 first) {
    u64 context_hash = pair_in(arguments + CONTEXT_HASH);
    u32 size = arguments[TABLE_SIZE], ids[OCTET], entries[OCTET], winners = 0;
    FOR_EIGHT ids[place] = first + place * THREADS;
    if (is_list(row)) FOR_EIGHT ids[place] = id_of_rank(row.group.shared->list[ids[place] % LIST_CAPACITY]);
    if ((size & (size - 1u)) == 0u) FOR_EIGHT entries[place] = (u32)hashed(hashed(context_hash, ids[place]), key) & (size - 1u);
    else FOR_EIGHT entries[place] = place_in_table(hashed(hashed(context_hash, ids[place]), key), size);
    if (has_shared_table(row, size)) FOR_EIGHT winners |= ((u32)(row.group.shared->list[entries[place] / 64u] >> entries[place] % 64u) & 1u) << place;
    else FOR_EIGHT winners |= (bits_from(table_of(arguments), entries[place]) & 1u) << place;
    return winners;
}

// Plays one round among `count` players, after giving them their `gains` from the round before. It returns the gains of
// this round. Each thread keeps to every THREADS-th player, and takes eight at a time.
//
// A token's probability is multiplied by its bit plus the share of all the losers. That share can be far too small for
// a float, so it is summed against the best loser's logprob.
OUTLINED Gains play_round(Row row, GLOBAL const u32 *arguments, u32 round, u32 count, Gains gains) {
    GLOBAL float *players = memory_of(row).scratch + arguments[PLAYERS];
    u64 key = pair_in(arguments + KEYS + 2u * round);
    float winners = 0.0f, losers = 0.0f, best_loser = HOPELESS;
    ROLLED for (u32 first = row.group.index; first < count; first += OCTET * THREADS) {
        Octet logprobs;
        FOR_EIGHT logprobs.logits[place] = first + place * THREADS < count ? players[first + place * THREADS] : GONE;
        u32 wins = winners_among(row, arguments, key, first);
        float best = best_loser;
        FOR_EIGHT {
            float logprob = logprobs.logits[place] = logprob_of_player(logprobs.logits[place], gains);
            u32 loses = ~wins >> place & 1u;
            if (first + place * THREADS < count) players[first + place * THREADS] = float_from_bits(bits_of(magnitude(logprob)) | loses << 31);
            best = larger(best, loses != 0u ? logprob : GONE);
        }
        losers *= quick_power_of_two((best_loser - best) * BITS_PER_NAT);
        best_loser = best;
        FOR_EIGHT {
            bool has_won = (wins >> place & 1u) != 0u;
            float weight = quick_power_of_two((logprobs.logits[place] - (has_won ? 0.0f : best)) * BITS_PER_NAT);
            winners += has_won ? weight : 0.0f;
            losers += has_won ? 0.0f : weight;
        }
    }
    float best = group_max(row.group, best_loser);
    Pair sums = group_sums(row.group, winners, losers * exp_of(best_loser - best));
    // Each round also brings the total back to 1, as its rounding would otherwise grow with every round.
    float log_total = log_of(sums.first + sums.second * exp_of(best)), log_share = best + log_of(sums.second) - log_total;
    Gains next = {log_one_plus(exp_of(log_share)) - log_total, log_share - log_total};
    return next;
}

// Returns the player that a token starts as.
FN float player_of(float logit, float top) { return ((logit == GONE) | (logit - top >= FIRST_UNDERFLOW)) ? logit - top : HOPELESS; }

// Plays a round for each key, and returns the change that is left to apply to the row. A list must be sorted, and gets
// its new logits here.
OUTLINED Change play_tournament(Row row, GLOBAL const u32 *arguments) {
    GLOBAL float *players = memory_of(row).scratch + arguments[PLAYERS];
    SHARED u64 *list = row.group.shared->list;
    bool is_wide = !is_list(row);
    u32 count = is_wide ? (vocab_size_of(row) + OCTET - 1u) / OCTET * OCTET : row->listed;
    float top = row->top;
    if (is_wide) {
        FOR_SHARE(row.group, count / OCTET) {
            Octet octet = octet_at(row, at * OCTET);
            FOR_EIGHT players[at * OCTET + place] = player_of(octet.logits[place], top);
        }
        u32 size = arguments[TABLE_SIZE];
        FOR_SHARE(row.group, has_shared_table(row, size) ? size / 64u : 0u) list[at] = pair_in(table_of(arguments) + 2u * at);
        BARRIER();
    } else {
        FOR_SHARE(row.group, count) players[at] = player_of(key_of_rank(list[at]), top);
    }
    Gains gains = {0.0f, 0.0f};
    ROLLED for (u32 round = 0; round < arguments[KEY_COUNT]; round++) gains = play_round(row, arguments, round, count, gains);

    ROLLED for (u32 first = row.group.index; first < count; first += OCTET * THREADS) {
        Octet last;
        FOR_EIGHT last.logits[place] = first + place * THREADS < count ? players[first + place * THREADS] : GONE;
        FOR_EIGHT {
            float logprob = logprob_of_player(last.logits[place], gains);
            if (first + place * THREADS < count) players[first + place * THREADS] = ((logprob == GONE) | (logprob >= LAST_UNDERFLOW)) ? logprob : -LARGEST;
        }
    }
    FOR_SHARE(row.group, is_wide ? 0u : count) list[at] = rank_of(players[at], id_of_rank(list[at]));
    // A list has only to find its new top, which any change does.
    return is_wide ? replacement(arguments[PLAYERS]) : affine(0.0f, 1.0f, 0.0f);
}

// The arguments of a keyed draw, which are all of Philox's input but the number of the token's quartet.
enum { KEYED_COUNTER, KEYED_KEY = KEYED_COUNTER + 3 };

// Returns the random words of four tokens, among which is token `id`.
FN uint4 keyed_words(GLOBAL const u32 *arguments, u32 id) {
    uint4 counter = {id / QUARTET, arguments[KEYED_COUNTER], arguments[KEYED_COUNTER + 1], arguments[KEYED_COUNTER + 2]};
    return philox(counter, arguments[KEYED_KEY], arguments[KEYED_KEY + 1]);
}

// Returns a token's depth plus its Gumbel noise, as a rank.
FN u64 keyed_entrant(Item item, float top, u32 word) {
    // The uniform number is the word's high 24 bits, plus 1, over 2^24 + 1. `part` is 2^-24.
    const float part = 5.9604644775390625e-8f;
    float nearly = (float)((word >> 8) + 1u) * part, uniform = fused(-nearly, part, nearly);
    return rank_of(item.logit - top - log_of(-log_of(uniform)), item.id);
}

// Returns the token with the highest logit plus keyed noise.
OUTLINED u32 draw_keyed(Row row, GLOBAL const u32 *arguments) {
    float top = row->top;
    u64 best = 0;
    if (is_list(row)) {
        FOR_SHARE(row.group, row->listed) {
            Item item = item_of(row.group.shared->list[at]);
            best = better(best, keyed_entrant(item, top, word_of(keyed_words(arguments, item.id), item.id % QUARTET)));
        }
        return id_of_rank(best_rank(row.group, best));
    }
    // All the noise is between -3 and 17, so a deeper token than this cannot beat the top.
    const float deepest = -20.0f;
    u32 chosen = choose_from(row, noted_floor(row, larger(top + deepest, -LARGEST)));
    ROLLED for (u32 position = warp_of(row.group); position < chosen; position += WARPS) {
        u32 first = chosen_block(row.group, chosen, position) * BLOCK + lane_of(row.group) * OCTET;
        Octet octet = octet_at(row, first);
        uint4 low = keyed_words(arguments, first), high = keyed_words(arguments, first + QUARTET);
        FOR_EIGHT {
            Item item = {first + place, octet.logits[place]};
            best = better(best, keyed_entrant(item, top, word_of(place < QUARTET ? low : high, place % QUARTET)));
        }
    }
    return id_of_rank(best_rank(row.group, best));
}
