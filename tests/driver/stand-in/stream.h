// A stream that is as lazy as the driver's documentation allows: queued work runs only when
// something waits for it, and then only as far as that wait reaches.

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace {

class Stream {
public:
    bool is_capturing = false;

    void queue(std::function<void()> work) {
        if (is_capturing) fault("work was queued on a stream that is capturing a graph");
        std::lock_guard<std::mutex> lock(mutex);
        waiting.push_back(std::move(work));
        queued++;
    }

    // How many pieces of work have ever been queued.
    uint64_t length() const { return queued; }

    bool has_reached(uint64_t place) const { return done >= place; }

    // Any thread may wait. It does not block on another that is running this stream, as that one may
    // be waiting for work which this thread is in the middle of.
    void run_to(uint64_t place) {
        while (!has_reached(place)) {
            std::unique_lock<std::mutex> turn(running, std::try_to_lock);
            if (!turn) {
                std::this_thread::yield();
            } else if (!has_reached(place)) {
                take()();
                done++;
            }
        }
    }

    void drain() { run_to(length()); }

private:
    std::function<void()> take() {
        std::lock_guard<std::mutex> lock(mutex);
        std::function<void()> work = std::move(waiting.front());
        waiting.pop_front();
        return work;
    }

    std::mutex mutex, running;
    std::deque<std::function<void()>> waiting;
    std::atomic<uint64_t> queued{0}, done{0};
};

// The place in a stream at which it was last recorded. One that never was has nothing to wait for.
struct Event {
    Stream *stream = nullptr;
    uint64_t place = 0;

    bool is_complete() const { return stream == nullptr || stream->has_reached(place); }

    void wait() const {
        if (stream != nullptr) stream->run_to(place);
    }
};

}  // namespace
