// A stream that is as lazy as the driver's documentation allows: queued work runs only when
// something waits for it, and then only as far as that wait reaches.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace stand_in {

class Card;

using Work = std::function<void()>;

class Stream {
public:
    Stream(Card &card, bool is_blocking) : card(card), is_blocking(is_blocking) {}

    Card &card;
    // Whether this stream and its card's null stream wait for each other's earlier work.
    const bool is_blocking;
    std::atomic<bool> is_capturing{false};
    // The work that has been queued since the capture began. Only the capturing thread touches it.
    std::vector<Work> captured;

    // Adds work with no regard to other streams. The driver's calls go through `Card::queue`.
    void push(Work work) {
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

private:
    Work take() {
        std::lock_guard<std::mutex> lock(mutex);
        Work work = std::move(waiting.front());
        waiting.pop_front();
        return work;
    }

    std::mutex mutex, running;
    std::deque<Work> waiting;
    std::atomic<uint64_t> queued{0}, done{0};
};

// A place in a stream. One with no stream is that of an event which was never recorded, and is always reached.
struct Mark {
    Stream *stream = nullptr;
    uint64_t place = 0;

    static Mark at_end_of(Stream &stream) { return {&stream, stream.length()}; }

    bool is_reached() const { return stream == nullptr || stream->has_reached(place); }

    void wait() const {
        if (stream != nullptr) stream->run_to(place);
    }
};

}  // namespace stand_in
