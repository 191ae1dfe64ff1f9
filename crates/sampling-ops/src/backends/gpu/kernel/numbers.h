// The kernel's logic is C++14 in the files of this folder, in the order that `source.rs` gives. The
// platform files before them define the types, address spaces, loads, barrier, shuffles and atomics.
//
// A step is two launches. `summary.h` reads every logit once, on the whole card, and notes each
// block's maximum and mass. `program.h` then runs each job on one group of threads, which opens only
// the blocks that those notes cannot rule out.
//
// OUTLINED and ROLLED keep a function or a loop from being copied, so that the kernel compiles in
// seconds at first use. An array is indexed only in UNROLLED loops, so that it stays in registers.
//
// Here: constants, and arithmetic on one number. Nothing uses f64, which Metal lacks.

// This ends the enum in `codes.h`, after which Rust allows no semicolon.
;

enum {
    BLOCK = 256,
    // The group that runs a job has a thread for each token of a block.
    THREADS = BLOCK,
    LANES = 32,
    WARPS = THREADS / LANES,
    LIST_CAPACITY = 1024,
    LAST_ID = 0xffffff,
    ID_BITS = 24
};

#define NONE 0xffffffffu
#define GONE float_from_bits(0xff800000u)
#define INFINITE float_from_bits(0x7f800000u)
#define LARGEST 3.402823466e38f

FN float kept_finite(float x) { return larger(smaller(x, LARGEST), -LARGEST); }

// By bits, which no compiler setting can optimise away.
FN bool is_nan_bits(float x) { return (bits_of(x) & 0x7fffffffu) > 0x7f800000u; }

// An integer that orders as the float does, with -0 equal to +0.
FN u32 ordered(float x) {
    u32 bits = bits_of(x) == 0x80000000u ? 0u : bits_of(x);
    return bits >> 31 != 0u ? ~bits : bits | 0x80000000u;
}

FN float from_ordered(u32 key) { return float_from_bits(key >> 31 != 0u ? key & 0x7fffffffu : ~key); }

// A token's place in an order: a larger key, then a lower id, compares greater.
FN u64 rank_of(float key, u32 id) { return (u64)ordered(key) << ID_BITS | (u64)((u32)LAST_ID - id); }
FN u64 last_rank_with(float key) { return rank_of(key, LAST_ID); }
FN float key_of_rank(u64 rank) { return from_ordered((u32)(rank >> ID_BITS)); }
FN u32 id_of_rank(u64 rank) { return (u32)LAST_ID - ((u32)rank & (u32)LAST_ID); }

// The lowest float that is at least top + depth, where depth is at most 0.
FN float at_least(float top, float depth) {
    float sum = larger(top + depth, -LARGEST);
    return sum - top < depth ? smaller(from_ordered(ordered(sum) + 1u), top) : sum;
}

// Metal has neither log1p nor expm1. These undo the rounding of 1 + x, as Kahan showed.
FN float log_one_plus(float x) {
    float sum = 1.0f + x;
    return sum == 1.0f ? x : log_of(sum) * (x / (sum - 1.0f));
}

FN float exp_minus_one(float x) {
    float power = exp_of(x);
    if (power == 1.0f) return x;
    return magnitude(x) > 1.0f ? power - 1.0f : (power - 1.0f) * (x / log_of(power));
}

// logit - top, stopped where its weight has long been 0.
FN float depth_below(float logit, float top) { return larger(logit - top, -200.0f); }
FN float weight_of(float logit, float top) { return exp_of(depth_below(logit, top)); }

// A sum that carries what each addition rounded away.
struct Sum {
    float total;
    float lost;
};

FN void add_to(THREAD Sum &sum, float term) {
    float corrected = term - sum.lost;
    float total = sum.total + corrected;
    sum.lost = (total - sum.total) - corrected;
    sum.total = total;
}
