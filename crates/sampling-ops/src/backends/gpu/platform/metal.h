// What the kernel needs from its platform, for Metal. `cuda.h` defines the same names, and says what each is for.
//
// The shader must be compiled without fast maths, which assumes that nothing is infinite. Even then Metal would
// fuse a product into a sum, and so round otherwise than the CPU kernel does. The pragma forbids that, and must
// come before any code.

#pragma METAL fp contract(off)

#include <metal_stdlib>

typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef metal::atomic_uint Counter;

#define FN inline
#define OUTLINED static __attribute__((noinline, unused))
#define ROLLED _Pragma("clang loop unroll(disable)")
#define UNROLLED _Pragma("clang loop unroll(full)")
#define METHOD
#define GLOBAL device
#define SHARED threadgroup
#define THREAD thread
#define BARRIER() metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device)
#define WARP_BARRIER() metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup)
#define COUNT_LOADS(count) (void)0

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

FN u32 bits_of(float x) { return as_type<u32>(x); }
FN float float_from_bits(u32 bits) { return as_type<float>(bits); }
FN float float_from_half(u16 bits) { return (float)as_type<half>(bits); }

FN float larger(float a, float b) { return metal::precise::fmax(a, b); }
FN float smaller(float a, float b) { return metal::precise::fmin(a, b); }
FN float magnitude(float x) { return metal::precise::fabs(x); }
FN float quick_power_of_two(float x) { return metal::fast::exp2(x); }
FN float quick_log_two(float x) { return metal::fast::log2(x); }
FN float fused(float a, float b, float c) { return metal::precise::fma(a, b, c); }
FN float rounded_down(float x) { return metal::precise::floor(x); }
FN float exp_of(float x) { return metal::precise::exp(x); }
FN float log_of(float x) { return metal::precise::log(x); }
FN float root_of(float x) { return metal::precise::sqrt(x); }
FN float power_of(float x, float y) { return metal::precise::pow(x, y); }

// The buffers of the tensors that a launch reads. `launch.rs` has their number as MOST_BOUND_TENSORS.
struct BoundTensors {
    GLOBAL const u8 *buffers[10];
};
typedef THREAD const BoundTensors *Tensors;

// Turns an address into a pointer. On Metal its highest byte is a tensor's index, and the rest is an offset into that
// tensor's buffer.
FN GLOBAL const u8 *locate(Tensors tensors, u64 address) { return tensors->buffers[address >> 56] + (address << 8 >> 8); }
FN uint4 load_chunk(GLOBAL const u8 *address) { return *(GLOBAL const uint4 *)address; }
FN void prefetch(GLOBAL const u8 *) {}

FN u32 from_lane(u32 value, u32 lane) { return metal::simd_shuffle(value, (u16)lane); }
FN u32 ballot(bool vote) { return (u32)(metal::simd_vote::vote_t)metal::simd_ballot(vote); }
FN u32 largest_in_warp(u32 value) { return metal::simd_max(value); }
FN u32 total_in_warp(u32 value) { return metal::simd_sum(value); }
FN u32 highest_bit(u32 bits) { return 31u - metal::clz(bits); }
FN u32 count_bits(u32 bits) { return metal::popcount(bits); }
FN u32 add_to_counter(SHARED Counter *counter, u32 amount) {
    return metal::atomic_fetch_add_explicit(counter, amount, metal::memory_order_relaxed);
}
FN u32 read_counter(SHARED Counter *counter) { return metal::atomic_load_explicit(counter, metal::memory_order_relaxed); }
FN void write_counter(SHARED Counter *counter, u32 value) {
    metal::atomic_store_explicit(counter, value, metal::memory_order_relaxed);
}
FN void set_bits(GLOBAL u32 *word, u32 bits) {
    metal::atomic_fetch_or_explicit((GLOBAL metal::atomic_uint *)word, bits, metal::memory_order_relaxed);
}
