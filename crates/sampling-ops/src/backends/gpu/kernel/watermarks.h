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

// Plays one round, after giving the players their `gains` from the round before. It returns the gains of this round.
// There are `count` players, and after them removed ones up to the end of an octet.
//
// A token's probability is multiplied by its bit plus the share of all the losers. That share can be far too small for
// a float, so it is summed against the best loser's logprob.
OUTLINED Gains play_round(Row row, GLOBAL const u32 *arguments, u32 round, u32 count, Gains gains) {
    GLOBAL float *players = memory_of(row).scratch + arguments[PLAYERS];
    GLOBAL const u32 *table = arguments + KEYS + 2u * arguments[KEY_COUNT];
    u64 context_hash = pair_in(arguments + CONTEXT_HASH), key = pair_in(arguments + KEYS + 2u * round);
    u32 size = arguments[TABLE_SIZE];
    bool is_wide = !is_list(row), is_power_of_two = (size & (size - 1u)) == 0u;
    float winners = 0.0f, losers = 0.0f, best_loser = HOPELESS;
    FOR_SHARE(row.group, (count + OCTET - 1u) / OCTET) {
        Octet logprobs, of_losers;
        FOR_EIGHT logprobs.logits[place] = logprob_of_player(players[at * OCTET + place], gains);
        FOR_EIGHT {
            u32 player = at * OCTET + place, id = is_wide ? player : id_of_rank(row.group.shared->list[player % LIST_CAPACITY]);
            u64 hash = hashed(hashed(context_hash, id), key);
            u32 entry = is_power_of_two ? (u32)hash & (size - 1u) : place_in_table(hash, size);
            bool wins = (table[entry / 32u] >> entry % 32u & 1u) != 0u;
            float logprob = logprobs.logits[place];
            players[player] = float_from_bits(bits_of(magnitude(logprob)) | (wins ? 0u : 0x80000000u));
            winners += wins ? exp_of(logprob) : 0.0f;
            of_losers.logits[place] = wins ? GONE : logprob;
        }
        float best = larger(best_loser, highest_of(of_losers));
        losers *= exp_of(best_loser - best);
        FOR_EIGHT losers += exp_of(of_losers.logits[place] - best);
        best_loser = best;
    }
    float best = group_max(row.group, best_loser);
    Pair sums = group_sums(row.group, winners, losers * exp_of(best_loser - best));
    // Each round also brings the total back to 1, as its rounding would otherwise grow with every round.
    float log_total = log_of(sums.first + sums.second * exp_of(best)), log_share = best + log_of(sums.second) - log_total;
    Gains next = {log_one_plus(exp_of(log_share)) - log_total, log_share - log_total};
    return next;
}

// Plays a round for each key, and returns the change that is left to apply to the row. Each thread keeps to its own
// octets of the players. A list must be sorted, and gets its new logits here.
OUTLINED Change play_tournament(Row row, GLOBAL const u32 *arguments) {
    GLOBAL float *players = memory_of(row).scratch + arguments[PLAYERS];
    SHARED u64 *list = row.group.shared->list;
    bool is_wide = !is_list(row);
    u32 count = is_wide ? vocab_size_of(row) : row->listed, octets = (count + OCTET - 1u) / OCTET;
    FOR_SHARE(row.group, octets) {
        Octet octet;
        if (is_wide) octet = octet_at(row, at * OCTET);
        else FOR_EIGHT octet.logits[place] = at * OCTET + place < count ? key_of_rank(list[at * OCTET + place]) : GONE;
        FOR_EIGHT {
            float depth = octet.logits[place] - row->top;
            players[at * OCTET + place] = octet.logits[place] == GONE || depth >= FIRST_UNDERFLOW ? depth : HOPELESS;
        }
    }
    Gains gains = {0.0f, 0.0f};
    ROLLED for (u32 round = 0; round < arguments[KEY_COUNT]; round++) gains = play_round(row, arguments, round, count, gains);

    FOR_SHARE(row.group, octets) FOR_EIGHT {
        u32 player = at * OCTET + place;
        float logprob = logprob_of_player(players[player], gains);
        players[player] = logprob == GONE || logprob >= LAST_UNDERFLOW ? logprob : -LARGEST;
        if (!is_wide && player < count) list[player] = rank_of(players[player], id_of_rank(list[player]));
    }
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
