// What the stand-in says: its complaints, and its counts of what it was asked to do.
#pragma once

#include <cstdint>

namespace stand_in {

// Explains an error that a call is about to return.
void complain(const char *message);

// Ends the program, for a fault that a real card might not report and that no caller should be able to swallow.
[[noreturn]] void fault(const char *message);

// The order is that of `Counts` in tests/driver/stand_in.rs.
enum Count {
    OUR_LAUNCHES,
    CANDLES_LAUNCHES,
    UPLOADS,
    DOWNLOADS,
    COPIES,
    ALLOCATIONS,
    PINNED_ALLOCATIONS,
    WAITS,
    MODULES,
    UPLOADED_BYTES,
    LARGEST_UPLOAD,
    DOWNLOADED_BYTES,
    FIRST_GROUPS,
    LOADS,
    COUNTS
};

// Adds to the calling thread's count, and to the total that is printed at exit.
void count(Count what, uint64_t amount = 1);

// Counts an upload and its size.
void count_upload(uint64_t bytes);

}  // namespace stand_in
