// The entry points of the launches on CUDA. `cuda.rs` passes their arguments in this order.

// RESIDENT_GROUPS is how many groups of the first launch a multiprocessor should hold at once. Up to sm_90 it is the
// most that the card can hold, and the compiler would ignore a bound that asked for more. Later cards can hold more
// than 16, but the compiler for those then runs short of registers and uses local memory. So it does with 32 in the
// filters' build, whose tables need more registers.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
#define RESIDENT_GROUPS (FOR_FILTERS ? 20 : 32)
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

// The first launch has a group for each chunk of each view. Its bound makes the compiler leave registers for
// RESIDENT_GROUPS groups.
extern "C" __global__ void __launch_bounds__(LANES, RESIDENT_GROUPS)
summarise_rows(const u32 *words, float *scratch, const u32 *views) {
    Memory memory = {words, scratch, {}};
    __shared__ SharedStage stage;
    summarise(memory, words + views[blockIdx.x], blockIdx.y, gridDim.y, in_shared(&stage), threadIdx.x);
}

// As many words as fit among a kernel's arguments, which can have 4,096 bytes. `cuda.rs` has the same struct.
struct Parcel {
    u32 count;
    u32 words[1000];
};

#if FOR_STEPS

// IN_PLACE lets a kernel point into an argument. Without it, which is before CUDA 11.7 or sm_70, each thread first
// copies the argument.
#if __CUDA_ARCH__ >= 700 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1107
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

// The first launch of a small step, whose words are among its arguments and so need no upload. `views` is the place among
// them of the list of views. The grid has one more chunk than the views need, whose first group leaves the words in
// `words` for the second launch.
extern "C" __global__ void __launch_bounds__(LANES, RESIDENT_GROUPS)
summarise_parcel(const IN_PLACE Parcel parcel, u32 *words, float *scratch, u32 views) {
    __shared__ SharedStage stage;
    u32 chunks = gridDim.y - 1u;
    if (blockIdx.y == chunks) {
        for (u32 at = threadIdx.x; at < parcel.count && blockIdx.x == 0u; at += LANES) words[at] = parcel.words[at];
        return;
    }
    Memory memory = {parcel.words, scratch, {}};
    summarise(memory, parcel.words + parcel.words[views + blockIdx.x], blockIdx.y, chunks, in_shared(&stage), threadIdx.x);
}

#endif

// The second launch runs the jobs. Its bound makes the compiler leave registers for two groups on a multiprocessor.
// The filters' ops do not fit in so few, so their build gets one group.
extern "C" __global__ void __launch_bounds__(THREADS, FOR_FILTERS ? 1 : 2)
finish_rows(const u32 *words, float *scratch, float *records, u32 *kept) {
    __shared__ Shared shared;
    // The barrier with which each job starts publishes these slots.
    Memory memory = {words, scratch, {}};
    if (threadIdx.x == 0u) {
        shared.memory = memory;
        shared.outputs = {records, kept};
    }
    Row row = {{{opaque(in_shared(&shared).address)}, opaque(threadIdx.x)}, {}, {}};
    finish(row, words, blockIdx.x, gridDim.x);
}

#if FOR_FILTERS

// The third launch has a group for each tile of each row of a filter. `handovers` has the place of each job's HandOver
// arguments among the words.
extern "C" __global__ void __launch_bounds__(THREADS, 2) write_rows(const u32 *words, float *scratch, const u32 *handovers, float *rows) {
    Memory memory = {words, scratch, {}};
    __shared__ SharedTile tile;
    write_tile(memory, words + handovers[blockIdx.x], rows, blockIdx.x, blockIdx.y, in_shared(&tile), threadIdx.x);
}

// Takes the place of an upload while a graph is being captured. A graph keeps a copy of a kernel's arguments, whereas it
// would repeat an upload from host memory that has long been freed.
extern "C" __global__ void __launch_bounds__(THREADS) put_words(const Parcel parcel, u32 *words) {
    for (u32 at = threadIdx.x; at < parcel.count; at += THREADS) words[at] = parcel.words[at];
}

#endif
