// The entry points of the two launches on CUDA. `cuda.rs` passes their arguments in this order.

// RESIDENT_GROUPS is how many groups of the first launch a multiprocessor should hold at once. Up to sm_90 it is the
// most that the card can hold, and the compiler would ignore a bound that asked for more. Later cards can hold more
// than 16, but the compiler for those then runs short of registers and uses local memory.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
#define RESIDENT_GROUPS 32
#elif __CUDA_ARCH__ == 890
#define RESIDENT_GROUPS 24
#else
#define RESIDENT_GROUPS 16
#endif

// The first launch has a group for each chunk of each view. Its bound makes the compiler leave registers for
// RESIDENT_GROUPS groups.
extern "C" __global__ void __launch_bounds__(LANES, RESIDENT_GROUPS)
summarise_rows(const u32 *words, float *scratch, const u32 *views) {
    Memory memory = {nullptr, nullptr, words, scratch};
    summarise(memory, words + views[blockIdx.x], blockIdx.y, gridDim.y, threadIdx.x);
}

// The second launch runs the jobs. Its bound makes the compiler leave registers for two groups on a multiprocessor.
extern "C" __global__ void __launch_bounds__(THREADS, 2) finish_rows(const u32 *words, float *scratch, float *records, u32 *kept) {
    __shared__ Shared shared;
    Memory memory = {nullptr, nullptr, words, scratch};
    Group group = {&shared, threadIdx.x};
    finish(memory, records, kept, group, blockIdx.x, gridDim.x);
}
