// The kernel on the CPU, for testing. It defines the same names as `cuda.h`, and then includes the kernel's source.
//
// The emulator tests the kernel's logic and its barriers, and under ThreadSanitizer the races within a group. It
// cannot test address spaces, or a GPU's rounding and speed.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "fibers.h"

namespace {

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef u32 Counter;

struct alignas(16) uint4 {
    u32 x, y, z, w;
};

struct Shared;
struct SharedStage;
struct SharedTile;

// The three launches, numbered as in `Entry` of `emulator.rs`.
enum Entry : u32 { SUMMARISE_ROWS, FINISH_ROWS, WRITE_ROWS };

// The arguments of one launch. The layout must match `Arguments` in `emulator.rs`, which explains each field.
struct Arguments {
    Entry entry;
    const u32 *words;
    float *scratch;
    // The first launch has only `places`, the second `floats` and `kept`, and the third `places` and `floats`.
    const u32 *places;
    float *floats;
    u32 *kept;
    u32 columns;
    u32 rows;
    u64 seed;
    // The number of a barrier to leave out, or -1.
    int skipped_barrier;
    // Turns a device's address into the host's, if they differ.
    const u8 *(*translate)(u64);
};

// The launch that this host thread is running. `column` and `row` are the current group's place in the grid.
struct Launch {
    Arguments arguments;
    Shared *shared;
    SharedTile *tile;
    SharedStage *stage;
    Fibers *fibers;
    u32 column;
    u32 row;
    u64 loads;
};

thread_local Launch launch;

// Waits at a barrier, unless it is the one to leave out. `site` numbers the barriers in the order of the source.
void barrier_at(int site) {
    if (site != launch.arguments.skipped_barrier) launch.fibers->barrier(site);
}

void warp_barrier_at(int site) {
    if (site != launch.arguments.skipped_barrier) launch.fibers->warp_barrier();
}

UNWATCHED void count_loads(u32 count) { launch.loads += count; }

#define FOR_STEPS 1
#define FOR_FILTERS 1
#define FN inline
#define OUTLINED inline
#define ROLLED
#define UNROLLED
#define METHOD
#define GLOBAL
#define SHARED
#define THREAD
#define BARRIER() barrier_at(__COUNTER__)
#define WARP_BARRIER() warp_barrier_at(__COUNTER__)
#define COUNT_LOADS(count) count_loads(count)

// A pointer to a T in shared memory. It is a plain pointer here, and has a type of its own because CUDA's is not.
template <typename T> struct InShared {
    SHARED T *pointer;
    METHOD SHARED T *operator->() const { return pointer; }
};

template <typename T> FN InShared<T> in_shared(SHARED T *pointer) { return {pointer}; }

// A value that every thread of a group has alike. Here each thread keeps its own copy, and the slot in shared memory,
// where CUDA keeps the value, is unused.
template <typename T> struct Carried {
    typedef u32 Slot;
    T own;
    METHOD T value(SHARED const Slot &) const { return own; }
};

FN u32 bits_of(float x) {
    u32 bits;
    std::memcpy(&bits, &x, sizeof bits);
    return bits;
}

FN float float_from_bits(u32 bits) {
    float x;
    std::memcpy(&x, &bits, sizeof x);
    return x;
}

FN float float_from_half(u16 bits) {
    u32 sign = u32(bits >> 15) << 31, rest = u32(bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00) return float_from_bits(sign | 0x7f800000u | rest);
    // The product corrects the exponent's bias, for subnormal numbers too.
    return float_from_bits(sign | rest) * float_from_bits((127u + 112u) << 23);
}

FN float larger(float a, float b) { return a > b || b != b ? a : b; }
FN float smaller(float a, float b) { return a < b || b != b ? a : b; }
FN float magnitude(float x) { return std::fabs(x); }
FN float quick_power_of_two(float x) { return x < -126.0f ? 0.0f : std::exp2(x); }
FN float quick_log_two(float x) { return std::log2(x); }
FN float fused(float a, float b, float c) { return std::fma(a, b, c); }
FN float rounded_down(float x) { return std::floor(x); }
FN float exp_of(float x) { return std::exp(x); }
FN float log_of(float x) { return std::log(x); }
FN float root_of(float x) { return std::sqrt(x); }
FN float power_of(float x, float y) { return std::pow(x, y); }

struct Tensors {};
FN const u8 *locate(Tensors, u64 address) {
    return launch.arguments.translate != nullptr ? launch.arguments.translate(address) : reinterpret_cast<const u8 *>(address);
}

// A GPU faults on a 16-byte load that is not aligned, so the emulator aborts on one.
FN uint4 load_chunk(const u8 *address) {
    if (reinterpret_cast<uintptr_t>(address) % sizeof(uint4) != 0) std::abort();
    return *reinterpret_cast<const uint4 *>(address);
}

// The emulated prefetch really reads a byte, so that AddressSanitizer checks the address.
FN void prefetch(const u8 *address) { (void)*static_cast<const volatile u8 *>(address); }

// Collects every lane's vote as a bit of `votes[0]`.
UNWATCHED void count_votes(u64 *votes) {
    for (int lane = 1; lane < Fibers::WARP; lane++) votes[0] |= votes[lane] << lane;
}

// Leaves the largest of all the lanes' values in `values[0]`.
UNWATCHED void find_largest(u64 *values) {
    for (int lane = 1; lane < Fibers::WARP; lane++) values[0] = values[lane] > values[0] ? values[lane] : values[0];
}

// Leaves the sum of all the lanes' values in `values[0]`.
UNWATCHED void find_total(u64 *values) {
    for (int lane = 1; lane < Fibers::WARP; lane++) values[0] += values[lane];
}

FN u32 from_lane(u32 value, u32 lane) { return u32(launch.fibers->exchange(value, int(lane), nullptr)); }
FN u64 from_lane(u64 value, u32 lane) { return launch.fibers->exchange(value, int(lane), nullptr); }
FN u32 ballot(bool vote) { return u32(launch.fibers->exchange(vote, 0, count_votes)); }
FN u32 largest_in_warp(u32 value) { return u32(launch.fibers->exchange(value, 0, find_largest)); }
FN u32 total_in_warp(u32 value) { return u32(launch.fibers->exchange(value, 0, find_total)); }
FN u32 highest_bit(u32 bits) { return 31u - u32(__builtin_clz(bits)); }
FN u32 count_bits(u32 bits) { return u32(__builtin_popcount(bits)); }
FN u32 add_to_counter(Counter *counter, u32 amount) { return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED); }
FN u32 read_counter(Counter *counter) { return __atomic_load_n(counter, __ATOMIC_RELAXED); }
FN void write_counter(Counter *counter, u32 value) { __atomic_store_n(counter, value, __ATOMIC_RELAXED); }
FN void set_bits(u32 *word, u32 bits) { __atomic_fetch_or(word, bits, __ATOMIC_RELAXED); }

