// The second launch: running the programs that `encode/mod.rs` writes. `program/op.rs` says what each op does.

// The first words of a launch, as `launch.rs` lays them out.
enum { JOB_COUNT, TOKEN_COUNT, ROW_BLOCKS, JOB_STARTS };
// The first words of a job: its record's place and length, and its token's place in `kept`. Its program follows. A
// filter's job has no record, and its output of floats takes the place of the records.
enum { RECORD, RECORD_LENGTH, KEPT_PLACE, PROGRAM };

// How a job ended. With the status HAS_NAN, `token` is the first token that is NaN.
struct Outcome {
    u32 status;
    u32 token;
};

// One job's place in a launch.
struct Job {
    u32 number;
    // Where the group's own maxima are in the scratch.
    u32 own_maxima;
    GLOBAL float *records;
    GLOBAL u32 *kept;
};

// Returns the place among the launch's words where a job starts.
FN u32 head_of(Memory memory, Job job) { return memory.words[JOB_STARTS + job.number]; }
FN GLOBAL float *record_of(Memory memory, Job job) { return job.records + memory.words[head_of(memory, job) + RECORD]; }
FN bool is_filter(Memory memory, Job job) {
    return FOR_FILTERS && (!FOR_STEPS || memory.words[head_of(memory, job) + RECORD_LENGTH] == 0u);
}

// Returns a filter's output for this job, where each job has `length` floats.
FN GLOBAL float *floats_of(Job job, u32 length) { return job.records + (u64)job.number * length; }

FN Outcome outcome_of(u32 status, u32 token) {
    Outcome outcome = {status, token};
    return outcome;
}

// The arguments of a rejection, which follow those of a draw: the drafted token, the uniform number u, how far the
// draft's sum may be from 1, and the view of the draft's probabilities if it has any.
enum { DRAFTED = 5, UNIFORM, SUM_TOLERANCE, DRAFT_VIEW };

// Returns the sum of a draft's probabilities, from the blocks' sums that the first launch noted.
FN float draft_sum(THREAD const Row &row, GLOBAL const u32 *view) {
    float sum = 0.0f;
    FOR_SHARE(row.group, blocks_of(view[END_ID])) sum += row.memory.scratch[view[SUMMARY] + at];
    return group_sum(row.group, sum);
}

// Runs a Draw or a Reject op, whose arguments are the words from `start` up to `end`. Only a rejection has more
// arguments than a draw's.
//
// A rejection accepts the drafted token if u * q < p, where q is the draft's probability of the token and p is the
// row's. Otherwise it draws from the residual, max(p - q, 0).
FN Outcome choose_token(THREAD const Row &row, u32 start, u32 end, Job job) {
    GLOBAL const u32 *word = row.memory.words + start;
    Rival rival = no_rival();
    if (FOR_STEPS && end > start + DRAFTED) {
        if (end > start + DRAFT_VIEW) rival.view = start + DRAFT_VIEW;
        float sum = rival.view != NONE ? draft_sum(row, word + DRAFT_VIEW) : 1.0f;
        if (is_nan_bits(sum) || magnitude(sum - 1.0f) > float_from_bits(word[SUM_TOLERANCE])) {
            if (row.group.index == 0u) record_of(row.memory, job)[DRAFT_SUM] = sum;
            return outcome_of(BAD_DRAFT, 0u);
        }
        rival.token = word[DRAFTED];
        rival.scale = mass_of(row) / sum;
        float logit = shared_logit_of(row, rival.token);
        float bar = logit == GONE ? INFINITE : float_from_bits(word[UNIFORM]) * rival_of(row, rival, rival.token) * rival.scale;
        if (bar < weight_of(logit, row.top)) return outcome_of(DRAWN, rival.token);
    }
    // If the residual has no weight, the second try draws from the row itself.
    ROLLED for (u32 tries = 0; tries < 2u; tries++, rival = no_rival()) {
        u32 token = draw(row, word, rival);
        if (token != NONE) return outcome_of(DRAWN, token);
    }
    return outcome_of(NO_TOKEN, 0u);
}

