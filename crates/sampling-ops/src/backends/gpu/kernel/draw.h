// The draw, which is an exponential race between blocks, and then between the winning block's tokens.
//
// In a race, each entrant's score is its weight divided by its own exponential noise, and the highest score wins.
// An entrant then wins in proportion to its weight. The noise is known in advance, so the notes give each block a
// *hope*, which is an upper bound on its score, and most blocks are ruled out unopened.

// Returns an entrant's score as a rank, so that a tie goes to the lower index. With no weight it gets 0, and cannot
// win.
FN u64 entrant(float weight, float noise, u32 index) {
    // Dividing 0 would take the slow path of a division.
    u64 rank = rank_of((weight > 0.0f ? weight : 1.0f) / noise, index);
    return weight > 0.0f ? rank : 0;
}

// What a draw subtracts from each token's weight. A plain draw subtracts nothing. After a rejection, the draw is
// from the residual max(p - q, 0), and the rival is the draft's probabilities q.
struct Rival {
    // The place among the words of the view of the draft's probabilities. With NONE, all of the draft's probability
    // is on `token`.
    u32 view;
    u32 token;
    // The weight that stands for a draft's probability of 1. It is 0 in a plain draw.
    float scale;
};

FN Rival no_rival() {
    Rival rival = {NONE, NONE, 0.0f};
    return rival;
}

// Returns the draft's probabilities for the octet that starts at token `first`. `rival_of` returns a single
// token's.
FN Octet rival_octet(Memory memory, Rival rival, u32 first) {
    if (rival.view != NONE) return load_octet(source_of(memory, memory.words + rival.view), first);
    Octet octet;
    FOR_EIGHT octet.logits[place] = first + place == rival.token ? 1.0f : 0.0f;
    return octet;
}

FN float rival_of(Memory memory, Rival rival, u32 id) {
    if (rival.view != NONE) return load_logit(source_of(memory, memory.words + rival.view), id);
    return id == rival.token ? 1.0f : 0.0f;
}

// Returns a token's weight less the rival's `probability` of it, and no less than 0.
FN float weight_left(Row row, float logit, Rival rival, float probability) {
    return larger(weight_of(logit, row->top) - larger(probability, 0.0f) * rival.scale, 0.0f);
}

// Returns the total of `weight_left` over the octet of a wide row that starts at token `first`.
OUTLINED float octet_mass_left(Row row, Rival rival, u32 first) {
    Octet logits = octet_at(row, first), rivals = rival_octet(memory_of(row), rival, first);
    float mass = 0.0f;
    FOR_EIGHT mass += weight_left(row, logits.logits[place], rival, rivals.logits[place]);
    return mass;
}

// Returns the base-2 logarithm of a bound on a block's mass. After XTC, a block's noted maximum can be above the top.
// The bound is then still at most that of 256 tokens at the top.
FN float log_mass_bound(Notes notes, u32 block) {
    return smaller(larger(depth_of_block(notes, block) * BITS_PER_NAT, -300.0f) + quick_log_two(noted(notes, MASS, block)), 8.0f);
}

// The notes and the quick functions are a little rougher than the race itself. So a hope is raised by HOPE_MARGIN,
// and a block whose mass is as noted scores at least SURE_PART of its hope.
#define HOPE_MARGIN 1.001f
#define SURE_PART 0.995f

// Returns the hope of a block, whose noise comes from `word`.
FN float hope_of(Notes notes, u32 block, u32 word) {
    return quick_power_of_two(log_mass_bound(notes, block) - quick_log_two(quick_exponential(word))) * HOPE_MARGIN;
}

// Runs the race between the blocks of a wide row in full, and returns the winner as an `entrant`, or 0 if no block
// has weight. `best_hope` is the highest of the hopes.
//
// Each pass opens the blocks whose hopes are from `low` up to `high`, with a warp for each block. The passes reach
// ever further down, until no closed block can beat the best score.
OUTLINED u64 race_wide_blocks(Row row, Noise noise, Rival rival, float best_hope) {
    Notes notes = notes_of(row);
    u64 best = 0;
    float high = INFINITE, low = best_hope;
    ROLLED for (float reach = 1.0f / 8.0f; low > 0.0f && (best == 0 || key_of_rank(best) < low); reach *= reach) {
        low = larger(low * reach, best != 0 ? key_of_rank(best) : 0.0f);
        u32 count = 0;
        FOR_BLOCKS_TOGETHER(row.group, notes) {
            uint4 words = noise_words(noise, BETWEEN_BLOCKS, first);
            u32 wanted = 0;
            FOR_JUDGED(notes) {
                float hope = hope_of(notes, block, word_of(words, turn));
                wanted |= ((hope > 0.0f) & (hope >= low) & (hope < high)) ? 1u << turn : 0u;
            }
            count = choose(row.group, notes, count, first, wanted);
        }
        u32 chosen = blocks_to_open(notes, count);
        ROLLED for (u32 position = warp_of(row.group); position < chosen; position += WARPS) {
            u32 block = chosen_block(row.group, chosen, position), first = block * BLOCK + lane_of(row.group) * OCTET;
            float mass = octet_mass_left(row, rival, first);
            best = better(best, entrant(warp_sum(row.group, mass), exponential(noise, BETWEEN_BLOCKS, block), block));
        }
        best = best_rank(row.group, best);
        high = low;
    }
    return best;
}

