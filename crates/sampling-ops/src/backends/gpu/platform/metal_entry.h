// The entry points of the two launches on Metal. `metal.rs` binds their buffers by these indices.

// The first launch has a group for each chunk of each view. Metal requires a function's position arguments to be all
// scalars or all vectors of one size, so `position` and `grid` are both uint2.
kernel void summarise_rows(device const u8 *logits [[buffer(0)]], device const u8 *drafts [[buffer(1)]],
                           device const u32 *words [[buffer(2)]], device float *scratch [[buffer(3)]],
                           device const u32 *views [[buffer(4)]], uint2 position [[threadgroup_position_in_grid]],
                           uint2 grid [[threadgroups_per_grid]], u32 lane [[thread_index_in_threadgroup]]) {
    Memory memory = {logits, drafts, words, scratch};
    summarise(memory, words + views[position.x], position.y, grid.y, lane);
}

// The second launch runs the jobs.
kernel void finish_rows(device const u8 *logits [[buffer(0)]], device const u8 *drafts [[buffer(1)]],
                        device const u32 *words [[buffer(2)]], device float *scratch [[buffer(3)]],
                        device float *records [[buffer(4)]], device u32 *kept [[buffer(5)]],
                        u32 group_index [[threadgroup_position_in_grid]], u32 groups [[threadgroups_per_grid]],
                        u32 thread_index [[thread_index_in_threadgroup]]) {
    threadgroup Shared shared;
    Memory memory = {logits, drafts, words, scratch};
    Group group = {&shared, thread_index};
    finish(memory, records, kept, group, group_index, groups);
}
