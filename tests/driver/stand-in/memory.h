// The card's memory, kept apart from the host's.
//
// A device address is no host address, so host code that follows one crashes. No address is given
// out twice, so a use after a free is seen. New memory is poisoned, and guarded at both ends.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace {

// For faults that a real card might not report, and that no caller should be able to swallow.
[[noreturn]] void fault(const char *message) {
    std::fprintf(stderr, "stand-in CUDA driver: %s\n", message);
    std::abort();
}

// As f32 and bf16 this is about 8e37, as f16 it is NaN, and as a token id it is past any vocabulary.
const unsigned char POISON = 0x7e;

#if defined(__SANITIZE_ADDRESS__)
// The sanitizer's own guards also see reads.
const size_t GUARD_BYTES = 0;
#else
const size_t GUARD_BYTES = 256;
#endif

class DeviceMemory {
public:
    // The address is known at once, but is not usable until the stream reaches `commit`.
    CUdeviceptr reserve(size_t bytes) {
        std::lock_guard<std::mutex> lock(mutex);
        CUdeviceptr address = next;
        next += (bytes + 511) / 256 * 256;
        blocks[address].bytes = bytes;
        return address;
    }

    void commit(CUdeviceptr address) {
        std::lock_guard<std::mutex> lock(mutex);
        Block &block = blocks.at(address);
        block.guarded.assign(block.bytes + 2 * GUARD_BYTES, POISON);
    }

    void release(CUdeviceptr address) {
        std::lock_guard<std::mutex> lock(mutex);
        auto found = blocks.find(address);
        if (found == blocks.end() || found->second.guarded.empty()) fault("a free of memory that is not allocated");
        const std::vector<unsigned char> &guarded = found->second.guarded;
        for (size_t at = 0; at != GUARD_BYTES; at++) {
            if (guarded[at] != POISON || guarded[guarded.size() - 1 - at] != POISON) fault("a write outside an allocation");
        }
        blocks.erase(found);
    }

    // Where `bytes` at a device address really are.
    unsigned char *find(CUdeviceptr address, size_t bytes = 1) {
        std::lock_guard<std::mutex> lock(mutex);
        auto found = blocks.upper_bound(address);
        if (found == blocks.begin()) fault("a use of device memory that was freed, or never allocated");
        size_t offset = address - (--found)->first;
        Block &block = found->second;
        if (offset + bytes > block.bytes) fault("a use of device memory that was freed, or past its end");
        if (block.guarded.empty()) fault("a use of device memory that another stream has yet to allocate");
        return block.guarded.data() + GUARD_BYTES + offset;
    }

    struct Span {
        CUdeviceptr address;
        size_t bytes;
        const unsigned char *start;
    };

    // All that can be read now, latest first.
    std::vector<Span> spans() {
        std::lock_guard<std::mutex> lock(mutex);
        std::vector<Span> all;
        for (auto it = blocks.rbegin(); it != blocks.rend(); ++it) {
            if (!it->second.guarded.empty()) all.push_back({it->first, it->second.bytes, it->second.guarded.data() + GUARD_BYTES});
        }
        return all;
    }

private:
    struct Block {
        size_t bytes;
        std::vector<unsigned char> guarded;
    };

    std::mutex mutex;
    std::map<CUdeviceptr, Block> blocks;
    CUdeviceptr next = 0x0de0000000000000ull;
};

// Host memory that the card can write while the host goes on.
class PinnedMemory {
public:
    // A queued copy holds one of these, so that a free can tell whether any is still to run.
    typedef std::shared_ptr<std::vector<unsigned char>> Hold;

    void *allocate(size_t bytes) {
        Hold block = std::make_shared<std::vector<unsigned char>>(bytes, POISON);
        std::lock_guard<std::mutex> lock(mutex);
        blocks[block->data()] = block;
        return block->data();
    }

    void release(void *address) {
        std::lock_guard<std::mutex> lock(mutex);
        auto found = blocks.find(static_cast<unsigned char *>(address));
        if (found == blocks.end()) fault("a free of pinned memory that is not allocated");
        if (found->second.use_count() > 1) fault("a free of pinned memory that a queued copy still uses");
        blocks.erase(found);
    }

    // Empty if the memory is pageable.
    Hold hold(const void *address) {
        const unsigned char *byte = static_cast<const unsigned char *>(address);
        std::lock_guard<std::mutex> lock(mutex);
        auto found = blocks.upper_bound(byte);
        if (found == blocks.begin()) return nullptr;
        --found;
        return size_t(byte - found->first) < found->second->size() ? found->second : nullptr;
    }

private:
    std::mutex mutex;
    std::map<const unsigned char *, Hold> blocks;
};

}  // namespace
