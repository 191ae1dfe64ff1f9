// The driver's calls that allocate, free and copy memory.

#include <cstring>

#include "card.h"

namespace stand_in {

// Never destroyed, as other threads can still be calling when the process exits.
PinnedMemory &pinned = *new PinnedMemory;

namespace {

thread_local bool is_out_of_memory;

CUresult check_allocation(size_t bytes) {
    // cuMemAlloc refuses zero bytes, and so does Metal, so nothing may count on getting them.
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    return is_out_of_memory ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

// The driver waits for all of a card's work before it frees memory, as any of that work might use it.
CUresult wait_before_freeing(Card &card) {
    count(WAITS);
    card.drain();
    return card.status();
}

Card &owner_of(CUdeviceptr address) {
    for (int ordinal = 0; ordinal < CARDS; ordinal++) {
        if (card_with_ordinal(ordinal).memory.owns(address)) return card_with_ordinal(ordinal);
    }
    fault("a host address was given as a device address");
}

// Queues work on memory of the stream's own card. A real driver can reach across cards for some of
// these calls, but code that does so without asking has lost track of the current context.
CUresult queue_on_own_memory(Stream &stream, std::initializer_list<CUdeviceptr> addresses, Work work) {
    for (CUdeviceptr address : addresses) {
        if (!stream.card.memory.owns(address)) return refuse(CUDA_ERROR_INVALID_VALUE, "a copy uses memory that is not its card's");
    }
    stream.card.queue(stream, std::move(work));
    return CUDA_SUCCESS;
}

// Either address is null if it could not be reached, and the card has then failed.
void copy_bytes(void *to, const void *from, size_t bytes) {
    if (to != nullptr && from != nullptr) std::memcpy(to, from, bytes);
}

}  // namespace

extern "C" {

// For the tests: whether the calling thread's allocations on a card fail.
void stand_in_set_out_of_memory(bool is_out) { is_out_of_memory = is_out; }

CUresult cuMemAlloc(CUdeviceptr *result, size_t bytes) {
    return on_current_card([=](Card &card) {
        if (CUresult error = check_allocation(bytes)) return error;
        count(ALLOCATIONS);
        CUdeviceptr address = card.memory.reserve(bytes);
        card.memory.commit(address, bytes);
        return answer(result, address);
    });
}

CUresult cuMemAllocAsync(CUdeviceptr *result, size_t bytes, CUstream handle) {
    return on_stream(handle, [=](Stream &stream) {
        if (CUresult error = check_allocation(bytes)) return error;
        count(ALLOCATIONS);
        Card &card = stream.card;
        CUdeviceptr address = card.memory.reserve(bytes);
        card.queue(stream, [&card, address, bytes] { card.memory.commit(address, bytes); });
        return answer(result, address);
    });
}

CUresult cuMemFree(CUdeviceptr address) {
    Card &card = owner_of(address);
    if (CUresult error = wait_before_freeing(card)) return error;
    card.memory.release(address);
    return CUDA_SUCCESS;
}

// cudarc drops a buffer without making its context current, so a thread that uses both cards can name the
// other card's stream here. The driver takes that, and so the free is in the order of the wrong stream.
// The stand-in would run it long before the lazy work that uses the buffer, so it leaks the buffer instead.
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
    return on_stream(handle, [=](Stream &stream) {
        Card &card = stream.card;
        if (&owner_of(address) == &card) card.queue(stream, [&card, address] { card.memory.release(address); });
        return CUDA_SUCCESS;
    });
}

CUresult cuMemHostAlloc(void **result, size_t bytes, unsigned flags) {
    return on_current_card([=](Card &) {
        count(PINNED_ALLOCATIONS);
        return answer(result, pinned.allocate(bytes, (flags & CU_MEMHOSTALLOC_DEVICEMAP) != 0));
    });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *result, void *address, unsigned flags) {
    return on_current_card([=](Card &) {
        if (flags != 0 || !pinned.is_mapped(address)) return refuse(CUDA_ERROR_INVALID_VALUE, "the memory was not allocated to be mapped");
        return answer(result, reinterpret_cast<CUdeviceptr>(address) + PinnedMemory::MAPPING);
    });
}

CUresult cuMemFreeHost(void *address) {
    return on_current_card([=](Card &card) {
        if (CUresult error = wait_before_freeing(card)) return error;
        pinned.release(address);
        return CUDA_SUCCESS;
    });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream handle) {
    return on_stream(handle, [=](Stream &stream) {
        return queue_on_own_memory(stream, {to}, [=, &card = stream.card] {
            if (unsigned char *start = card.reach(to, bytes)) std::memset(start, value, bytes);
        });
    });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream handle) {
    return on_stream(handle, [=](Stream &stream) {
        count(COPIES);
        return queue_on_own_memory(stream, {to, from}, [=, &card = stream.card] {
            copy_bytes(card.reach(to, bytes), card.reach(from, bytes), bytes);
        });
    });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source, size_t bytes, CUstream handle) {
    return on_stream(handle, [=](Stream &stream) {
        count(COPIES);
        stream.card.queue(stream, [=] {
            copy_bytes(reinterpret_cast<Card *>(target)->reach(to, bytes), reinterpret_cast<Card *>(source)->reach(from, bytes), bytes);
        });
        return CUDA_SUCCESS;
    });
}

// Pinned memory is read when the copy runs. Pageable memory is staged before the call returns.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream handle) {
    return on_stream(handle, [=](Stream &stream) {
        count_upload(bytes);
        const unsigned char *source = static_cast<const unsigned char *>(from);
        PinnedMemory::Hold held = pinned.hold(source);
        if (held == nullptr) {
            if (stream.is_capturing) fault("a graph captured an upload from pageable memory, which a replay would read again");
            held = std::make_shared<Bytes>(source, source + bytes);
            source = held->data();
        }
        return queue_on_own_memory(stream, {to}, [to, source, bytes, held, &card = stream.card] {
            copy_bytes(card.reach(to, bytes), source, bytes);
        });
    });
}

// A copy to pageable memory has landed when the call returns, which candle relies on.
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream handle) {
    return on_stream(handle, [=](Stream &stream) {
        count(DOWNLOADS);
        count(DOWNLOADED_BYTES, bytes);
        PinnedMemory::Hold held = pinned.hold(to);
        if (held != nullptr) pinned.begin_download(to);
        CUresult queued = queue_on_own_memory(stream, {from}, [to, from, bytes, held, &card = stream.card] {
            copy_bytes(to, card.reach(from, bytes), bytes);
            if (held != nullptr) pinned.end_download(to);
        });
        return queued != CUDA_SUCCESS || held != nullptr ? queued : cuStreamSynchronize(handle);
    });
}

}  // extern "C"

}  // namespace stand_in