// This namespace holds the fold that the GPUs use, so that some launches can test it.
namespace by_shuffles {
FN u32 from_lane(u32 value, u32 lane) { return ::from_lane(value, lane); }
#include "shuffles.h"
}  // namespace by_shuffles

// Folds each run of WIDTH values into its first, with the joins in the same order as in `shuffles.h`.
template <typename Join, u32 WIDTH, typename Word> UNWATCHED void fold_all(u64 *values) {
    for (u64 *run = values; run < values + Fibers::WARP; run += WIDTH) {
        for (u32 step = WIDTH / 2; step > 0; step /= 2) {
            for (u32 lane = 0; lane < step; lane++) run[lane] = Join().of(Word(run[lane]), Word(run[lane + step]));
        }
    }
}

// Each shuffle switches through every fiber of a warp, which is slow. So only one seed in 16 folds by shuffles. The
// others fold in one meeting of the warp, with the same result.
template <typename Join, u32 WIDTH, typename Word> FN Word fold_lanes(Word value, u32 lane) {
    if (launch.arguments.seed % 16 == 1) return by_shuffles::fold_lanes<Join, WIDTH>(value, lane);
    return Word(launch.fibers->exchange(value, int(lane / WIDTH * WIDTH), fold_all<Join, WIDTH, Word>));
}

