// The entry points of the launches on Metal. `metal.rs` binds their buffers by these indices.

// Every launch has the words, the scratch and the tensors. Its own two buffers have the indices 2 and 3.
#define COMMON_BUFFERS                                                                          \
    device const u32 *words [[buffer(0)]], device float *scratch [[buffer(1)]],                 \
    device const u8 *tensor_0 [[buffer(4)]], device const u8 *tensor_1 [[buffer(5)]],           \
    device const u8 *tensor_2 [[buffer(6)]], device const u8 *tensor_3 [[buffer(7)]],           \
    device const u8 *tensor_4 [[buffer(8)]], device const u8 *tensor_5 [[buffer(9)]],           \
    device const u8 *tensor_6 [[buffer(10)]], device const u8 *tensor_7 [[buffer(11)]],         \
    device const u8 *tensor_8 [[buffer(12)]], device const u8 *tensor_9 [[buffer(13)]]
#define BOUND_TENSORS {{tensor_0, tensor_1, tensor_2, tensor_3, tensor_4, tensor_5, tensor_6, tensor_7, tensor_8, tensor_9}}

// The first launch has a group for each chunk of each view. Metal requires a function's position arguments to be all
// scalars or all vectors of one size, so `position` and `grid` are both uint2.
kernel void summarise_rows(COMMON_BUFFERS, device const u32 *views [[buffer(2)]],
                           uint2 position [[threadgroup_position_in_grid]], uint2 grid [[threadgroups_per_grid]],
                           u32 lane [[thread_index_in_threadgroup]]) {
    threadgroup SharedStage stage;
    BoundTensors tensors = BOUND_TENSORS;
    Memory memory = {words, scratch, &tensors};
    summarise(memory, words + views[position.x], position.y, grid.y, {&stage}, lane);
}

// The second launch runs the jobs.
kernel void finish_rows(COMMON_BUFFERS, device float *records [[buffer(2)]], device u32 *kept [[buffer(3)]],
                        u32 group_index [[threadgroup_position_in_grid]], u32 groups [[threadgroups_per_grid]],
                        u32 thread_index [[thread_index_in_threadgroup]]) {
    threadgroup Shared shared;
    BoundTensors tensors = BOUND_TENSORS;
    Memory memory = {words, scratch, &tensors};
    Row row = {{{&shared}, thread_index}, {memory}, {{records, kept}}};
    finish(row, words, group_index, groups);
}

#if FOR_FILTERS

// The third launch has a group for each tile of each row of a filter. `handovers` has the place of each job's HandOver
// arguments among the words.
kernel void write_rows(COMMON_BUFFERS, device const u32 *handovers [[buffer(2)]], device float *rows [[buffer(3)]],
                       uint2 position [[threadgroup_position_in_grid]], u32 thread_index [[thread_index_in_threadgroup]]) {
    threadgroup SharedTile tile;
    BoundTensors tensors = BOUND_TENSORS;
    Memory memory = {words, scratch, &tensors};
    write_tile(memory, words + handovers[position.x], rows, position.x, position.y, {&tile}, thread_index);
}

#endif
