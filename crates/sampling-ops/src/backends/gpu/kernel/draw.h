// The draw, which is an exponential race between blocks, and then between the winning block's tokens.
//
// In a race, each entrant's score is its weight divided by its own exponential noise, and the highest score wins.
// An entrant then wins in proportion to its weight. The noise is a pure function of the draw's key and the
// entrant's index, so a block's score can be bounded from the summary, and most blocks are ruled out unopened.

// The arguments of a draw, which are all of Philox's input but the index of the word. PURPOSE is that of the race
// between blocks, plus 256 times the attempt.
enum { KEY_LOW, KEY_HIGH, PURPOSE, POSITION, STREAM };
// The two races. Each is added to PURPOSE, so that they have independent noise.
enum { BETWEEN_BLOCKS, BETWEEN_TOKENS };
typedef GLOBAL const u32 *Noise;

// Returns word number `index` of a race's noise. It is Philox4x32-10, as in `noise/philox.rs`, which gives four
// words for each counter.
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

// Returns the exponential noise of entrant `index`, which is -ln(1 - u) for a uniform u. A float holds a small
// number well, so the logarithm is computed from whichever of u and 1 - u is smaller.
OUTLINED float exponential(Noise noise, u32 race, u32 index) {
    u32 word = noise_word(noise, race, index);
    // `unit` is 2^-32.
    float unit = 2.3283064365386963e-10f;
    if (word >> 31 == 0u) return -log_one_plus(-((float)word + 0.5f) * unit);
    return -log_of(larger(((float)~word + 0.5f) * unit, 256.0f * unit));
}

// Returns an entrant's score as a rank, so that a tie goes to the lower index. With no weight it gets 0, and cannot
// win.
FN u64 entrant(float weight, float noise, u32 index) { return weight > 0.0f ? rank_of(weight / noise, index) : 0; }

// What a draw subtracts from each token's weight. A plain draw subtracts nothing. After a rejection, the draw is
// from the residual max(p - q, 0), and the rival is the draft's probabilities q.
struct Rival {
    // The place among the words of the view of the draft's probabilities. With NONE, all of the draft's probability
    // is on `token`.
    u32 view;
    u32 token;
    // The weight that stands for a draft's probability of 1.
    float scale;
};

FN Rival no_rival() {
    Rival rival = {NONE, NONE, 0.0f};
    return rival;
}

// Returns the draft's probabilities for the octet that starts at token `first`. `rival_of` returns a single
// token's.
FN Octet rival_octet(THREAD const Row &row, Rival rival, u32 first) {
    if (rival.view != NONE) return load_octet(row.memory, rival.view, first);
    Octet octet;
    FOR_EIGHT octet.logits[place] = first + place == rival.token ? 1.0f : 0.0f;
    return octet;
}

FN float rival_of(THREAD const Row &row, Rival rival, u32 id) { return pick(rival_octet(row, rival, id / OCTET * OCTET), id % OCTET); }

// Returns a token's weight less the rival's `probability` of it, and no less than 0.
FN float weight_left(THREAD const Row &row, float logit, Rival rival, float probability) {
    return larger(weight_of(logit, row.top) - larger(probability, 0.0f) * rival.scale, 0.0f);
}

// Returns a block's hope, which is an upper bound on its score. The summary's mass is a little rougher than the
// race's own, so it gets a margin. Without masses, every token is taken to weigh as much as the block's maximum.
FN float hope_of(THREAD const Row &row, Noise noise, u32 block) {
    float most = row.detail >= MASSES ? mass_of_block(row, block) * 1.001f
                                      : weight_of(maximum_of(row, block), row.top) * (float)(BLOCK + 1);
    return most > 0.0f ? most / exponential(noise, BETWEEN_BLOCKS, block) : 0.0f;
}

// Runs the race between the blocks of a wide row, and returns the winner as an `entrant`, or 0 if no block has
// weight.
//
// In the first pass, each warp opens its most hopeful block and finds its true score. The second pass opens only
// the other blocks whose hopes reach the best of those scores. Each pass opens the hopes from `low` up to `high`.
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

// Runs the race between the blocks of a list, and returns the winner as an `entrant`, or 0 if no block has weight.
//
// The list is sorted by id, so that each block's tokens lie side by side, and the thread that has a block's first
// token adds them up. Each entry's weight is left in `floats`, for the race between tokens.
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

// Draws a token, or returns NONE if the rival leaves no weight. A list is left in the order of its ids.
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