// Interprets one job's program. Each op is its code, its number of arguments, and those arguments. Every thread of
// the group runs the same op at the same time.
FN Outcome run_program(Group group, Memory memory, Job job) {
    Row row = {group, memory, 0u, MAXIMA, 0u, 0u, 0u, false, false, 0u, GONE};
    Normalizer normalizer = {0.0f, 0.0f};
    // `foreseen` is the end of the ops that the view's summary has applied.
    u32 next = head_of(memory, job) + PROGRAM, foreseen = 0, token = 0;
    // `is_shifted` records that a division had to shift the row by its top.
    bool is_shifted = false;
#if FOR_FILTERS
    u32 nans = NO_NANS;
#endif

    ROLLED for (;;) {
        // This barrier finishes the last op's reads and writes of shared memory, so that no op has to allow for
        // them.
        BARRIER();
        u32 op = row.changes < MOST_CHANGES ? memory.words[next] : (u32)HandBack, start = next + 2u;
        GLOBAL const u32 *word = memory.words + start;
        GLOBAL const float *real = (GLOBAL const float *)word;
        next = start + memory.words[next + 1u];

        // Many ops end in a cut, a division or a change. To keep the kernel small, each of those is compiled once,
        // after the switch. A case asks for one by setting `min_keep`, `temperature` or `change`, and then
        // breaking.
        u32 min_keep = 0;
        float temperature = 1.0f;
        Change change = no_change();
        switch (op) {
        case End: return outcome_of(DRAWN, token);
        case Restart: case RestartBesideNan: {
            foreseen = next + word[FORESEEN];
            u32 first_nan = restart(row, start);
            if (first_nan == NONE) continue;
            if (!FOR_FILTERS || op == Restart) return outcome_of(HAS_NAN, first_nan);
#if FOR_FILTERS
            nans = NANS_AS_IN_SOURCE;
#endif
            change.kind = WITHOUT_NAN;
            foreseen = 0;
            break;
        }
        case Bitmask: case Edit:
            change.kind = op == Edit ? EDITS : MASK;
            change.low = start;
            break;
        case ResolveInfinities:
            if (row.top == GONE && word[0] != 0u) return outcome_of(NO_TOKEN, 0u);
            if (row.top != INFINITE) continue;
            change.kind = ONLY_INFINITE;
            // This change was not foreseen, and the summary does not describe what follows it.
            foreseen = 0;
            break;
        case Divide: temperature = real[0]; break;
        case DivideByEntropy:
            temperature = temperature_by_entropy(row, real[0], real[1], real[2]);
            // A temperature below real[3] is greedy, so the op becomes a cut to one token.
            min_keep = temperature < real[3] ? 1u : 0u;
            op = KeepCount;
            break;
        case KeepCount: case KeepMass: case KeepTypical: case KeepThreshold:
        case KeepDeviations: case KeepEntropy: case KeepCurvature: case KeepZipf:
        case KeepSurvivorCurvature: min_keep = word[0]; break;
        case MapCubic: change = cubic(row.top, real[0], real[1]); break;
        case MapPeak: change = peak(row.top, mass_of(row), real[0]); break;
        case Normalize: change = affine(normalizer.top, 1.0f, normalizer.log_mass); break;
        case RemoveLeaders: change = remove_leaders(row, real[1], word[0], word + 2); break;
        case Measure: {
            normalizer.top = normalizer.log_mass = 0.0f;
            if (word[0] == 0u || row.top == GONE) continue;
            float mass = mass_of(row);
            normalizer.top = row.top;
            normalizer.log_mass = log_of(mass);
            if (FOR_FILTERS && group.index == 0u) group.shared->measured_mass = mass;
            continue;
        }
        case Draw: case Reject: {
            Outcome outcome = choose_token(row, start, next, job);
            if (outcome.status != DRAWN) return outcome;
            token = outcome.token;
            row.is_sorted = false;
            continue;
        }
#if FOR_STEPS
        case Force: force(row, word[0]); continue;
        case TakeFirst: token = id_of_rank(first_rank(row)); continue;
        case Take: token = word[0]; continue;
        case Stand: write_standing(row, token, record_of(memory, job)); continue;
        case Report:
            if (group.index == 0u) record_of(memory, job)[word[0]] = normalized(normalizer, logit_of(row, token));
            continue;
        case List: case Survey: {
            // A survey counts from the logit in its first argument, and reports the shard's top. A shard that was
            // shifted tells nothing of the whole row, so it reports +infinity, and the ranks then gather the row.
            float logit = op == List ? shared_logit_of(row, token) : real[0];
            if (op == Survey) normalizer.top = is_shifted ? INFINITE : row.top;
            write_listing(row, logit, normalizer, op == List ? word : word + 1, record_of(memory, job) + HEADER);
            continue;
        }
        case WriteMasses: write_masses(row, record_of(memory, job) + word[0]); continue;
        case WriteRow: write_row(row, (GLOBAL float *)job.kept + (u64)job.number * row.vocab_size); continue;
#endif
#if FOR_FILTERS
        case Repair:
            // The row's only change so far can be WITHOUT_NAN, which would hide the NaNs from the repair.
            if (nans == NANS_AS_IN_SOURCE) row.changes = 0;
            change = repair(row.vocab_size, nans == NANS_EVERYWHERE);
            nans = NO_NANS;
            break;
        case Remember:
            if (group.index == 0u) group.shared->second_top = normalizer.top;
            if (group.index == 0u) group.shared->second_log_mass = normalizer.log_mass;
            continue;
        case Guide:
            if (nans != NO_NANS) nans = NANS_EVERYWHERE;
            change = guide(word[0], group.shared->second_top, group.shared->second_log_mass, real[1]);
            break;
        case EditByTable: case PenalizeIds:
            if (op == PenalizeIds) mark_ids(row, word);
            change.kind = TABLE;
            change.low = start;
            break;
        case KeepRanges: change = keep_ids(word[0], word[1], word[2], word[3]); break;
        case PreferFrom: change = prefer_from(row, word[0]); break;
        case HandOver: hand_over(row, nans, word); continue;
        case WriteRanks: write_ranks(row, word[0], floats_of(job, word[0]), job.kept + (u64)job.number * word[0]); continue;
        case WriteLogprobs: write_logprobs(row, normalizer, word + 1, word[0], floats_of(job, word[0])); continue;
#endif
        default: return outcome_of(NEEDS_HOST, 0u);
        }

        // A forced token's own row, a shard or a filter's row may have no survivor to cut or divide.
        if (row.top == GONE && change.kind == NO_CHANGE) continue;
        u32 detail = MAXIMA;
        if (min_keep != 0u) {
            // Only a filter that writes whole rows has a cut by curvature, so its output has room for the row.
            GLOBAL float *spare = is_by_curvature(op) && is_filter(memory, job) ? floats_of(job, row.vocab_size) : nullptr;
            if (!cut(row, op, real + 1, min_keep, spare, change)) return outcome_of(NEEDS_HOST, 0u);
        } else if (temperature != 1.0f) {
            is_shifted = needs_shift(row, temperature);
            detail = detail_after_dividing(row, temperature);
            change = affine(is_shifted ? row.top : 0.0f, temperature, 0.0f);
        }
        if (change.kind != NO_CHANGE) apply(row, change, job.own_maxima, next <= foreseen || (FOR_FILTERS && memory.words[next] == HandOver));
        if (detail != MAXIMA) row.detail = detail;
    }
}

