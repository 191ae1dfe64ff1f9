// Sorting more tokens than the list in shared memory holds. A filter does so in its own output, which has room for
// them, and a step in the scratch.

// Writes the logits of a wide row that are at least `least` to `logits`, from the largest down, and returns their number.
// If `ids` is not null, each token's id goes to the same place there, and equal logits are in order of id.
//
// The sort is a bitonic network. The first pass of each merge compares the places that mirror each other in their
// run, so that every comparison puts the better token first. The places past the end can then be left out, as they
// would hold the worst tokens and never move.
OUTLINED u32 sort_long_list(Row row, float least, GLOBAL float *logits, GLOBAL u32 *ids) {
    reset_gathered(row.group);
    u32 count = 0;
    FOR_SURVIVORS(row, least) {
        count = add_to_counter(&row.group.shared->gathered, 1u) + 1u;
        logits[count - 1u] = walk.item.logit;
        if (ids != nullptr) ids[count - 1u] = walk.item.id;
    }
    // Each thread has the counter's value after its own last token, so the largest of those is the total.
    count = group_largest(row.group, count);

    ROLLED for (u32 run = 2; run / 2u < count; run *= 2u) {
        ROLLED for (u32 distance = run / 2u; distance > 0u; distance /= 2u) {
            FOR_SHARE(row.group, count) {
                u32 other = at ^ (distance == run / 2u ? run - 1u : distance);
                if (other < at || other >= count) continue;
                Item first = {ids != nullptr ? ids[at] : 0u, logits[at]};
                Item second = {ids != nullptr ? ids[other] : 0u, logits[other]};
                if (rank_of(first.logit, first.id) >= rank_of(second.logit, second.id)) continue;
                logits[at] = second.logit;
                logits[other] = first.logit;
                if (ids == nullptr) continue;
                ids[at] = second.id;
                ids[other] = first.id;
            }
            BARRIER();
        }
    }
    return count;
}

// Returns how much more rank number `at` weighs than the next, among `count` sorted logits. The ranks after those
// weigh 0.
FN float drop_after(GLOBAL const float *sorted, u32 count, u32 at) {
    return at < count ? drop_between(sorted[at], at + 1u < count ? sorted[at + 1u] : GONE, sorted[0]) : 0.0f;
}

// Returns the number of tokens that a cut by curvature keeps, of a row with more survivors than the list holds.
// `spare` has room for the whole row.
//
// This is `count_by_curvature` in `cpu/row/truncate.rs`. It sorts the tokens down to ever greater depths, until the
// remaining ones are too light to move the cut.
FN u32 count_long_list_by_curvature(Row row, u32 op, float share, GLOBAL float *spare) {
    u32 ranks = op == KeepCurvature ? vocab_size_of(row) : (u32)count_from(row, -LARGEST);
    // The depths are about 9, 13, 19 and 27 below the top, as on the CPU. The round after those takes every survivor.
    ROLLED for (float depth = 9.0f;; depth *= 1.45f) {
        bool is_all = depth > 30.0f;
        u32 listed = sort_long_list(row, is_all ? -LARGEST : at_least(row->top, -depth), spare, nullptr);
        u32 bends = (listed + 2u < ranks ? listed + 2u : ranks) - 2u;
        // The unlisted weights descend from at most e^-depth. A weight is in three second differences, with factors
        // whose sizes add up to 4. So the slack is the most by which they move any sum of second differences.
        float slack = is_all ? 0.0f : 4.0f * exp_of(-depth);

        // Each thread takes a consecutive run of second differences. The first pass adds them up. The second counts
        // the running sums that are surely within the limit, whatever the slack does, and those that may be.
        u32 each = (bends + THREADS - 1u) / THREADS, start = row.group.index * each;
        Pair sums = {0.0f, 0.0f}, within = {0.0f, 0.0f};
        ROLLED for (u32 pass = 0; pass < 2u; pass++) {
            Sum sum = {sums.first, 0.0f};
            float drop = 0.0f;
            ROLLED for (u32 at = start; at <= start + each && at <= bends; at++) {
                float next_drop = drop_after(spare, listed, at);
                if (at > start) add_to(sum, magnitude(drop - next_drop));
                drop = next_drop;
                if (at == start || pass == 0u) continue;
                within.first += sum.total <= share * (sums.second - slack) - slack ? 1.0f : 0.0f;
                within.second += sum.total <= share * (sums.second + slack) + slack ? 1.0f : 0.0f;
            }
            if (pass == 0u) sums = sums_before(row.group, sum.total);
        }
        within = group_sums(row.group, within.first, within.second);

        bool is_certain = within.first == within.second && within.second < (float)bends;
        if (!is_all && !is_certain) continue;
        u32 count = sums.second == 0.0f ? ranks : 1u + (u32)within.first;
        return op == KeepCurvature ? count : one_rank_earlier(count, ranks);
    }
}
