// The cards, and the driver's calls about cards and contexts.

#include "card.h"

#include <cstdio>

namespace stand_in {

thread_local Card *current_card;

Card &card_with_ordinal(int ordinal) {
    // The architectures differ, so that machine code for one card is refused by the other. The cards are
    // never destroyed, as other threads can still be calling when the process exits.
    static Card *const cards[CARDS] = {new Card(0, 90), new Card(1, 86)};
    return *cards[ordinal];
}

void Card::fail(CUresult error, const char *reason) {
    CUresult none = CUDA_SUCCESS;
    if (first_error.compare_exchange_strong(none, error)) complain(reason);
}

unsigned char *Card::reach(CUdeviceptr address, size_t bytes) {
    unsigned char *found = memory.find(address, bytes);
    if (found == nullptr) fail(CUDA_ERROR_ILLEGAL_ADDRESS, "queued work uses memory that is not allocated on its card");
    return found;
}

Stream &Card::new_stream(bool is_blocking) {
    std::lock_guard<std::mutex> lock(mutex);
    return made_streams.emplace_back(*this, is_blocking);
}

std::vector<Stream *> Card::streams() {
    std::lock_guard<std::mutex> lock(mutex);
    std::vector<Stream *> all = {&null_stream};
    for (Stream &stream : made_streams) all.push_back(&stream);
    return all;
}

void Card::queue(Stream &stream, Work work) {
    if (stream.is_capturing) return stream.captured.push_back(std::move(work));
    auto follow = [&](Stream &other) {
        Mark end = Mark::at_end_of(other);
        if (&other != &stream && other.is_blocking && !end.is_reached()) stream.push([end] { end.wait(); });
    };
    if (&stream == &null_stream) {
        for (Stream *other : streams()) follow(*other);
    } else if (stream.is_blocking) {
        follow(null_stream);
    }
    stream.push([this, work = std::move(work)] {
        if (status() == CUDA_SUCCESS) work();
    });
}

void Card::drain() {
    for (Stream *stream : streams()) Mark::at_end_of(*stream).wait();
}

bool Card::has_capturing_blocking_stream() {
    for (Stream *stream : streams()) {
        if (stream->is_blocking && stream->is_capturing) return true;
    }
    return false;
}

Stream *stream_of(CUstream handle) {
    bool is_null_stream = handle == nullptr || handle == CU_STREAM_LEGACY;
    if (!is_null_stream && handle != CU_STREAM_PER_THREAD) return reinterpret_cast<Stream *>(handle);
    if (current_card == nullptr) return nullptr;
    if (is_null_stream) return &current_card->null_stream;

    thread_local Stream *own_streams[CARDS];
    Stream *&own = own_streams[current_card->ordinal];
    if (own == nullptr) own = &current_card->new_stream(true);
    return own;
}

extern "C" {

// For the tests: makes a card one of another generation.
void stand_in_set_architecture(int ordinal, int architecture) { card_with_ordinal(ordinal).architecture = architecture; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult, const char **text) { return answer(text, "from the stand-in driver"); }

CUresult cuDeviceGetCount(int *cards) { return answer(cards, CARDS); }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return ordinal >= 0 && ordinal < CARDS ? answer(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}

// `is_stand_in` in sampling-ops knows the stand-in by this name.
CUresult cuDeviceGetName(char *name, int length, CUdevice) {
    std::snprintf(name, size_t(length), "stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    int architecture = card_with_ordinal(device).architecture;
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return answer(value, architecture / 10);
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return answer(value, architecture % 10);
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return answer(value, 1);
        default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return answer(context, reinterpret_cast<CUcontext>(&card_with_ordinal(device)));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *context) { return answer(context, reinterpret_cast<CUcontext>(current_card)); }

CUresult cuCtxSetCurrent(CUcontext context) { return answer(&current_card, reinterpret_cast<Card *>(context)); }

CUresult cuCtxSynchronize() {
    return on_current_card([](Card &card) {
        count(WAITS);
        card.drain();
        return card.status();
    });
}

}  // extern "C"

}  // namespace stand_in