// The entry of the second launch. Group number `group_index` runs every `groups`-th job in turn, so that the
// scratch for the groups' own maxima grows with the groups and not with the batch.
//
// `kept` is the output that stays on the device. It holds the batch's tokens, or with the goal of a row each job's
// row, or a filter's ids.
FN void finish(Memory memory, GLOBAL float *records, GLOBAL u32 *kept, Group group, u32 group_index, u32 groups) {
    GLOBAL const u32 *words = memory.words, *known_tokens = words + JOB_STARTS + words[JOB_COUNT];
    group.shared->turns[group.index] = 0u;
    // The first group copies the tokens that the host already knew into `kept`.
    if (group_index == 0u) FOR_SHARE(group, words[TOKEN_COUNT]) if (known_tokens[at] != NONE) kept[at] = known_tokens[at];

    Job job = {group_index, group_index * words[ROW_BLOCKS], records, kept};
    ROLLED for (; job.number < words[JOB_COUNT]; job.number += groups) {
        FOR_SHARE(group, words[head_of(memory, job) + RECORD_LENGTH]) record_of(memory, job)[at] = GONE;
        Outcome outcome = run_program(group, memory, job);
        if (group.index != 0u) continue;
        // In a step, token 0 holds the place of a failed row, so that the next forward pass can run. A filter has no
        // record that could tell of the failure, so it gives NONE.
        u32 place = words[head_of(memory, job) + KEPT_PLACE], if_failed = is_filter(memory, job) ? NONE : 0u;
        if (place != NONE) kept[place] = outcome.status == DRAWN ? outcome.token : if_failed;
        if (is_filter(memory, job)) continue;
        record_of(memory, job)[STATUS] = (float)outcome.status;
        record_of(memory, job)[TOKEN] = (float)outcome.token;
    }
}
