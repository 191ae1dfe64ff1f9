// A stand-in for the CUDA driver library, for tests only. An unmodified `cuda` build loads it, so
// the real launcher runs with no card. Our kernels run on the emulator, and any other is an error.
//
// It has the calls that cudarc makes for candle and for us. `build` makes every other one fail.
// It keeps no time, as its speed says nothing of a card's.

#include <cuda.h>

#include <string>

#include "../../../crates/sampling-ops/src/backends/gpu/platform/emulator.cpp"
#include "memory.h"
#include "stream.h"

namespace {

#include "../../../benches/yardstick/src/read.h"

// Some tests take a card of their own.
enum { CARDS = 8 };

// As `Counts` in ../stand_in.rs.
enum Count { LAUNCHES, UPLOADS, DOWNLOADS, COPIES, ALLOCATIONS, PINNED_ALLOCATIONS, WAITS, MODULES, DOWNLOADED_BYTES, FIRST_GROUPS, LOADS, COUNTS };
const char *const COUNT_NAMES[COUNTS] = {"launches", "uploads", "downloads", "copies on the device",
                                         "allocations", "pinned allocations", "waits", "modules", "bytes downloaded",
                                         "groups that summarise", "logits loaded"};

// Never destroyed, as other threads can still be calling when the process exits.
struct Driver {
    DeviceMemory memory;
    PinnedMemory pinned;
    std::mutex mutex;
    std::deque<Stream> streams;
    std::atomic<u64> totals[COUNTS];
    char contexts[CARDS];
} &driver = *new Driver();

thread_local CUcontext current_context;
thread_local Stream *own_streams[CARDS];
thread_local u64 own_counts[COUNTS];
thread_local CUresult allocation_result, module_result;

void count(Count what, u64 amount = 1) {
    own_counts[what] += amount;
    driver.totals[what] += amount;
}

__attribute__((destructor)) void print_totals() {
    if (driver.totals[MODULES] == 0) return;
    std::string line = "stand-in CUDA driver:";
    for (int what = 0; what < COUNTS; what++) {
        line += (what == 0 ? " " : ", ") + std::to_string(driver.totals[what]) + " " + COUNT_NAMES[what];
    }
    std::fprintf(stderr, "%s\n", line.c_str());
}

Stream *new_stream() {
    std::lock_guard<std::mutex> lock(driver.mutex);
    driver.streams.emplace_back();
    return &driver.streams.back();
}

Stream &stream_of(CUstream handle) {
    if (handle == nullptr || handle == CU_STREAM_LEGACY) fault("the legacy stream, which orders all others, was used");
    if (handle != CU_STREAM_PER_THREAD) return *reinterpret_cast<Stream *>(handle);
    if (current_context == nullptr) fault("a thread's own stream was used with no current context");
    Stream *&own = own_streams[reinterpret_cast<char *>(current_context) - driver.contexts];
    return *(own != nullptr ? own : own = new_stream());
}

Event event_of(CUevent handle) {
    std::lock_guard<std::mutex> lock(driver.mutex);
    return *reinterpret_cast<Event *>(handle);
}

// These break the stand-in on purpose, so that `.ci/driver` can show that the tests would notice.
int broken(const char *variable) {
    const char *value = std::getenv(variable);
    return value != nullptr ? std::atoi(value) : -1;
}

char SUMMARISE_ROWS, FINISH_ROWS, READ_CHUNKS;

// Taken before each launch, as a lock inside it would order the fibers and so hide their races.
thread_local std::vector<DeviceMemory::Span> spans;

const u8 *translate(u64 address) {
    for (const DeviceMemory::Span &span : spans) {
        if (address - span.address < span.bytes) return span.start + (address - span.address);
    }
    fault("a kernel reads device memory that is not allocated");
}

template <typename T> T *on_host(CUdeviceptr address) {
    return address != 0 ? reinterpret_cast<T *>(driver.memory.find(address)) : nullptr;
}

void emulate(CUdeviceptr words, CUdeviceptr scratch, CUdeviceptr views, CUdeviceptr records, CUdeviceptr kept, u32 columns, u32 rows) {
    static std::atomic<u64> seed{0};
    static const int skipped_barrier = broken("STAND_IN_SKIPS_BARRIER");
    spans = driver.memory.spans();
    Arguments arguments = {on_host<u32>(words), on_host<float>(scratch), on_host<u32>(views), on_host<float>(records),
                           on_host<u32>(kept), columns, rows, seed++ / 2, skipped_barrier, translate};
    int64_t loads = sampling_emulate(&arguments);
    if (loads < 0) fault("the kernel's threads fell out of step");
    count(LOADS, u64(loads));
}

void read_chunks(CUdeviceptr input, CUdeviceptr output, u32 chunks, u32 writes, u32 threads) {
    const Chunk *first = reinterpret_cast<Chunk *>(driver.memory.find(input, chunks * sizeof(Chunk)));
    u32 *folds = reinterpret_cast<u32 *>(driver.memory.find(output, threads * sizeof(u32)));
    for (u32 index = 0; index < threads; index++) read_share(first, folds, chunks, writes, index, threads);
}

template <typename T> CUresult answer(T *place, T value) {
    *place = value;
    return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

// For the tests. Each acts on the calling thread alone.

void stand_in_take_counts(u64 *counts) {
    std::copy(own_counts, own_counts + COUNTS, counts);
    std::fill(own_counts, own_counts + COUNTS, 0);
}

void stand_in_set_results(CUresult of_allocations, CUresult of_module_loads) {
    allocation_result = of_allocations;
    module_result = of_module_loads;
}

// Cards and contexts.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char **text) { return answer(text, "from the stand-in driver"); }
CUresult cuDeviceGet(CUdevice *card, int ordinal) { return ordinal < CARDS ? answer(card, ordinal) : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice card) { return answer(context, reinterpret_cast<CUcontext>(driver.contexts + card)); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return answer(context, current_context); }
CUresult cuCtxSetCurrent(CUcontext context) { return answer(&current_context, context); }

CUresult cuDeviceGetName(char *name, int length, CUdevice) {
    std::snprintf(name, size_t(length), "stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    return attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED ? answer(value, 1) : CUDA_ERROR_NOT_SUPPORTED;
}

// Streams and events.

CUresult cuStreamCreate(CUstream *stream, unsigned) { return answer(stream, reinterpret_cast<CUstream>(new_stream())); }
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }

// A capture records nothing here. Any work that is queued during one is a fault.
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) { return answer(&stream_of(stream).is_capturing, true); }

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    stream_of(stream).is_capturing = false;
    return answer<CUgraph>(graph, nullptr);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return answer(status, stream_of(stream).is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuEventCreate(CUevent *event, unsigned) { return answer(event, reinterpret_cast<CUevent>(new Event)); }
CUresult cuEventQuery(CUevent event) { return event_of(event).is_complete() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; }

CUresult cuEventElapsedTime(float *milliseconds, CUevent, CUevent) { return answer(milliseconds, std::nanf("")); }

CUresult cuEventDestroy(CUevent event) {
    delete reinterpret_cast<Event *>(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    Stream &stream = stream_of(handle);
    std::lock_guard<std::mutex> lock(driver.mutex);
    return answer(reinterpret_cast<Event *>(event), Event{&stream, stream.length()});
}

CUresult cuEventSynchronize(CUevent handle) {
    static const bool is_skipped = broken("STAND_IN_SKIPS_EVENT_WAITS") > 0;
    Event event = event_of(handle);
    if (event.is_complete() || is_skipped) return CUDA_SUCCESS;
    count(WAITS);
    event.wait();
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent handle, unsigned) {
    Event event = event_of(handle);
    if (!event.is_complete()) stream_of(stream).queue([=] { event.wait(); });
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    count(WAITS);
    stream_of(stream).drain();
    return CUDA_SUCCESS;
}

// cudarc calls this when it makes a context's first stream, to order it after this thread's own.
// Draining other threads' streams too would be right, but would hide faults in tests beside it.
CUresult cuCtxSynchronize() { return cuStreamSynchronize(CU_STREAM_PER_THREAD); }

// Memory.

CUresult cuMemAllocAsync(CUdeviceptr *result, size_t bytes, CUstream stream) {
    // cuMemAlloc refuses zero bytes, and so does Metal, so nothing may count on getting them.
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    if (allocation_result != CUDA_SUCCESS) return allocation_result;
    count(ALLOCATIONS);
    CUdeviceptr address = driver.memory.reserve(bytes);
    stream_of(stream).queue([=] { driver.memory.commit(address); });
    return answer(result, address);
}

CUresult cuMemAlloc(CUdeviceptr *result, size_t bytes) {
    if (allocation_result != CUDA_SUCCESS) return allocation_result;
    count(ALLOCATIONS);
    driver.memory.commit(*result = driver.memory.reserve(bytes));
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    driver.memory.release(address);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    stream_of(stream).queue([=] { driver.memory.release(address); });
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **result, size_t bytes, unsigned) {
    count(PINNED_ALLOCATIONS);
    return answer(result, driver.pinned.allocate(bytes));
}

CUresult cuMemFreeHost(void *address) {
    driver.pinned.release(address);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    stream_of(stream).queue([=] { std::memset(driver.memory.find(to, bytes), value, bytes); });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    count(COPIES);
    stream_of(stream).queue([=] { std::memcpy(driver.memory.find(to, bytes), driver.memory.find(from, bytes), bytes); });
    return CUDA_SUCCESS;
}

// Pinned memory is read when the copy runs. Pageable memory is staged before the call returns.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    count(UPLOADS);
    PinnedMemory::Hold source = driver.pinned.hold(from);
    if (!source) {
        const unsigned char *first = static_cast<const unsigned char *>(from);
        source = std::make_shared<std::vector<unsigned char>>(first, first + bytes);
        from = source->data();
    }
    stream_of(stream).queue([to, from, bytes, source] { std::memcpy(driver.memory.find(to, bytes), from, bytes); });
    return CUDA_SUCCESS;
}

// A copy to pageable memory has landed when the call returns, which candle relies on.
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    count(DOWNLOADS);
    count(DOWNLOADED_BYTES, bytes);
    PinnedMemory::Hold target = driver.pinned.hold(to);
    if (target.use_count() > 2) fault("a copy to pinned memory that a queued copy still uses");
    stream_of(stream).queue([to, from, bytes, target] { std::memcpy(to, driver.memory.find(from, bytes), bytes); });
    return target ? CUDA_SUCCESS : cuStreamSynchronize(stream);
}

// Kernels.

CUresult cuModuleLoadData(CUmodule *module, const void *ptx) {
    if (module_result != CUDA_SUCCESS) return module_result;
    count(MODULES);
    return answer(module, reinterpret_cast<CUmodule>(new std::string(static_cast<const char *>(ptx))));
}

CUresult cuModuleUnload(CUmodule module) {
    delete reinterpret_cast<std::string *>(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *c_name) {
    std::string name = c_name;
    char *kernel = name == "summarise_rows" ? &SUMMARISE_ROWS : name == "finish_rows" ? &FINISH_ROWS : name == "read_chunks" ? &READ_CHUNKS : nullptr;
    if (kernel == nullptr) {
        std::fprintf(stderr, "stand-in CUDA driver: %s is not a kernel that it can run\n", c_name);
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    if (reinterpret_cast<std::string *>(module)->find(".entry " + name + "(") == std::string::npos) return CUDA_ERROR_NOT_FOUND;
    return answer(function, reinterpret_cast<CUfunction>(kernel));
}

CUresult cuLaunchKernel(CUfunction function, unsigned columns, unsigned rows, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned, CUstream stream, void **arguments, void **) {
    char *kernel = reinterpret_cast<char *>(function);
    bool is_first = kernel == &SUMMARISE_ROWS;
    bool is_sound = columns > 0 && rows > 0 && rows <= (is_first ? 65535 : 1) && threads == (is_first ? LANES : THREADS);
    if (!is_sound || grid_z * block_y * block_z != 1) return CUDA_ERROR_INVALID_VALUE;
    count(LAUNCHES);
    auto buffer = [=](int place) { return *static_cast<CUdeviceptr *>(arguments[place]); };
    CUdeviceptr first = buffer(0), second = buffer(1);
    if (is_first) {
        CUdeviceptr views = buffer(2);
        count(FIRST_GROUPS, u64(columns) * rows);
        stream_of(stream).queue([=] { emulate(first, second, views, 0, 0, columns, rows); });
    } else if (kernel == &FINISH_ROWS) {
        CUdeviceptr records = buffer(2), kept = buffer(3);
        stream_of(stream).queue([=] { emulate(first, second, 0, records, kept, columns, 1); });
    } else {
        u32 chunks = *static_cast<u32 *>(arguments[2]), writes = *static_cast<u32 *>(arguments[3]);
        stream_of(stream).queue([=] { read_chunks(first, second, chunks, writes, columns * threads); });
    }
    return CUDA_SUCCESS;
}

}  // extern "C"
