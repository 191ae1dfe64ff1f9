// The kernel's constants, and arithmetic on single numbers. This comment also introduces the whole kernel.
//
// The kernel's logic is C++14 in the files of this folder, which are joined in the order that `source.rs` gives.
// The platform files before them define the types, address spaces, loads, barrier, shuffles and atomics. Nothing
// uses f64, which Metal lacks.
//
// A step is two launches. `summary.h` reads every logit once, on the whole card, and takes notes on each block, such as
// its maximum and mass. `program.h` then runs each job on one group of threads, which opens only the blocks that those
// notes cannot rule out. A filter that returns whole rows has a third launch, `write.h`, in which the whole card writes
// them.
//
// The source is built twice, with one of the macros FOR_STEPS and FOR_FILTERS set to 1 and the other to 0. Neither
// build then spends registers or compile time on the other's ops. The emulator sets both.
//
// These words have one meaning throughout:
// - A block is 256 consecutive tokens, and an octet is 8. To open a block is to load its logits.
// - A group is the threads that share memory and barriers. A warp is 32 of them that can shuffle values, and a lane
//   is one thread of a warp.
// - A survivor is a token that has not been removed. A removed token's logit is GONE, which is -infinity.
// - The top of a row is its largest logit. A token's depth is its logit less the top, and its weight is exp(depth).
//   A mass is a sum of weights.
// - A rank is a u64 that holds a token's key and id, as `rank_of` makes it. A better token has a greater rank.
//
// A function that combines values across the whole group contains a barrier, so every thread of the group must call
// it together. One that combines values across a warp must be called by the whole warp.
//
// One group runs a job's ops one after another, so its time is the latency of its instructions, and a branch takes as
// long as ten others. Much of the code therefore computes both sides of a choice and selects one, and joins conditions
// with & and | where && and || would branch.
//
// OUTLINED and ROLLED keep a function or a loop from being copied, so that the kernel compiles in seconds at first
// use. An array is indexed only in UNROLLED loops, so that it stays in registers.

// This semicolon ends the enum in `codes.h`. It cannot be in that file, because Rust does not allow it.
;

// The first words of an op: its code, its number of arguments, and the detail that it needs of the row, which for a
// wide row is that of its notes, and for a list is its order. The arguments follow.
enum { OP_CODE, OP_LENGTH, OP_NEEDS, OP_HEADER };

enum {
    BLOCK = 256,
    // The group that runs a job has a thread for each token of a block.
    THREADS = BLOCK,
    LANES = 32,
    WARPS = THREADS / LANES,
    // The most tokens that a row can have as a list in shared memory.
    LIST_CAPACITY = 1024
};

// NONE stands for a missing token or place. LARGEST is the largest finite float, so every survivor's logit is at
// least -LARGEST.
#define NONE 0xffffffffu
#define GONE float_from_bits(0xff800000u)
#define INFINITE float_from_bits(0x7f800000u)
#define LARGEST 3.402823466e38f
// NO_RANK is above every token's rank.
#define NO_RANK (~(u64)0)
// BITS_PER_NAT is log2(e), which turns a depth into an exponent of two. NATS_PER_BIT is its inverse.
#define BITS_PER_NAT 1.44269504f
#define NATS_PER_BIT 0.69314718f

// Clamps x to the finite floats, so that an overflow cannot remove a token or make it infinite.
FN float kept_finite(float x) { return larger(smaller(x, LARGEST), -LARGEST); }

// Tests for a NaN by its bits, which no compiler setting can optimise away.
FN bool is_nan_bits(float x) { return (bits_of(x) & 0x7fffffffu) > 0x7f800000u; }

// Returns an integer that orders as the float does, with -0 equal to +0. `from_ordered` is its inverse.
FN u32 ordered(float x) {
    u32 bits = bits_of(x) == 0x80000000u ? 0u : bits_of(x);
    return bits ^ ((u32)((int)bits >> 31) | 0x80000000u);
}

FN float from_ordered(u32 key) { return float_from_bits(key ^ ((u32)((int)~key >> 31) | 0x80000000u)); }

// Packs a key, which is usually a logit, and a token id into one integer. A larger key gives a greater rank, and of
// equal keys the lower id does. So no two tokens tie, and one comparison orders them.
FN u64 rank_of(float key, u32 id) { return (u64)ordered(key) << 32 | ~id; }
// Returns the lowest rank that has this key. A token reaches that rank exactly when its key is at least `key`.
FN u64 last_rank_with(float key) { return rank_of(key, NONE); }
FN float key_of_rank(u64 rank) { return from_ordered((u32)(rank >> 32)); }
FN u32 id_of_rank(u64 rank) { return ~(u32)rank; }

// Returns the lowest float that is at least top + depth, where depth is at most 0. The plain sum could round down,
// and so admit a token that is too deep.
FN float at_least(float top, float depth) {
    float sum = larger(top + depth, -LARGEST);
    return sum - top < depth ? smaller(from_ordered(ordered(sum) + 1u), top) : sum;
}

// Returns x / divisor, where `reciprocal` is 1 / divisor and neither is near the ends of the range. One correction of
// the product by its exact remainder gives the very quotient that a division does, with no branch. Only where x is
// below 1e-30 in size, so that the remainder underflows, can its last bit differ.
FN float quotient(float x, float divisor, float reciprocal) {
    float product = x * reciprocal;
    return magnitude(product) <= LARGEST ? fused(fused(-product, divisor, x), reciprocal, product) : product;
}

// Returns ln(1 + x), accurately for small x. Metal has no log1p, so this uses Kahan's correction for the rounding
// of 1 + x.
FN float log_one_plus(float x) {
    float sum = 1.0f + x;
    return sum == 1.0f ? x : log_of(sum) * (x / (sum - 1.0f));
}

// Returns exp(x) - 1, accurately for small x. Metal has no expm1, so this uses Kahan's correction for the rounding
// of exp(x).
FN float exp_minus_one(float x) {
    float power = exp_of(x);
    if (power == 1.0f) return x;
    return magnitude(x) > 1.0f ? power - 1.0f : (power - 1.0f) * (x / log_of(power));
}

// Returns the depth of a logit that is at most `top`. A filter's row can have +infinity, whose depth is 0.
FN float depth_of(float logit, float top) { return FOR_FILTERS && logit == INFINITE ? 0.0f : logit - top; }

// Returns a logit's depth, but no less than -200, where a weight has long been 0. The depth of a removed token is
// therefore finite, and its product with a weight of 0 is not NaN.
FN float depth_below(float logit, float top) { return larger(depth_of(logit, top), -200.0f); }
FN float weight_of(float logit, float top) { return exp_of(depth_below(logit, top)); }

// A compensated (Kahan) sum. `lost` carries what the last addition rounded away into the next one.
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
