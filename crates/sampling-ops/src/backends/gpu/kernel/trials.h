// Trials of a drafted token. Throughout, p is the row's distribution and q is the draft's. `program/job.rs` defines
// the trials.

// The arguments of a trial, which follow those of a draw: the drafted token, the uniform number u, the weight w, how
// far the draft's sum may be from 1, the place in the record for an excess, and the view of the draft's probabilities
// if it has any.
enum { DRAFTED = DRAW_WORDS, UNIFORM, PREFIX_WEIGHT, SUM_TOLERANCE, EXCESS_PLACE, DRAFT_VIEW };

// Returns the sum of a draft's probabilities, from the blocks' sums that the first launch noted.
FN float draft_sum(Row row, GLOBAL const u32 *view) {
    float sum = 0.0f;
    FOR_SHARE(row.group, blocks_of(view[END_ID])) sum += memory_of(row).scratch[view[SUMMARY] + at];
    return group_sum(row.group, sum);
}

// Returns the total of the row's weights less the rival's.
OUTLINED float mass_left(Row row, Rival rival) {
    Sum mass = {0.0f, 0.0f};
    if (is_list(row)) {
        FOR_SHARE(row.group, row->listed) {
            Item item = item_of(row.group.shared->list[at]);
            add_to(mass, weight_left(row, item.logit, rival, rival_of(memory_of(row), rival, item.id)));
        }
        return group_sum(row.group, mass.total);
    }
    u32 chosen = choose_from(row, noted_floor(row, larger(row->top - NEGLIGIBLE_DEPTH, -LARGEST)));
    ROLLED for (u32 position = warp_of(row.group); position < chosen; position += WARPS) {
        add_to(mass, octet_mass_left(row, rival, chosen_block(row.group, chosen, position) * BLOCK + lane_of(row.group) * OCTET));
    }
    return group_sum(row.group, mass.total);
}

// Runs a Reject or a WeighExcess op, whose arguments are the words from `start` up to `end`. It returns the job's status.
//
// A rejection accepts the drafted token if u * q < p. Otherwise it draws from max(w * p - q, 0), or from p itself if that
// has no weight. The other op writes the total of that excess, and the drafted token's p and q.
OUTLINED u32 try_draft(Row row, u32 op, u32 start, u32 end, GLOBAL float *record) {
    GLOBAL const u32 *word = memory_of(row).words + start;
    GLOBAL const float *real = (GLOBAL const float *)word;
    Rival rival = {end > start + DRAFT_VIEW ? start + DRAFT_VIEW : NONE, word[DRAFTED], 0.0f};
    float sum = rival.view != NONE ? draft_sum(row, word + DRAFT_VIEW) : 1.0f;
    if (is_nan_bits(sum) || magnitude(sum - 1.0f) > real[SUM_TOLERANCE]) {
        if (row.group.index == 0u) record[DRAFT_SUM] = sum;
        return BAD_DRAFT;
    }
    float mass = mass_of(row), logit = shared_logit_of(row, rival.token), weight = weight_of(logit, row->top);
    float probability = logit != GONE ? rival_of(memory_of(row), rival, rival.token) : 1.0f;
    rival.scale = mass / sum / real[PREFIX_WEIGHT];

    if (op == WeighExcess) {
        float total = mass_left(row, rival) * real[PREFIX_WEIGHT] / mass;
        if (row.group.index != 0u) return DRAWN;
        record[word[EXCESS_PLACE]] = total;
        record[word[EXCESS_PLACE] + 1u] = weight / mass;
        record[word[EXCESS_PLACE] + 2u] = probability / sum;
        return DRAWN;
    }
    // A u of +infinity accepts no token, as its product is infinite or NaN.
    u32 token = real[UNIFORM] * probability * rival.scale < weight ? rival.token : NONE;
    ROLLED for (u32 tries = 0; tries < 2u && token == NONE; tries++, rival = no_rival()) token = draw(row, word, rival);
    set_token(row, token);
    return token != NONE ? DRAWN : NO_TOKEN;
}
