// A GPU's group of threads, as fibers on one host thread. Whenever one waits at a barrier or a
// shuffle, a random one of those that are ready runs next, so a missing barrier soon shows.

#include <ucontext.h>

#include <cstdint>
#include <memory>
#include <vector>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/common_interface_defs.h>
#endif

// swapcontext makes a system call, which would take most of the time.
#if defined(__x86_64__) && defined(__ELF__) && !defined(__SANITIZE_ADDRESS__)
#define OWN_SWITCH
extern "C" void sampling_switch_stack(void **from, void *to);
asm(".pushsection .text\n"
    "sampling_switch_stack:\n"
    "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
    "ret\n"
    ".popsection");
#endif

namespace {

class Fibers {
public:
    enum { COUNT = 256, WARP = 32 };

    // Returns false if the threads wait for each other for ever, or at different barriers.
    bool run(void (*work)(), uint64_t seed) {
        body = work;
        random = seed * 0x9E3779B97F4A7C15ull | 1;
        finished = 0;
        has_diverged = false;
        ready.clear();
        at_barrier.clear();
        for (std::vector<int> &waiting : at_shuffle) waiting.clear();
        for (int index = 0; index < COUNT; index++) {
            prepare(index);
            shuffles[index] = 0;
            ready.push_back(index);
        }
        current = HOST;
        yield();
        return finished == COUNT && !has_diverged;
    }

    int index() const { return current; }

    void barrier(int site) {
        has_diverged |= !at_barrier.empty() && site != barrier_site;
        barrier_site = site;
        wait_in(at_barrier, COUNT);
    }

    float shuffle_xor(float value, int step) {
        // A lane can be one shuffle ahead of its partner, so there are two sets of slots.
        float *slots = shuffled[shuffles[current]++ % 2];
        slots[current] = value;
        wait_in(at_shuffle[current / WARP], WARP);
        return slots[current ^ step];
    }

    static Fibers &of_this_thread() {
        static thread_local std::unique_ptr<Fibers> fibers(new Fibers);
        return *fibers;
    }

private:
    // Not a power of two, so that the stacks' tops do not share cache lines' sets.
    enum { HOST = COUNT, STACK_BYTES = 65 * 1024 + 64 };

    static void start() {
        Fibers &fibers = of_this_thread();
        fibers.arrive();
        fibers.body();
        fibers.finished++;
        fibers.yield();
    }

    void wait_in(std::vector<int> &waiting, size_t party) {
        waiting.push_back(current);
        if (waiting.size() == party) {
            ready.insert(ready.end(), waiting.begin(), waiting.end());
            waiting.clear();
        }
        yield();
    }

    void yield() {
        int from = current;
        current = HOST;
        if (!ready.empty() && !has_diverged) {
            random ^= random << 13, random ^= random >> 7, random ^= random << 17;
            int &chosen = ready[(random >> 32) * ready.size() >> 32];
            current = chosen;
            chosen = ready.back();
            ready.pop_back();
        }
        if (current != from) switch_from(from);
    }

    char *stack(int index) { return stacks.get() + size_t(index) * STACK_BYTES; }

#ifdef OWN_SWITCH
    void prepare(int index) {
        // Six saved registers, the address to return to, and a slot that keeps the alignment.
        void **frame = reinterpret_cast<void **>(stack(index + 1)) - 8;
        frame[6] = reinterpret_cast<void *>(&start);
        frame[7] = nullptr;
        contexts[index] = frame;
    }

    void switch_from(int from) { sampling_switch_stack(&contexts[from], contexts[current]); }
    void arrive() {}

    void *contexts[COUNT + 1];
#else
    void prepare(int index) {
        getcontext(&contexts[index]);
        contexts[index].uc_stack.ss_sp = stack(index);
        contexts[index].uc_stack.ss_size = STACK_BYTES;
        contexts[index].uc_link = nullptr;
        makecontext(&contexts[index], &start, 0);
    }

    void switch_from(int from) {
        has_left_host = from == HOST;
#if defined(__SANITIZE_ADDRESS__)
        bool to_host = current == HOST;
        __sanitizer_start_switch_fiber(nullptr, to_host ? host_stack : stack(current), to_host ? host_bytes : size_t(STACK_BYTES));
#endif
        swapcontext(&contexts[from], &contexts[current]);
        arrive();
    }

    void arrive() {
#if defined(__SANITIZE_ADDRESS__)
        __sanitizer_finish_switch_fiber(nullptr, has_left_host ? &host_stack : nullptr, has_left_host ? &host_bytes : nullptr);
#endif
    }

    ucontext_t contexts[COUNT + 1] = {};
    bool has_left_host = false;
    const void *host_stack = nullptr;
    size_t host_bytes = 0;
#endif

    std::unique_ptr<char[]> stacks{new char[size_t(COUNT) * STACK_BYTES]};
    std::vector<int> ready, at_barrier, at_shuffle[COUNT / WARP];
    void (*body)() = nullptr;
    uint64_t random = 1;
    int current = HOST, finished = 0, barrier_site = 0;
    bool has_diverged = false;
    unsigned shuffles[COUNT];
    float shuffled[2][COUNT];
};

}  // namespace
