// Writing a job's record, which holds what the host has asked for. `record.rs` and `program/record.rs` read it.

// The statuses of a job, numbered as in `program/record.rs`.
enum { DRAWN, HAS_NAN, NO_TOKEN, NEEDS_HOST, BAD_DRAFT };
// Places in a record's header, and then the lengths of that header and of a listing's header.
enum { STATUS, TOKEN, DRAFT_SUM, RANK = 5, SHARE_BEFORE, HEADER, LISTING_HEADER = 4 };

// Sets the job's token. Only later ops read it, after their barriers.
FN void set_token(Row row, u32 token) {
    if (row.group.index == 0u) row.group.shared->token = token;
}

// The two numbers that turn a logit into a logprob: logit - top - log_mass. With both 0, a logit stays as it is.
struct Normalizer {
    float top;
    float log_mass;
};

// Returns the normalizer that the latest Measure op found.
FN Normalizer normalizer_of(Row row) {
    Normalizer normalizer = {row.group.shared->measured_top, row.group.shared->measured_log_mass};
    return normalizer;
}

// Sets the normalizer from the row. Without `needs_mass`, it leaves logits as they are.
OUTLINED void measure(Row row, bool needs_mass) {
    bool has_mass = needs_mass && row->top != GONE;
    float mass = has_mass ? mass_of(row) : 1.0f;
    if (row.group.index != 0u) return;
    row.group.shared->measured_top = has_mass ? row->top : 0.0f;
    row.group.shared->measured_log_mass = log_of(mass);
    row.group.shared->measured_mass = mass;
}

FN float normalized(Normalizer normalizer, float logit) {
    return by_affine(affine(normalizer.top, 1.0f, normalizer.log_mass), logit);
}

// Writes a listing at `record`, which must be full of GONE.
//
// `asked` is the number of best tokens to list, the number of named tokens, and then the named tokens' ids. The
// listing is `logit`, the count of logits that reach it, the normalizer, the named tokens' logits, and then the ids
// and the logits of the best tokens. The host normalises and sorts them.
OUTLINED void write_listing(Row row, float logit, Normalizer normalizer, GLOBAL const u32 *asked, GLOBAL float *record) {
    u32 top = asked[0], named = asked[1];
    float rank = logit == GONE ? (float)vocab_size_of(row) : count_from(row, logit);
    if (row.group.index == 0u) {
        record[0] = logit;
        record[1] = rank;
        record[2] = normalizer.top;
        record[3] = normalizer.log_mass;
    }
    FOR_SHARE(row.group, named) record[LISTING_HEADER + at] = logit_of(row, asked[2u + at]);
    if (top == 0u || row->top == GONE) return;

    GLOBAL float *ids = record + LISTING_HEADER + named;
    Prefix prefix = first_ranks(row, top);
    FOR_SHARE(row.group, prefix.listed) {
        ids[at] = (float)id_of_rank(row.group.shared->list[at]);
        ids[top + at] = key_of_rank(row.group.shared->list[at]);
    }
    if (prefix.listed != 0u) return;

    // The best tokens did not come as a list, so they go straight into the record, in any order.
    reset_gathered(row.group);
    float least = key_of_rank(prefix.last);
    FOR_SURVIVORS(row, least) {
        if (rank_of(walk.item.logit, walk.item.id) < prefix.last) continue;
        u32 place = add_to_counter(&row.group.shared->gathered, 1u);
        if (place >= top) continue;
        ids[place] = (float)walk.item.id;
        ids[top + place] = walk.item.logit;
    }
}

// Writes the mass of each block of a wide row, against the row's top.
OUTLINED void write_masses(Row row, GLOBAL float *masses) {
    Notes notes = notes_of(row);
    FOR_OWN_BLOCKS(row.group, notes) masses[block] = mass_of_block(notes, block);
}

// Writes the token's place in the order by logit, and the total probability of the tokens before it. The place
// counts from 1, and is 0 if the token does not survive.
OUTLINED void write_standing(Row row, u32 token, GLOBAL float *record) {
    float logit = shared_logit_of(row, token), mass = mass_of(row), count = 0.0f;
    Sum weight = {0.0f, 0.0f};
    if (logit != GONE) FOR_SURVIVORS(row, logit) {
        if (rank_of(walk.item.logit, walk.item.id) <= rank_of(logit, token)) continue;
        count += 1.0f;
        add_to(weight, weight_of(walk.item.logit, row->top));
    }
    Pair before = group_sums(row.group, count, weight.total);
    if (row.group.index != 0u) return;
    record[RANK] = logit != GONE ? before.first + 1.0f : 0.0f;
    record[SHARE_BEFORE] = before.second / mass;
}

// Writes the whole row as it now stands, with GONE for each removed token.
OUTLINED void write_row(Row row, GLOBAL float *logits) {
    if (!is_list(row)) {
        FOR_SHARE(row.group, (vocab_size_of(row) + OCTET - 1u) / OCTET) {
            Octet octet = octet_at(row, at * OCTET);
            FOR_EIGHT if (at * OCTET + place < vocab_size_of(row)) logits[at * OCTET + place] = octet.logits[place];
        }
        return;
    }
    FOR_SHARE(row.group, vocab_size_of(row)) logits[at] = GONE;
    BARRIER();
    FOR_SHARE(row.group, row->listed) logits[id_of_rank(row.group.shared->list[at])] = key_of_rank(row.group.shared->list[at]);
}

// The number of tokens whose bits one float of a record holds exactly, which is three octets.
enum { BITS_OF_FLOAT = 24 };

// Writes which tokens survive. For a list that is its length, and then its ids in any order. For a wide row, the first
// float stays GONE, and each later one is an integer with the bits of BITS_OF_FLOAT tokens.
OUTLINED void write_survivors(Row row, GLOBAL float *record) {
    if (is_list(row)) {
        if (row.group.index == 0u) record[0] = (float)row->listed;
        FOR_SHARE(row.group, row->listed) record[1u + at] = (float)id_of_rank(row.group.shared->list[at]);
        return;
    }
    FOR_SHARE(row.group, (vocab_size_of(row) + BITS_OF_FLOAT - 1u) / BITS_OF_FLOAT) {
        u32 bits = 0;
        ROLLED for (u32 ahead = 0; ahead < BITS_OF_FLOAT; ahead += OCTET) {
            Octet octet = octet_at(row, at * BITS_OF_FLOAT + ahead);
            FOR_EIGHT bits |= octet.logits[place] != GONE ? 1u << (ahead + place) : 0u;
        }
        record[1u + at] = (float)bits;
    }
}
