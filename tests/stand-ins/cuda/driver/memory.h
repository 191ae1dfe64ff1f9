// A card's memory, kept apart from the host's, and the host's pinned memory.
#pragma once

#include <cuda.h>

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "report.h"

namespace stand_in {

using Bytes = std::vector<unsigned char>;

// As f32 and bf16 this is about 8e37, as f16 it is NaN, and as a token id it is past any vocabulary.
const unsigned char POISON = 0x7e;

#if defined(__SANITIZE_ADDRESS__)
// The sanitizer has guards of its own, which also see reads.
const size_t GUARD_BYTES = 0;
#else
const size_t GUARD_BYTES = 256;
#endif

// A device address is no host address, so host code that follows one crashes. No address is given
// out twice, so a use after a free is seen. New memory is poisoned, and guarded at both ends.
class DeviceMemory {
public:
    explicit DeviceMemory(int ordinal) : first(0x0de0000000000000ull + ordinal * RANGE), next(first) {}

    // Whether an address is in this card's range, allocated or not.
    bool owns(CUdeviceptr address) const { return address - first < RANGE; }

    // The address is known at once, but is not usable until the stream reaches `commit`.
    CUdeviceptr reserve(size_t bytes) {
        std::lock_guard<std::mutex> lock(mutex);
        CUdeviceptr address = next;
        next += (bytes + 511) / 256 * 256;
        blocks[address].bytes = bytes;
        return address;
    }

    // Each replay of a graph commits the same address again.
    void commit(CUdeviceptr address, size_t bytes) {
        std::lock_guard<std::mutex> lock(mutex);
        Block &block = blocks[address];
        block.bytes = bytes;
        block.guarded.assign(block.bytes + 2 * GUARD_BYTES, POISON);
    }

    void release(CUdeviceptr address) {
        std::lock_guard<std::mutex> lock(mutex);
        auto found = blocks.find(address);
        if (found == blocks.end() || found->second.guarded.empty()) fault("a free of memory that is not allocated");
        const Bytes &guarded = found->second.guarded;
        for (size_t at = 0; at != GUARD_BYTES; at++) {
            if (guarded[at] != POISON || guarded[guarded.size() - 1 - at] != POISON) fault("a write outside an allocation");
        }
        blocks.erase(found);
    }

    // Where `bytes` at a device address really are. Null if they are another card's, have been freed,
    // reach past their allocation, or have yet to be allocated by another stream.
    unsigned char *find(CUdeviceptr address, size_t bytes) {
        std::lock_guard<std::mutex> lock(mutex);
        auto found = blocks.upper_bound(address);
        if (found == blocks.begin()) return nullptr;
        --found;
        size_t offset = address - found->first;
        Block &block = found->second;
        if (offset + bytes > block.bytes || block.guarded.empty()) return nullptr;
        return block.guarded.data() + GUARD_BYTES + offset;
    }

    struct Span {
        CUdeviceptr address;
        size_t bytes;
        const unsigned char *start;
    };

    // Every allocation that can be read now, latest first.
    std::vector<Span> spans() {
        std::lock_guard<std::mutex> lock(mutex);
        std::vector<Span> all;
        for (auto it = blocks.rbegin(); it != blocks.rend(); ++it) {
            if (!it->second.guarded.empty()) all.push_back({it->first, it->second.bytes, it->second.guarded.data() + GUARD_BYTES});
        }
        return all;
    }

private:
    static constexpr CUdeviceptr RANGE = 1ull << 48;

    struct Block {
        size_t bytes;
        // Empty until the block is committed.
        Bytes guarded;
    };

    const CUdeviceptr first;
    CUdeviceptr next;
    std::mutex mutex;
    std::map<CUdeviceptr, Block> blocks;
};

// Host memory that a card can read and write while the host goes on.
class PinnedMemory {
public:
    // The stand-in gives the card another address for pinned memory than the host has, which is this much higher. So code
    // that takes one for the other fails.
    static constexpr CUdeviceptr MAPPING = 0x0db0000000000000ull;

    // Each queued copy or launch keeps a Hold on its block, so the number of them tells whether a block is in use.
    using Hold = std::shared_ptr<Bytes>;

    void *allocate(size_t bytes, bool is_mapped) {
        Hold block = std::make_shared<Bytes>(bytes, POISON);
        std::lock_guard<std::mutex> lock(mutex);
        blocks[block->data()] = block;
        if (is_mapped) mapped.insert(block->data());
        return block->data();
    }

    void release(void *address) {
        std::lock_guard<std::mutex> lock(mutex);
        auto found = blocks.find(static_cast<unsigned char *>(address));
        if (found == blocks.end()) fault("a free of pinned memory that is not allocated");
        if (found->second.use_count() > 1) fault("a free of pinned memory that a queued copy still uses");
        mapped.erase(found->first);
        blocks.erase(found);
    }

    // Whether a block starts at this address, and was allocated for the card to reach.
    bool is_mapped(const void *address) {
        std::lock_guard<std::mutex> lock(mutex);
        return mapped.count(address) != 0;
    }

    // The block that has an address, or null if the address is pageable.
    Hold hold(const void *address) {
        const unsigned char *byte = static_cast<const unsigned char *>(address);
        std::lock_guard<std::mutex> lock(mutex);
        auto found = blocks.upper_bound(byte);
        if (found == blocks.begin()) return nullptr;
        --found;
        return size_t(byte - found->first) < found->second->size() ? found->second : nullptr;
    }

    // Two queued writes to one place mean that a buffer was used again before the host had read it.
    void begin_download(const void *address) {
        std::lock_guard<std::mutex> lock(mutex);
        if (!targets.insert(address).second) fault("a write to pinned memory that queued work has yet to write");
    }

    void end_download(const void *address) {
        std::lock_guard<std::mutex> lock(mutex);
        targets.erase(address);
    }

private:
    std::mutex mutex;
    std::map<const unsigned char *, Hold> blocks;
    std::set<const void *> targets;
    std::set<const void *> mapped;
};

extern PinnedMemory &pinned;

}  // namespace stand_in
