// The second launch: running the programs that `encode/mod.rs` writes. `program/op.rs` says what each op does.

// The first words of a launch, as `launch.rs` lays them out.
enum { JOB_COUNT, TOKEN_COUNT, GROUP_SCRATCH, JOB_STARTS };
// The first words of a job: its record's place and length, and its token's place in `kept`. Its program follows. A
// filter's job has no record.
enum { RECORD, RECORD_LENGTH, KEPT_PLACE, PROGRAM };

FN GLOBAL const u32 *head_of_job(Row row) { return memory_of(row).words + row.group.shared->job_head; }
FN GLOBAL float *record_of(Row row) { return outputs_of(row).records + head_of_job(row)[RECORD]; }
FN bool is_filter(Row row) { return FOR_FILTERS && (!FOR_STEPS || head_of_job(row)[RECORD_LENGTH] == 0u); }

// These two return the job's part of a filter's output of floats, and of `kept`, where each job has `length` values.
FN GLOBAL float *floats_of(Row row, u32 length) { return outputs_of(row).records + (u64)row.group.shared->job * length; }
FN GLOBAL u32 *kept_of(Row row, u32 length) { return outputs_of(row).kept + (u64)row.group.shared->job * length; }

// What `run_rare_op` returns when the job is to go on to its next op.
enum { GOES_ON = 100 };

// Runs one of the ops that have no place of their own in `run_program`. Its arguments are the words from `start` up to
// `end`. It returns GOES_ON, or else the status with which the job ends.
OUTLINED u32 run_rare_op(Row row, u32 op, u32 start, u32 end) {
    GLOBAL const u32 *word = memory_of(row).words + start;
    GLOBAL const float *real = (GLOBAL const float *)word;
    // A forced token's own row, a shard or a filter's row may have no survivor to cut or divide.
    bool is_empty = row->top == GONE;
    // Many ops end in a change, which a case asks for by setting this and breaking.
    Change change = no_change();
    switch (op) {
    case Bitmask: case Edit: change = change_of_edit(op, start); break;
    case Repair:
        change = repair(vocab_size_of(row), row->nans == NANS_EVERYWHERE);
        if (!updates(row)) break;
        // The row's only change so far can be WITHOUT_NAN, which would hide the NaNs from the repair.
        if (row->nans == NANS_AS_IN_SOURCE) row->changes = 0;
        row->nans = NO_NANS;
        break;
    case Remember:
        if (row.group.index == 0u) row.group.shared->second_top = row->had_infinity ? INFINITE : normalizer_of(row).top;
        if (row.group.index == 0u) row.group.shared->second_log_mass = normalizer_of(row).log_mass;
        break;
    case Guide:
        if (row.group.index == 0u && row->nans != NO_NANS) row->nans = NANS_EVERYWHERE;
        change = guide(word[0], row.group.shared->second_top, row.group.shared->second_log_mass, real[1]);
        break;
    case KeepRanges: change = keep_ids(word[0], word[1], word[2], word[3]); break;
    case PreferFrom: change = prefer_from(row, word[0]); break;
    case ResolveInfinities:
        if (is_empty && word[0] != 0u) return NO_TOKEN;
        if (row->top != INFINITE) break;
        change.kind = ONLY_INFINITE;
        if (row.group.index == 0u) row->had_infinity = true;
        break;
    case Divide: case DivideByEntropy: {
        if (is_empty) break;
        float temperature = op == Divide ? real[0] : temperature_by_entropy(row, real[0], real[1], real[2]);
        // A dynamic temperature below real[3] is greedy.
        if (op == DivideByEntropy && temperature < real[3]) keep_count(row, 1u, false);
        else if (temperature != 1.0f) change = division_by(row, temperature);
        break;
    }
    case KeepDeviations:
        if (!is_empty) keep_from(row, last_rank_with(sigma_floor(row, real[1])), word[0]);
        break;
    case KeepEntropy: case KeepCurvature: case KeepZipf: case KeepSurvivorCurvature: {
        // A cut by curvature may need room for a whole row. A step has that in the scratch, and a filter in its output.
        GLOBAL float *spare = is_filter(row) ? floats_of(row, vocab_size_of(row)) : memory_of(row).scratch + word[2];
        if (!is_empty) keep_by_shape(row, op, real[1], word[0], spare);
        break;
    }
    case MapCubic: change = cubic(row->top, real[0], real[1]); break;
    case MapPeak: change = peak(row->top, mass_of(row), real[0]); break;
    case Normalize: change = affine(normalizer_of(row).top, 1.0f, normalizer_of(row).log_mass); break;
    case RemoveLeaders: change = remove_leaders(row, real[1], word[0], word + 2); break;
#if FOR_STEPS
    case Reject: case WeighExcess: {
        u32 status = try_draft(row, op, start, end, record_of(row));
        return status == DRAWN ? (u32)GOES_ON : status;
    }
    case Favour: change = favour(start + 1u, real[0]); break;
    case PlayTournament: change = play_tournament(row, word); break;
    case DrawKeyed: set_token(row, draw_keyed(row, word)); break;
    case ReportEntropy: {
        float entropy = is_empty ? 0.0f : larger(entropy_of(row), 0.0f);
        if (row.group.index == 0u) record_of(row)[word[0]] = entropy;
        break;
    }
    case ListSurvivors: write_survivors(row, record_of(row) + word[0]); break;
    case Force: force(row, word[0]); break;
    case Take: set_token(row, word[0]); break;
    case Stand: write_standing(row, row.group.shared->token, record_of(row)); break;
    case Survey: {
        // A survey counts from the logit in its first argument, and reports the shard's top. A shard that was
        // shifted tells nothing of the whole row, so it reports +infinity, and the ranks then gather the row.
        Normalizer of_shard = {row->is_shifted ? INFINITE : row->top, 0.0f};
        write_listing(row, real[0], of_shard, word + 1, record_of(row) + HEADER);
        break;
    }
    case WriteMasses: write_masses(row, record_of(row) + word[0]); break;
    case WriteRow: write_row(row, (GLOBAL float *)kept_of(row, vocab_size_of(row))); break;
#endif
#if FOR_FILTERS
    case EditByTable: case PenalizeIds:
        if (op == PenalizeIds) mark_ids(row, word);
        change = change_of_edit(op, start);
        break;
    case HandOver: hand_over(row, word); break;
    case WriteRanks: write_ranks(row, word[0], floats_of(row, word[0]), kept_of(row, word[0])); break;
    case WriteLogprobs: write_logprobs(row, normalizer_of(row), word + 1, word[0], floats_of(row, word[0])); break;
#endif
    default: return NEEDS_HOST;
    }
    if (change.kind != NO_CHANGE) apply(row, change);
    return GOES_ON;
}

