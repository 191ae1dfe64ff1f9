// The entry points of the launches on CUDA. `cuda.rs` passes their arguments in this order.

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

// Returns a value that the compiler must keep in a register. It would otherwise fetch a thread's number or a shared
// address from a special register at every use, which takes as long as a load.
FN u32 opaque(u32 value) {
    asm volatile("mov.u32 %0, %0;" : "+r"(value));
    return value;
}

// Returns the group's one T in shared memory.
template <typename T> FN InShared<T> in_shared() {
    __shared__ T only;
    InShared<T> pointer = {opaque((u32)__cvta_generic_to_shared(&only))};
    return pointer;
}

// The first launch has a group for each chunk of each view. Its bound makes the compiler leave registers for
// RESIDENT_GROUPS groups.
extern "C" __global__ void __launch_bounds__(LANES, RESIDENT_GROUPS)
summarise_rows(const u32 *words, float *scratch, const u32 *views) {
    Memory memory = {words, scratch, {}};
    summarise(memory, words + views[blockIdx.x], blockIdx.y, gridDim.y, in_shared<SharedStage>(), threadIdx.x);
}

// The second launch runs the jobs. Its bound makes the compiler leave registers for two groups on a multiprocessor.
// The filters' ops do not fit in so few, so their build gets one group.
extern "C" __global__ void __launch_bounds__(THREADS, FOR_FILTERS ? 1 : 2)
finish_rows(const u32 *words, float *scratch, float *records, u32 *kept) {
    Memory memory = {words, scratch, {}};
    Group group = {in_shared<Shared>(), in_shared<SharedChain>(), opaque(threadIdx.x)};
    finish(memory, records, kept, group, blockIdx.x, gridDim.x);
}

#if FOR_FILTERS

// The third launch has a group for each tile of each row of a filter. `handovers` has the place of each job's HandOver
// arguments among the words.
extern "C" __global__ void __launch_bounds__(THREADS) write_rows(const u32 *words, float *scratch, const u32 *handovers, float *rows) {
    Memory memory = {words, scratch, {}};
    write_tile(memory, words + handovers[blockIdx.x], rows, blockIdx.x, blockIdx.y, in_shared<SharedTile>(), in_shared<SharedChain>(), threadIdx.x);
}

// As many words as fit among a kernel's arguments, which can have 4,096 bytes. `filtering/cuda.rs` has the same struct.
struct Parcel {
    u32 count;
    u32 words[1000];
};

// Takes the place of an upload while a graph is being captured. A graph keeps a copy of a kernel's arguments, whereas it
// would repeat an upload from host memory that has long been freed.
extern "C" __global__ void __launch_bounds__(THREADS) put_words(const Parcel parcel, u32 *words) {
    for (u32 at = threadIdx.x; at < parcel.count; at += THREADS) words[at] = parcel.words[at];
}

#endif
