// The sampler's kernels, which run on the emulator, and the benchmark's reading kernel.

#include "kernels.h"
#include "platform/emulator.cpp"

namespace {

#include "benches/yardstick/src/read.h"

}  // namespace

namespace stand_in {

namespace {

template <typename T> T argument(const Launch &launch, int place) { return *static_cast<T *>(launch.arguments[place]); }

template <typename T> T *on_host(Card &card, CUdeviceptr address, size_t bytes = 1) {
    return address != 0 ? reinterpret_cast<T *>(card.reach(address, bytes)) : nullptr;
}

// The sampler's kernels find rows by addresses in their programs, and look each one up as they run. A lock
// would order the fibers and so hide their races, so they look in this copy, made before each launch.
thread_local std::vector<DeviceMemory::Span> readable;
thread_local bool has_read_elsewhere;

const u8 *find_row(u64 address) {
    for (const DeviceMemory::Span &span : readable) {
        if (address - span.address < span.bytes) return span.start + (address - span.address);
    }
    // The launch runs to its end on the longest possible row of zeros, and then fails its card.
    alignas(16) static u8 zeros[size_t(128) << 20];
    has_read_elsewhere = true;
    return zeros;
}

// The buffers of any of the sampler's three launches. Those that it does not have are 0.
struct Buffers {
    CUdeviceptr words, scratch, places, floats, kept;
    // Where the floats are if they are in the host's pinned memory.
    float *pinned_floats = nullptr;
};

// The layout is that of `Parcel` in the kernel's cuda_entry.h.
struct Parcel {
    u32 count;
    u32 words[1000];
};

void unpack(Card &card, const Parcel &parcel, CUdeviceptr target) {
    if (u32 *words = on_host<u32>(card, target, parcel.count * sizeof(u32))) std::copy_n(parcel.words, parcel.count, words);
}

void emulate(Card &card, Entry entry, Buffers buffers, grid::Dim groups) {
    // This variable breaks the kernel on purpose, so that CI can show that the tests would notice.
    static const char *const skipped_barrier = std::getenv("STAND_IN_SKIPS_BARRIER");
    // A step is two launches, which get the same seed for the order of their threads.
    static std::atomic<u64> launches{0};

    Arguments arguments = {entry,
                           on_host<u32>(card, buffers.words),
                           on_host<float>(card, buffers.scratch),
                           on_host<u32>(card, buffers.places),
                           buffers.pinned_floats != nullptr ? buffers.pinned_floats : on_host<float>(card, buffers.floats),
                           on_host<u32>(card, buffers.kept),
                           groups.x,
                           groups.y,
                           launches++ / 2,
                           skipped_barrier != nullptr ? std::atoi(skipped_barrier) : -1,
                           find_row};
    if (card.status() != CUDA_SUCCESS) return;
    readable = card.memory.spans();
    has_read_elsewhere = false;
    int64_t loads = sampling_emulate(&arguments);
    if (loads < 0) fault("the kernel's threads fell out of step");
    if (has_read_elsewhere) card.fail(CUDA_ERROR_ILLEGAL_ADDRESS, "the kernel reads a row that is not allocated on its card");
    count(LOADS, u64(loads));
}

bool has_groups_of(const Launch &launch, unsigned threads) {
    return launch.group_size.x == threads && launch.group_size.y * launch.group_size.z * launch.groups.z == 1;
}

Work summarise_rows(Card &card, const Launch &launch) {
    if (!has_groups_of(launch, LANES)) return {};
    auto buffer = [&](int place) { return argument<CUdeviceptr>(launch, place); };
    Buffers buffers = {buffer(0), buffer(1), buffer(2), 0, 0};
    count(FIRST_GROUPS, u64(launch.groups.x) * launch.groups.y);
    return [&card, buffers, groups = launch.groups] { emulate(card, SUMMARISE_ROWS, buffers, groups); };
}

Work summarise_parcel(Card &card, const Launch &launch) {
    if (!has_groups_of(launch, LANES) || launch.groups.y < 2) return {};
    CUdeviceptr words = argument<CUdeviceptr>(launch, 1);
    Buffers buffers = {words, argument<CUdeviceptr>(launch, 2), words + argument<u32>(launch, 3) * sizeof(u32), 0, 0};
    // The grid's last chunk only copies the words.
    grid::Dim groups = launch.groups;
    groups.y--;
    count(FIRST_GROUPS, u64(groups.x) * groups.y);
    return [&card, parcel = argument<Parcel>(launch, 0), buffers, groups] {
        unpack(card, parcel, buffers.words);
        emulate(card, SUMMARISE_ROWS, buffers, groups);
    };
}

Work finish_rows(Card &card, const Launch &launch) {
    if (!has_groups_of(launch, THREADS) || launch.groups.y != 1) return {};
    auto buffer = [&](int place) { return argument<CUdeviceptr>(launch, place); };
    Buffers buffers = {buffer(0), buffer(1), 0, buffer(2), buffer(3)};
    float *mapped = reinterpret_cast<float *>(buffers.floats - PinnedMemory::MAPPING);
    PinnedMemory::Hold held = pinned.hold(mapped);
    if (held != nullptr) {
        pinned.begin_download(mapped);
        buffers.pinned_floats = mapped;
    }
    return [&card, buffers, held, groups = launch.groups] {
        emulate(card, FINISH_ROWS, buffers, groups);
        if (held != nullptr) pinned.end_download(buffers.pinned_floats);
    };
}

Work write_rows(Card &card, const Launch &launch) {
    if (!has_groups_of(launch, THREADS)) return {};
    auto buffer = [&](int place) { return argument<CUdeviceptr>(launch, place); };
    Buffers buffers = {buffer(0), buffer(1), buffer(2), buffer(3), 0};
    return [&card, buffers, groups = launch.groups] { emulate(card, WRITE_ROWS, buffers, groups); };
}

Work put_words(Card &card, const Launch &launch) {
    if (!has_groups_of(launch, THREADS) || launch.groups.x * launch.groups.y != 1) return {};
    return [&card, parcel = argument<Parcel>(launch, 0), target = argument<CUdeviceptr>(launch, 1)] { unpack(card, parcel, target); };
}

Work read_chunks(Card &card, const Launch &launch) {
    if (!has_groups_of(launch, THREADS) || launch.groups.y != 1) return {};
    CUdeviceptr input = argument<CUdeviceptr>(launch, 0);
    CUdeviceptr output = argument<CUdeviceptr>(launch, 1);
    u32 chunks = argument<u32>(launch, 2);
    u32 writes = argument<u32>(launch, 3);
    u32 threads = launch.groups.x * THREADS;
    return [=, &card] {
        const Chunk *first = on_host<Chunk>(card, input, chunks * sizeof(Chunk));
        u32 *folds = on_host<u32>(card, output, threads * sizeof(u32));
        if (card.status() != CUDA_SUCCESS) return;
        for (u32 index = 0; index < threads; index++) read_share(first, folds, chunks, writes, index, threads);
    };
}

}  // namespace

Kernel our_kernel(const std::string &name) {
    if (name == "summarise_rows") return summarise_rows;
    if (name == "summarise_parcel") return summarise_parcel;
    if (name == "finish_rows") return finish_rows;
    if (name == "write_rows") return write_rows;
    if (name == "put_words") return put_words;
    if (name == "read_chunks") return read_chunks;
    return {};
}

}  // namespace stand_in