// Gives a row what the next op needs of it: new notes if it is wide, and its order if it is a list.
FN void prepare(Row row, u32 needed) {
    if (!is_list(row)) return rescan(row, needed);
    sort_list(row.group, row->listed);
    if (row.group.index == 0u) row->detail = SORTED;
}

// Whether the program from `op` on does nothing with the row but draw from it.
FN bool only_draws(GLOBAL const u32 *op) {
    if (op[OP_CODE] != Draw) return false;
    u32 after = op[OP_HEADER + DRAW_WORDS + OP_CODE];
    return (after == End) | (after == Restart);
}

// Interprets the program that starts at `words[next]`, and returns the job's status. Every thread of the group runs the
// same op at the same time.
//
// The ops of the usual programs are tested for here, which takes fewer branches than the switch over all the others.
FN u32 run_program(Row row, u32 next) {
    ROLLED for (;;) {
        GLOBAL const u32 *header = memory_of(row).words + next, *word = header + OP_HEADER;
        GLOBAL const float *real = (GLOBAL const float *)word;
        u32 op = header[OP_CODE], needed = header[OP_NEEDS], start = next + OP_HEADER, end = start + header[OP_LENGTH];
        if (op == End) return DRAWN;
        // This barrier finishes the last op's reads and writes of shared memory, so that no op has to allow for them.
        BARRIER();
        if ((op == Restart) | (op == RestartBesideNan)) {
            u32 foreseen = word[FORESEEN_LENGTH];
            float top = restart(row, start);
            next = is_ordinary(top) ? end + foreseen : end;
            if (!is_nan_bits(top)) continue;
            if (op == Restart) {
                set_token(row, first_nan(row));
                return HAS_NAN;
            }
            if (row.group.index == 0u) row->nans = NANS_AS_IN_SOURCE;
            apply(row, change_of(WITHOUT_NAN, 0.0f, 0.0f, 0.0f));
            continue;
        }
        bool has_survivor = row->top != GONE;
        if ((row->detail < needed) | (row->changes >= MOST_CHANGES)) {
            if (row->changes >= MOST_CHANGES) return NEEDS_HOST;
            // The op runs in the next turn, after the barrier has published the new state.
            prepare(row, needed);
            continue;
        }

        next = end;
        if (op == Draw) {
            u32 token = draw(row, word, no_rival());
            if (token == NONE) return NO_TOKEN;
            set_token(row, token);
        } else if (op == KeepThreshold) {
            if (has_survivor) keep_from(row, end_by_threshold(row, real + 1), word[0]);
        } else if (op == KeepCount) {
            if (has_survivor) keep_count(row, word[0], only_draws(memory_of(row).words + end));
        } else if ((op == KeepMass) | (op == KeepTypical)) {
            if (has_survivor) keep_share(row, op == KeepTypical, real[1], word[0], only_draws(memory_of(row).words + end));
        } else if (FOR_STEPS && op == TakeFirst) {
            set_token(row, id_of_rank(first_rank(row)));
        } else if (op == Measure) {
            measure(row, word[0] != 0u);
        } else if (FOR_STEPS && ((op == List) | (op == Report))) {
            float logit = shared_logit_of(row, row.group.shared->token);
            if (op == List) write_listing(row, logit, normalizer_of(row), word, record_of(row) + HEADER);
            else if (row.group.index == 0u) record_of(row)[word[0]] = normalized(normalizer_of(row), logit);
        } else {
            u32 status = run_rare_op(row, op, start, end);
            if (status != GOES_ON) return status;
        }
    }
}

