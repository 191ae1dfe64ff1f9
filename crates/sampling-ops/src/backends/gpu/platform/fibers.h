// A GPU's group of threads, as fibers on one host thread. Whenever a fiber waits at a barrier or a shuffle, a
// random one of those that are ready runs next. One chosen warp runs only when no other can, because a warp on a
// GPU may fall far behind. So a missing barrier soon shows.
//
// ThreadSanitizer takes each fiber for a thread. As on a GPU, only the barriers order memory accesses: a switch
// between fibers orders nothing, and neither does a shuffle. UNWATCHED hides the scheduler's own memory from
// ThreadSanitizer.

#include <ucontext.h>

#include <cstdint>
#include <memory>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#if defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#define UNWATCHED __attribute__((no_sanitize_thread, noinline))
#define FOR_RACE_DETECTOR(call) call
#else
#define UNWATCHED
#define FOR_RACE_DETECTOR(call) (void)0
#endif

#if defined(__x86_64__) && defined(__ELF__)
#define OWN_SWITCH
#include "stack_switch.h"
#endif

namespace {

class Fibers {
public:
    enum { COUNT = 256, WARP = 32 };

    // Runs `work` on `threads` fibers, which must be a whole number of warps. `seed` decides their order. It
    // returns false if they wait for each other for ever, or wait at different barriers.
    UNWATCHED bool run(void (*work)(), int threads, uint64_t seed) {
        body = work;
        size = threads;
        random = seed * 0x9E3779B97F4A7C15ull | 1;
        finished = ready.count = lagging.count = at_barrier.count = 0;
        // The first warp has the thread that writes for all, so it is most often the slow one. A choice past the
        // last warp leaves no warp slow.
        int choice = int((random >> 40) % (2 * WARPS));
        slow_warp = choice <= WARPS + 2 ? choice : 0;
        has_diverged = false;
        for (Queue &waiting : in_warp) waiting.count = 0;
        for (int index = 0; index < size; index++) {
            prepare(index);
            shuffles[index] = barriers[index] = 0;
            make_ready(index);
        }
        current = HOST;
        FOR_RACE_DETECTOR(__tsan_release(&started));
        yield();
        FOR_RACE_DETECTOR(__tsan_acquire(&ended));
        return finished == size && !has_diverged;
    }

    UNWATCHED int index() const { return current; }

    // Waits until every fiber has reached a barrier. `site` says which barrier in the source this one is.
    UNWATCHED void barrier(int site) {
        has_diverged |= at_barrier.count > 0 && site != barrier_site;
        barrier_site = site;
        // A fiber can reach the next barrier before another has left this one, so there are two meetings.
        char *meeting = &meetings[barriers[current]++ % 2];
        (void)meeting;
        FOR_RACE_DETECTOR(__tsan_release(meeting));
        wait_in(at_barrier, size);
        FOR_RACE_DETECTOR(__tsan_acquire(meeting));
    }

    // Waits for all the lanes of the warp, and orders their memory accesses.
    UNWATCHED void warp_barrier() {
        char *meeting = &warp_meetings[current / WARP][shuffles[current]++ % 2];
        (void)meeting;
        FOR_RACE_DETECTOR(__tsan_release(meeting));
        wait_in(in_warp[current / WARP], WARP);
        FOR_RACE_DETECTOR(__tsan_acquire(meeting));
    }

    // Waits for all the lanes of the warp, and returns the value of lane `from`. If `mix` is not null, the last
    // lane to arrive runs it on all the values before any lane takes one.
    UNWATCHED uint64_t exchange(uint64_t value, int from, void (*mix)(uint64_t *)) {
        // A lane can be one exchange ahead of another, so there are two sets of slots.
        uint64_t *slots = shuffled[shuffles[current]++ % 2] + current / WARP * WARP;
        slots[current % WARP] = value;
        if (mix != nullptr && in_warp[current / WARP].count == WARP - 1) mix(slots);
        wait_in(in_warp[current / WARP], WARP);
        return slots[from];
    }

    static Fibers &of_this_thread() {
        static thread_local std::unique_ptr<Fibers> fibers(new Fibers);
        return *fibers;
    }

#if defined(__SANITIZE_THREAD__)
    Fibers() {
        for (int index = 0; index < COUNT; index++) watched[index] = __tsan_create_fiber(0);
        watched[HOST] = __tsan_get_current_fiber();
    }

    ~Fibers() {
        for (int index = 0; index < COUNT; index++) __tsan_destroy_fiber(watched[index]);
    }
#endif

private:
    // HOST is the index of the host thread's own context. The stack's size is not a power of two, so that the
    // stacks' tops do not all fall in the same sets of the cache.
    enum { HOST = COUNT, WARPS = COUNT / WARP, STACK_BYTES = 65 * 1024 + 64 };

