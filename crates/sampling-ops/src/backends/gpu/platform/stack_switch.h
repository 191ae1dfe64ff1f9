// Switching between fibers' stacks on x86-64. swapcontext would do the same, but it makes a system
// call, which would take most of a kernel's time.
#pragma once

// Saves the running fiber's stack pointer in `from`, and resumes the fiber whose stack pointer is `to`.
extern "C" void sampling_switch_stack(void **from, void *to);
asm(".pushsection .text\n"
    "sampling_switch_stack:\n"
    "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
    "ret\n"
    ".popsection");

// Returns the stack pointer of a new fiber that will call `start`, which must never return. `top` is the high end
// of the fiber's stack, and must be a multiple of 16.
inline void *first_frame(char *top, void (*start)()) {
    // The frame holds six saved registers, the address to return to, and a slot that keeps the stack aligned.
    void **frame = reinterpret_cast<void **>(top) - 8;
    frame[6] = reinterpret_cast<void *>(start);
    frame[7] = nullptr;
    return frame;
}