// Writes how a job ended. One thread calls it.
FN void end_job(Row row, u32 status) {
    // In a step, token 0 holds the place of a failed row, so that the next forward pass can run. A filter has no
    // record that could tell of the failure, so it gives NONE.
    u32 place = head_of_job(row)[KEPT_PLACE], token = row.group.shared->token, if_failed = is_filter(row) ? NONE : 0u;
    GLOBAL float *record = record_of(row);
    if (place != NONE) outputs_of(row).kept[place] = status == DRAWN ? token : if_failed;
    if (is_filter(row)) return;
    record[STATUS] = (float)status;
    record[TOKEN] = (float)token;
}

// The entry of the second launch. Group number `group_index` runs every `groups`-th job in turn, so that the
// scratch for the groups' own notes grows with the groups and not with the batch.
FN void finish(Row row, GLOBAL const u32 *words, u32 group_index, u32 groups) {
    Group group = row.group;
    group.shared->turns[group.index] = 0u;
    // A launch has no more groups than jobs.
    u32 job = group_index;
    ROLLED do {
        u32 head = words[JOB_STARTS + job], own_notes = group_index * words[GROUP_SCRATCH];
        prefetch_words(words + head, words[JOB_STARTS + job + 1u] - head, group.index);
        if (updates(row)) {
            group.shared->job = job;
            group.shared->job_head = head;
            group.shared->own_notes = own_notes;
            group.shared->token = 0u;
            row->nans = NO_NANS;
        }
        GLOBAL float *record = outputs_of(row).records + words[head + RECORD];
        u32 record_length = words[head + RECORD_LENGTH];
        FOR_SHARE(group, record_length) record[at] = GONE;
        u32 status = run_program(row, head + PROGRAM);
        if (group.index == 0u) end_job(row, status);
        job += groups;
    } while (job < words[JOB_COUNT]);

    // The first group copies the tokens that the host already knew into `kept`.
    GLOBAL const u32 *known_tokens = words + JOB_STARTS + words[JOB_COUNT] + 1u;
    u32 tokens = group_index == 0u ? words[TOKEN_COUNT] : 0u;
    FOR_SHARE(group, tokens) if (known_tokens[at] != NONE) outputs_of(row).kept[at] = known_tokens[at];
}
