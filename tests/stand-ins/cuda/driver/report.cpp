#include "report.h"

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

namespace stand_in {

namespace {

std::atomic<uint64_t> totals[COUNTS];
thread_local uint64_t own_counts[COUNTS];

// benches/gpu/report knows the stand-in by the start of the first line.
__attribute__((destructor)) void print_totals() {
    std::fprintf(stderr,
                 "stand-in CUDA driver: %" PRIu64 " uploads, %" PRIu64 " downloads of %" PRIu64 " bytes, %" PRIu64 " waits\n"
                 "launches: %" PRIu64 " ours, %" PRIu64 " candle's\n",
                 totals[UPLOADS].load(), totals[DOWNLOADS].load(), totals[DOWNLOADED_BYTES].load(), totals[WAITS].load(),
                 totals[OUR_LAUNCHES].load(), totals[CANDLES_LAUNCHES].load());
}

}  // namespace

void complain(const char *message) { std::fprintf(stderr, "stand-in CUDA driver: %s\n", message); }

void fault(const char *message) {
    complain(message);
    std::abort();
}

void count(Count what, uint64_t amount) {
    own_counts[what] += amount;
    totals[what] += amount;
}

void count_upload(uint64_t bytes) {
    count(UPLOADS);
    count(UPLOADED_BYTES, bytes);
    own_counts[LARGEST_UPLOAD] = std::max(own_counts[LARGEST_UPLOAD], bytes);
}

// For the tests: writes the calling thread's counts, and starts them again from 0.
extern "C" void stand_in_take_counts(uint64_t *counts) {
    std::copy_n(own_counts, COUNTS, counts);
    std::fill_n(own_counts, COUNTS, 0);
}

}  // namespace stand_in
