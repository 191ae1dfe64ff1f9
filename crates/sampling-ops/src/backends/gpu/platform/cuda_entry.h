// A multiprocessor holds 32 groups at most, and this leaves registers for all of them.
extern "C" __global__ void __launch_bounds__(LANES, 32) summarise_rows(const u32 *words, float *scratch, const u32 *views) {
    Memory memory = {nullptr, nullptr, words, scratch};
    summarise(memory, words + views[blockIdx.x], blockIdx.y, gridDim.y, threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) finish_rows(const u32 *words, float *scratch, float *records, u32 *kept) {
    __shared__ Shared shared;
    Memory memory = {nullptr, nullptr, words, scratch};
    Group group = {&shared, threadIdx.x};
    finish(memory, records, kept, group, blockIdx.x, gridDim.x);
}
