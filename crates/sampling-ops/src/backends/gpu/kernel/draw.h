// The draw: an exponential race between blocks, then between the winning block's tokens.

// The arguments of a draw: all of Philox's input but the word's index. The purpose is that of the race
// between blocks, plus 256 times the attempt.
enum { KEY_LOW, KEY_HIGH, PURPOSE, POSITION, STREAM };
enum { BETWEEN_BLOCKS, BETWEEN_TOKENS };
typedef GLOBAL const u32 *Noise;

FN u32 noise_word(Noise noise, u32 race, u32 index) {
    u32 a = index / 4u, b = noise[PURPOSE] + race, c = noise[POSITION], d = noise[STREAM];
    for (u32 turn = 0; turn < 10u; turn++) {
        u64 left = (u64)0xD2511F53u * a, right = (u64)0xCD9E8D57u * c;
        a = (u32)(right >> 32) ^ b ^ (noise[KEY_LOW] + turn * 0x9E3779B9u);
        c = (u32)(left >> 32) ^ d ^ (noise[KEY_HIGH] + turn * 0xBB67AE85u);
        b = (u32)right;
        d = (u32)left;
    }
    return index % 4u == 0u ? a : index % 4u == 1u ? b : index % 4u == 2u ? c : d;
}

// -ln(1 - u). Whichever of u and 1 - u is small is the one that a float holds well.
OUTLINED float exponential(Noise noise, u32 race, u32 index) {
    u32 word = noise_word(noise, race, index);
    float unit = 2.3283064365386963e-10f;
    if (word >> 31 == 0u) return -log_one_plus(-((float)word + 0.5f) * unit);
    return -log_of(larger(((float)~word + 0.5f) * unit, 256.0f * unit));
}

FN u64 entrant(float weight, float noise, u32 index) { return weight > 0.0f ? rank_of(weight / noise, index) : 0; }

// What a draw takes off each token's weight: nothing, or for a residual the draft's probabilities.
struct Rival {
    // Where their view is among the words. With NONE, all of the draft's probability is on `token`.
    u32 view;
    u32 token;
    // The weight of a probability of 1.
    float scale;
};

FN Rival no_rival() {
    Rival rival = {NONE, NONE, 0.0f};
    return rival;
}

FN Octet rival_octet(THREAD const Row &row, Rival rival, u32 first) {
    if (rival.view != NONE) return load_octet(row.memory, rival.view, first);
    Octet octet;
    FOR_EIGHT octet.logits[place] = first + place == rival.token ? 1.0f : 0.0f;
    return octet;
}

FN float rival_of(THREAD const Row &row, Rival rival, u32 id) { return pick(rival_octet(row, rival, id / OCTET * OCTET), id % OCTET); }

FN float weight_left(THREAD const Row &row, float logit, Rival rival, float probability) {
    return larger(weight_of(logit, row.top) - larger(probability, 0.0f) * rival.scale, 0.0f);
}

// The most that a block can score. Its mass in the summary is a little rougher than the race's own.
FN float hope_of(THREAD const Row &row, Noise noise, u32 block) {
    float most = row.detail >= MASSES ? mass_of_block(row, block) * 1.001f
                                      : weight_of(maximum_of(row, block), row.top) * (float)(BLOCK + 1);
    return most > 0.0f ? most / exponential(noise, BETWEEN_BLOCKS, block) : 0.0f;
}

// Each warp opens its most hopeful block, and then those that could still beat the best of these.
FN u64 race_wide_blocks(THREAD const Row &row, Noise noise, Rival rival) {
    float low = 0.0f, high = INFINITE;
    FOR_OWN_BLOCKS(row) low = larger(low, hope_of(row, noise, block));
    low = warp_max(row.group, low);

    u64 best = 0;
    ROLLED for (u32 pass = 0; pass < 2u; pass++) {
        float hope = 0.0f;
        FOR_CHOSEN_BLOCKS(row, (hope = hope_of(row, noise, block)) > 0.0f && hope >= low && hope < high) {
            Octet logits = octet_at(row, first_of(row, block)), rivals = rival_octet(row, rival, first_of(row, block));
            float mass = 0.0f;
            FOR_EIGHT mass += weight_left(row, logits.logits[place], rival, rivals.logits[place]);
            best = better(best, entrant(warp_sum(row.group, mass), exponential(noise, BETWEEN_BLOCKS, block), block));
        }
        best = best_rank(row.group, best);
        high = low;
        low = best != 0 ? key_of_rank(best) : 0.0f;
    }
    return best;
}

// In the order of their ids, a block's tokens lie side by side, and its first adds them up.
FN u64 race_listed_blocks(THREAD const Row &row, Noise noise, Rival rival) {
    SHARED Shared *shared = row.group.shared;
    sort_list(row.group, row.listed, BY_ID);
    FOR_SHARE(row.group, row.listed) {
        Item item = item_of(shared->list[at]);
        shared->floats[at] = weight_left(row, item.logit, rival, rival_of(row, rival, item.id));
    }
    BARRIER();
    u64 best = 0;
    FOR_SHARE(row.group, row.listed) {
        u32 block = id_of_rank(shared->list[at]) / BLOCK;
        if (at > 0u && id_of_rank(shared->list[at - 1u]) / BLOCK == block) continue;
        Sum mass = {0.0f, 0.0f};
        ROLLED for (u32 other = at; other < row.listed && id_of_rank(shared->list[other]) / BLOCK == block; other++) {
            add_to(mass, shared->floats[other]);
        }
        best = better(best, entrant(mass.total, exponential(noise, BETWEEN_BLOCKS, block), block));
    }
    return best_rank(row.group, best);
}

// NONE if the rival leaves no weight. A list is left in the order of its ids.
FN u32 draw(THREAD const Row &row, Noise noise, Rival rival) {
    if (row.is_list && row.listed == 1u) return id_of_rank(row.group.shared->list[0]);
    u64 best = row.is_list ? race_listed_blocks(row, noise, rival) : race_wide_blocks(row, noise, rival);
    if (best == 0) return NONE;
    u32 block = id_of_rank(best);

    best = 0;
    FOR_SHARE(row.group, row.is_list ? row.listed : (u32)BLOCK) {
        u32 id = row.is_list ? id_of_rank(row.group.shared->list[at]) : block * BLOCK + at;
        if (id / BLOCK != block) continue;
        float weight = row.is_list ? row.group.shared->floats[at] : weight_left(row, logit_of(row, id), rival, rival_of(row, rival, id));
        if (weight > 0.0f) best = better(best, entrant(weight, exponential(noise, BETWEEN_TOKENS, id % BLOCK), id));
    }
    return id_of_rank(best_rank(row.group, best));
}