    struct Queue {
        int fibers[COUNT];
        int count;
    };

    // Every fiber starts here. Its last `yield` never returns, because a finished fiber is in no queue.
    UNWATCHED static void start() {
        Fibers &fibers = *running;
        fibers.arrive();
        FOR_RACE_DETECTOR(__tsan_acquire(&fibers.started));
        fibers.body();
        FOR_RACE_DETECTOR(__tsan_release(&fibers.ended));
        fibers.finished++;
        fibers.yield();
    }

    UNWATCHED void make_ready(int fiber) {
        Queue &queue = fiber / WARP == slow_warp ? lagging : ready;
        queue.fibers[queue.count++] = fiber;
    }

    // Suspends the current fiber until `party` fibers are in `waiting`, and then makes them all ready.
    UNWATCHED void wait_in(Queue &waiting, int party) {
        waiting.fibers[waiting.count++] = current;
        if (waiting.count == party) {
            while (waiting.count > 0) make_ready(waiting.fibers[--waiting.count]);
        }
        yield();
    }

    // Switches to a random ready fiber, or to one of the slow warp if no other is ready. It returns to the host if
    // no fiber can run, or if the fibers have diverged.
    UNWATCHED void yield() {
        int from = current;
        current = HOST;
        Queue &queue = ready.count > 0 ? ready : lagging;
        if (queue.count > 0 && !has_diverged) {
            // This is one step of an xorshift generator.
            random ^= random << 13, random ^= random >> 7, random ^= random << 17;
            int &chosen = queue.fibers[(random >> 32) * uint64_t(queue.count) >> 32];
            current = chosen;
            chosen = queue.fibers[--queue.count];
        }
        if (current == from) return;
        running = this;
        FOR_RACE_DETECTOR(__tsan_switch_to_fiber(watched[current], __tsan_switch_to_fiber_no_sync));
        switch_from(from);
    }

    char *stack(int index) { return stacks.get() + size_t(index) * STACK_BYTES; }

#ifdef OWN_SWITCH
    void prepare(int index) {
#if defined(__SANITIZE_ADDRESS__)
        // The last run's fiber never left its outermost frames.
        ASAN_UNPOISON_MEMORY_REGION(stack(index + 1) - 2048, 2048);
#endif
        contexts[index] = first_frame(stack(index + 1), &start);
    }

    UNWATCHED void jump_from(int from) { sampling_switch_stack(&contexts[from], contexts[current]); }

    void *contexts[COUNT + 1];
#else
    void prepare(int index) {
        getcontext(&contexts[index]);
        contexts[index].uc_stack.ss_sp = stack(index);
        contexts[index].uc_stack.ss_size = STACK_BYTES;
        contexts[index].uc_link = nullptr;
        makecontext(&contexts[index], &start, 0);
    }

    UNWATCHED void jump_from(int from) { swapcontext(&contexts[from], &contexts[current]); }

    ucontext_t contexts[COUNT + 1] = {};
#endif

    // Switches from fiber `from` to the current one, and tells AddressSanitizer that the stack is changing.
    UNWATCHED void switch_from(int from) {
        has_left_host = from == HOST;
#if defined(__SANITIZE_ADDRESS__)
        bool to_host = current == HOST;
        __sanitizer_start_switch_fiber(nullptr, to_host ? host_stack : stack(current), to_host ? host_bytes : size_t(STACK_BYTES));
#endif
        jump_from(from);
        arrive();
    }

    // Tells AddressSanitizer that a switch is complete. After a switch from the host, it notes the host's stack.
    UNWATCHED void arrive() {
#if defined(__SANITIZE_ADDRESS__)
        __sanitizer_finish_switch_fiber(nullptr, has_left_host ? &host_stack : nullptr, has_left_host ? &host_bytes : nullptr);
#endif
    }

    bool has_left_host = false;
    const void *host_stack = nullptr;
    size_t host_bytes = 0;
    std::unique_ptr<char[]> stacks{new char[size_t(COUNT) * STACK_BYTES]};
    static thread_local Fibers *running;
    Queue ready, lagging, at_barrier, in_warp[WARPS];
    void (*body)() = nullptr;
    uint64_t random = 1;
    int current = HOST, size = 0, slow_warp = 0, finished = 0, barrier_site = 0;
    // Whether two fibers have waited at different barriers at the same time.
    bool has_diverged = false;
    // How many shuffles and barriers each fiber has reached. Their parities choose between the two sets of slots
    // and between the two meetings.
    unsigned shuffles[COUNT], barriers[COUNT];
    uint64_t shuffled[2][COUNT];
    // ThreadSanitizer's handles on the fibers, and addresses that stand for the times when they meet.
    void *watched[COUNT + 1];
    char started, ended, meetings[2], warp_meetings[WARPS][2];
};

thread_local Fibers *Fibers::running;

}  // namespace