// Draws a token from a wide row, whose notes must have at least MASS_BOUNDS.
//
// The most hopeful block nearly always wins. So the group at once runs the race between that block's tokens, with a
// thread for each. Only if another block's hope comes near its score does the race between blocks run in full.
OUTLINED u32 draw_from_wide(Row row, Noise noise, Rival rival) {
    static_assert((u32)JUDGED == (u32)QUARTET, "one counter of Philox gives the noise of a thread's blocks");
    Notes notes = notes_of(row);
    // These are the two best hopes among this thread's blocks, as ranks.
    u64 own_best = 0, own_second = 0;
    ROLLED for (u32 first = row.group.index * JUDGED; first < notes.blocks; first += THREADS * JUDGED) {
        uint4 words = noise_words(noise, BETWEEN_BLOCKS, first);
        FOR_JUDGED(notes) {
            u64 rank = rank_of(hope_of(notes, block, word_of(words, turn)), block);
            if (first + turn >= notes.blocks) rank = 0;
            own_second = better(own_second, rank < own_best ? rank : own_best);
            own_best = better(own_best, rank);
        }
    }
    u64 favourite = best_rank(row.group, own_best), own_other = own_best == favourite ? own_second : own_best;
    u32 block = id_of_rank(favourite), id = block * BLOCK + row.group.index;
    // The block's logits arrive while the noise is being computed.
    if (id >= row->first_id && id < row->end_id) prefetch(address_of(source_of(row), id));
    float token_noise = exponential(noise, BETWEEN_TOKENS, row.group.index);

    ROLLED for (bool has_won = false;; has_won = true) {
        float weight = weight_left(row, logit_at(row, id), rival, rival_of(memory_of(row), rival, id));
        float sure_score = key_of_rank(favourite) * SURE_PART;
        if (!has_won && (row->detail < MASSES || rival.scale != 0.0f)) {
            sure_score *= group_sum(row.group, weight) * quick_power_of_two(-log_mass_bound(notes, block));
        }
        // A thread that knows of a block which may beat the favourite says so with NO_RANK.
        bool is_in_doubt = !has_won && !(sure_score > (own_other != 0 ? key_of_rank(own_other) : 0.0f));
        u64 winner = best_rank(row.group, is_in_doubt ? NO_RANK : entrant(weight, token_noise, id));
        if (winner != NO_RANK) return id_of_rank(winner);

        winner = race_wide_blocks(row, noise, rival, key_of_rank(favourite));
        if (winner == 0) return NONE;
        id = id_of_rank(winner) * BLOCK + row.group.index;
    }
}

// Draws a token from a list.
//
// Each block has a bin, in which its entries add up their weights as integers, so that their order does not matter. A
// weight has 23 bits in each of the bin's two parts. A vocabulary with more blocks than bins takes several turns.
OUTLINED u32 draw_from_list(Row row, Noise noise, Rival rival) {
    const float part = 8388608.0f;
    InShared<Shared> shared = row.group.shared;
    u32 listed = row->listed, blocks = blocks_of(row);
    if (listed == 1u) return id_of_rank(shared->list[0]);

    // These are the best block among this thread's entries, and the best of those entries in that block.
    u64 own_block = 0, own_token = 0;
    ROLLED for (u32 first_block = 0; first_block < blocks; first_block += WEIGHED_BINS) {
        if (first_block != 0u) BARRIER();
        UNROLLED for (u32 bin = row.group.index, turn = 0; turn < WEIGHED_BINS / THREADS; turn++, bin += THREADS) {
            write_counter(&shared->bin_high[bin], 0u);
            write_counter(&shared->bin_low[bin], 0u);
        }
        BARRIER();
        FOR_SHARE(row.group, listed) {
            Item item = item_of(shared->list[at]);
            u32 bin = item.id / BLOCK - first_block;
            float weight = shared->floats[at] = weight_left(row, item.logit, rival, rival_of(memory_of(row), rival, item.id));
            float whole = rounded_down(weight * part);
            if (bin >= WEIGHED_BINS) continue;
            add_to_counter(&shared->bin_high[bin], (u32)whole);
            add_to_counter(&shared->bin_low[bin], (u32)((weight * part - whole) * part));
        }
        BARRIER();
        FOR_SHARE(row.group, listed) {
            u32 id = id_of_rank(shared->list[at]), bin = id / BLOCK - first_block;
            if (bin >= WEIGHED_BINS) continue;
            float mass = (float)read_counter(&shared->bin_high[bin]) + (float)read_counter(&shared->bin_low[bin]) * (1.0f / part);
            float block_noise = exponential(noise, BETWEEN_BLOCKS, id / BLOCK), token_noise = exponential(noise, BETWEEN_TOKENS, id % BLOCK);
            u64 block = entrant(mass * (1.0f / part), block_noise, id / BLOCK), token = entrant(shared->floats[at], token_noise, id);
            own_token = block > own_block ? token : block == own_block ? better(own_token, token) : own_token;
            own_block = better(own_block, block);
        }
    }
    u64 winner = best_rank(row.group, own_block);
    return winner != 0 ? id_of_rank(best_rank(row.group, own_block == winner ? own_token : 0)) : NONE;
}

// Draws a token, or returns NONE if the rival leaves no weight.
FN u32 draw(Row row, Noise noise, Rival rival) {
    return is_list(row) ? draw_from_list(row, noise, rival) : draw_from_wide(row, noise, rival);
}
