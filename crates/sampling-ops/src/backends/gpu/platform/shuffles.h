// Folding a warp's lanes by shuffles, which CUDA and Metal do alike.

// Shuffles a 64-bit value, as two halves.
FN u64 from_lane(u64 value, u32 lane) { return (u64)from_lane((u32)(value >> 32), lane) << 32 | from_lane((u32)value, lane); }

// Joins the values of each run of WIDTH lanes, and gives every lane of the run the result. At each step a lane
// joins with the one whose number differs in one bit, so the order of the joins is fixed. The whole warp must call
// it.
template <typename Join, u32 WIDTH, typename Word> FN Word fold_lanes(Word value, u32 lane) {
    UNROLLED for (u32 step = WIDTH / 2u; step > 0u; step /= 2u) value = Join().of(value, from_lane(value, lane ^ step));
    return value;
}
