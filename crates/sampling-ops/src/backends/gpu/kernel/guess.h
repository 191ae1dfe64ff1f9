// Guessing a logit just below the end of a prefix of a wide row. A guess affects only how fast the end is found.
//
// Each guess fills a histogram by depth, and takes the highest border between its bins that has enough above it. The
// blocks' notes guess well while the prefix has about one token to a block. A longer prefix is guessed from a sample
// of the row's tokens.

// A histogram has this many bins to a unit of depth. Its last bin also holds everything deeper.
#define BINS_PER_UNIT 8.0f

// Empties the histogram. Every thread must call it.
FN void start_guess(Group group) {
    write_counter(&group.shared->bin_low[group.index], 0u);
    BARRIER();
}

FN void add_to_guess(Group group, float depth, u32 amount) {
    u32 bin = (u32)larger(smaller(-depth * BINS_PER_UNIT, (float)(THREADS - 1)), 0.0f);
    add_to_counter(&group.shared->bin_low[bin], amount);
}

// Returns the depth of the highest border that has at least `above` above it, and at most `below` below it. If only
// the bottom of the last bin does, it returns -INFINITE. Every thread must call it.
OUTLINED float end_guess(Group group, u32 above, u32 below) {
    BARRIER();
    u32 own = read_counter(&group.shared->bin_low[group.index]);
    Scan<u32> sums = scan<Total>(group, own);
    bool is_enough = sums.before + own >= above && sums.all - (sums.before + own) <= below;
    u32 bins_below = group_largest(group, is_enough ? THREADS - 1u - group.index : 0u);
    return bins_below != 0u ? -(float)(THREADS - bins_below) / BINS_PER_UNIT : -INFINITE;
}

// Returns a logit that the maxima of at least `count` blocks reach, or else -LARGEST. Unless a cut has removed some of
// those maxima, at least `count` tokens reach it.
OUTLINED float guess_count_from_blocks(Row row, u32 count) {
    Notes notes = notes_of(row);
    start_guess(row.group);
    // Noted depths are free of the temperature, so the bins suit a model's logits whatever it is.
    FOR_BLOCKS_TOGETHER(row.group, notes) FOR_JUDGED(notes) {
        float depth = depth_of(noted(notes, MAXIMUM, block), notes.top);
        if (first + turn < notes.blocks) add_to_guess(row.group, depth, 1u);
    }
    return larger(maximum_after(ending_of(row), notes.top + end_guess(row.group, count, NONE)), -LARGEST);
}

// Guesses a logit such that the tokens which reach it have at least `weight`, of the row's `mass`.
//
// The blocks that stay closed may hold at most `closed_part` of the weight that is to be cut away. The remainder of
// that weight allows for the low tokens of the blocks that are opened.
OUTLINED float guess_weight_from_blocks(Row row, float weight, float mass) {
    // `whole` is 2^31, the integer that stands for the row's mass in the bins.
    const float whole = 2147483648.0f, closed_part = 0.3f;
    float per_mass = whole / mass;
    Notes notes = notes_of(row);
    start_guess(row.group);
    FOR_BLOCKS_TOGETHER(row.group, notes) FOR_JUDGED(notes) {
        float depth = larger(depth_of_block(notes, block), -200.0f);
        u32 amount = (u32)(quick_power_of_two(depth * BITS_PER_NAT) * noted(notes, MASS, block) * per_mass);
        if (first + turn < notes.blocks) add_to_guess(row.group, depth, amount);
    }
    float depth = end_guess(row.group, 0u, (u32)(closed_part * larger(mass - weight, 0.0f) * per_mass));
    return larger(row->top + depth, -LARGEST);
}

// The number of octets that each thread loads for a sample.
enum { SAMPLED_OCTETS = 2 };

// Guesses a logit from a sample of octets that are spread evenly over the row. With `by_mass`, the tokens below it
// should weigh less than `amount`. Otherwise at least `amount` tokens should reach it.
//
// Both figures are made of many tokens, so a sample estimates them well. The weight above the guess is not, because a
// few tokens have most of it.
OUTLINED float guess_from_sample(Row row, bool by_mass, float amount) {
    // `allowed` is 2^19, the integer that stands for the weight that may lie below. A sampled token adds at most that
    // much, so no sum overflows.
    const float allowed = 524288.0f;
    u32 samples = SAMPLED_OCTETS * THREADS, octets = (vocab_size_of(row) + OCTET - 1u) / OCTET;
    float tokens_per_sampled = (float)octets / (float)samples, per_weight = tokens_per_sampled * allowed / amount;
    // A count is binned by noted depths, which are free of the temperature.
    float unit = by_mass ? 1.0f : row->ending.reciprocal, per_unit = row->ending.divisor, top = row->top;
    start_guess(row.group);
    FOR_SHARE(row.group, samples) {
        Octet octet = octet_at(row, (2u * at + 1u) * octets / (2u * samples) * OCTET);
        // Threads take turns to add a weight to a bin, but the hardware adds all their ones at once.
        if (by_mass) FOR_EIGHT {
            float depth = depth_of(octet.logits[place], top);
            u32 weight = (u32)smaller(quick_power_of_two(depth * BITS_PER_NAT) * per_weight, allowed);
            if (weight != 0u) add_to_guess(row.group, depth, weight);
        }
        else FOR_EIGHT add_to_guess(row.group, depth_of(octet.logits[place], top) * per_unit, 1u);
    }
    // The margins are about twice the error of the sample, and the bins' width adds to them.
    float expected = amount / tokens_per_sampled;
    u32 above = by_mass ? 0u : (u32)(expected + 2.0f * root_of(expected) + 2.0f);
    return larger(row->top + end_guess(row.group, above, by_mass ? (u32)(0.85f * allowed) : NONE) * unit, -LARGEST);
}