#include "../kernel/codes.h"
#include "../kernel/numbers.h"
#include "../kernel/source.h"
#include "../kernel/edits.h"
#include "../kernel/tables.h"
#include "../kernel/state.h"
#include "../kernel/group.h"
#include "../kernel/notes.h"
#include "../kernel/summary.h"
#include "../kernel/changes.h"
#include "../kernel/ending.h"
#include "../kernel/row.h"
#include "../kernel/walk.h"
#include "../kernel/rescan.h"
#include "../kernel/restart.h"
#include "../kernel/statistics.h"
#include "../kernel/list.h"
#include "../kernel/revise.h"
#include "../kernel/guess.h"
#include "../kernel/bins.h"
#include "../kernel/search.h"
#include "../kernel/prefix.h"
#include "../kernel/sorted.h"
#include "../kernel/long_list.h"
#include "../kernel/cuts.h"
#include "../kernel/noise.h"
#include "../kernel/draw.h"
#include "../kernel/records.h"
#include "../kernel/trials.h"
#include "../kernel/watermarks.h"
#include "../kernel/filters.h"
#include "../kernel/program.h"
#include "../kernel/write.h"

static_assert(int(THREADS) == int(Fibers::COUNT) && int(LANES) == int(Fibers::WARP), "the group's shape");
static_assert(sizeof(Shared) <= 32 * 1024, "Metal has no more threadgroup memory");

// The body of each fiber, which plays one thread of the current group.
void run_thread() {
    const Arguments &given = launch.arguments;
    Memory memory = {given.words, given.scratch, {}};
    u32 index = u32(launch.fibers->index());
    Row row = {{{launch.shared}, index}, {memory}, {{given.floats, given.kept}}};
    if (given.entry == FINISH_ROWS) return finish(row, given.words, launch.column, given.columns);
    const u32 *own_words = given.words + given.places[launch.column];
    if (given.entry == SUMMARISE_ROWS) summarise(memory, own_words, launch.row, given.rows, {launch.stage}, index);
    else write_tile(memory, own_words, given.floats, launch.column, launch.row, {launch.tile}, index);
}

}  // namespace

// Runs each group of one launch in turn. Returns how many logits were loaded, or -1 if the threads fell out of step.
extern "C" int64_t sampling_emulate(const Arguments *arguments) {
    bool is_first = arguments->entry == SUMMARISE_ROWS;
    std::unique_ptr<Shared> shared(arguments->entry == FINISH_ROWS ? new Shared : nullptr);
    std::unique_ptr<SharedTile> tile(arguments->entry == WRITE_ROWS ? new SharedTile : nullptr);
    std::unique_ptr<SharedStage> stage(is_first ? new SharedStage : nullptr);
    launch = {*arguments, shared.get(), tile.get(), stage.get(), &Fibers::of_this_thread(), 0, 0, 0};
    u64 seed = arguments->seed;
    for (launch.column = 0; launch.column < arguments->columns; launch.column++) {
        for (launch.row = 0; launch.row < arguments->rows; launch.row++, seed++) {
            // A GPU's shared memory starts with whatever was there.
            if (shared) std::memset(shared.get(), int(seed * 37), sizeof(Shared));
            if (tile) std::memset(tile.get(), int(seed * 37), sizeof(SharedTile));
            if (!launch.fibers->run(run_thread, is_first ? int(LANES) : int(THREADS), seed)) return -1;
        }
    }
    return int64_t(launch.loads);
}
