// What the kernel needs from its platform, for CUDA. NVRTC compiles it, and has no standard headers. `metal.h` and
// `emulator.cpp` define the same names.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef u32 Counter;

// FN marks a function that is inlined, and OUTLINED one that is compiled once. ROLLED and UNROLLED go before a
// loop.
#define FN __device__ __forceinline__
#define OUTLINED __device__ __noinline__
#define ROLLED _Pragma("unroll 1")
#define UNROLLED _Pragma("unroll")
#define METHOD FN
// GLOBAL, SHARED and THREAD name the address space that a pointer leads to. Only Metal needs them.
#define GLOBAL
#define SHARED
#define THREAD
// BARRIER waits for the whole group, and WARP_BARRIER for the warp. Each orders the memory accesses of those threads.
#define BARRIER() __syncthreads()
#define WARP_BARRIER() __syncwarp()
// Only the emulator counts the logits that are loaded.
#define COUNT_LOADS(count) (void)0

// A pointer to a T in shared memory. On CUDA it is the 32-bit address there, by which even a function that is not
// inlined reaches the memory with the quick instructions.
template <typename T> struct InShared {
    u32 address;
    METHOD T *operator->() const { return (T *)__cvta_shared_to_generic(address); }
};

template <typename T> FN InShared<T> in_shared(T *pointer) { return {(u32)__cvta_generic_to_shared(pointer)}; }

// A value that every thread of a group has alike, and that is passed through many calls. On CUDA a copy for each call
// would use up the registers, so the value is kept in a slot of shared memory, which one thread must fill first.
template <typename T> struct Carried {
    typedef T Slot;
    METHOD T value(const Slot &slot) const { return slot; }
};

FN u32 bits_of(float x) { return __float_as_uint(x); }
FN float float_from_bits(u32 bits) { return __uint_as_float(bits); }
FN float float_from_half(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

// Given a NaN and a number, `larger` and `smaller` return the number.
FN float larger(float a, float b) { return fmaxf(a, b); }
FN float smaller(float a, float b) { return fminf(a, b); }
FN float magnitude(float x) { return fabsf(x); }
// Returns the hardware's approximation of 2^x, which flushes a subnormal result to 0.
FN float quick_power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
// Returns the hardware's approximation of log2(x), which is within 1e-6 of it near x = 1.
FN float quick_log_two(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
// Returns a * b + c with a single rounding.
FN float fused(float a, float b, float c) { return fmaf(a, b, c); }
FN float rounded_down(float x) { return floorf(x); }
FN float exp_of(float x) { return expf(x); }
FN float log_of(float x) { return logf(x); }
FN float root_of(float x) { return sqrtf(x); }
FN float power_of(float x, float y) { return powf(x, y); }

// Turns an address into a pointer. The address is the card's own, so a launch can read any number of tensors, and needs
// to know nothing of them.
struct Tensors {};
FN const u8 *locate(Tensors, u64 address) { return (const u8 *)address; }
// Loads 16 bytes, from an address that must be a multiple of 16.
FN uint4 load_chunk(const u8 *address) { return __ldg((const uint4 *)address); }
FN void prefetch(const u8 *address) { asm volatile("prefetch.global.L1 [%0];" : : "l"(address)); }

// Returns the `value` that lane number `lane` gave. The whole warp must call it.
FN u32 from_lane(u32 value, u32 lane) { return __shfl_sync(0xffffffffu, value, (int)lane); }
// Returns a bit for each lane whose `vote` is true. The whole warp must call it.
FN u32 ballot(bool vote) { return __ballot_sync(0xffffffffu, vote); }
// Gives every lane the largest `value` of the warp. The whole warp must call it.
FN u32 largest_in_warp(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(0xffffffffu, value);
#else
    UNROLLED for (int step = 16; step > 0; step /= 2) value = max(value, __shfl_xor_sync(0xffffffffu, value, step));
    return value;
#endif
}
// Gives every lane the sum of the warp's values. The whole warp must call it.
FN u32 total_in_warp(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(0xffffffffu, value);
#else
    UNROLLED for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffffu, value, step);
    return value;
#endif
}
// Returns the index of the highest set bit. `bits` must not be 0.
FN u32 highest_bit(u32 bits) {
    asm("bfind.u32 %0, %0;" : "+r"(bits));
    return bits;
}
FN u32 count_bits(u32 bits) { return (u32)__popc(bits); }
// Adds to a counter atomically, and returns the value that it had before.
FN u32 add_to_counter(Counter *counter, u32 amount) { return atomicAdd(counter, amount); }
FN u32 read_counter(Counter *counter) { return *(volatile Counter *)counter; }
FN void write_counter(Counter *counter, u32 value) { *(volatile Counter *)counter = value; }
// Sets bits of a word in the card's memory, atomically.
FN void set_bits(u32 *word, u32 bits) { atomicOr(word, bits); }
