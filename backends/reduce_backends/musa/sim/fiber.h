// Switching stacks. ucontext would do, but its system call for each switch is some 30 times slower.
#pragma once

// Saves the callee-saved registers on this stack and its top in `*from`, then resumes `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(void** from, void* to);

#if defined(__x86_64__)

// Six registers, the address to resume at, and a slot that aligns the stack as a call would.
constexpr int FRAME_WORDS = 8, RESUME_WORD = 6;
asm(R"(
  .pushsection .text
  .globl switch_fiber
  .hidden switch_fiber
switch_fiber:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");

#elif defined(__aarch64__)

// x19 to x30, of which the last is the address to resume at, then d8 to d15.
constexpr int FRAME_WORDS = 20, RESUME_WORD = 11;
asm(R"(
  .pushsection .text
  .balign 4
  .globl switch_fiber
  .hidden switch_fiber
  .macro each_pair instruction
  \instruction x19, x20, [sp, 0]
  \instruction x21, x22, [sp, 16]
  \instruction x23, x24, [sp, 32]
  \instruction x25, x26, [sp, 48]
  \instruction x27, x28, [sp, 64]
  \instruction x29, x30, [sp, 80]
  \instruction d8, d9, [sp, 96]
  \instruction d10, d11, [sp, 112]
  \instruction d12, d13, [sp, 128]
  \instruction d14, d15, [sp, 144]
  .endm
switch_fiber:
  sub sp, sp, 160
  each_pair stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  each_pair ldp
  add sp, sp, 160
  ret
  .popsection
)");

#else
#error "the MUSA emulator runs on x86-64 and 64-bit Arm"
#endif

// A stack that enters `entry`, which must never return. `top` is aligned to 16 bytes.
inline void* new_fiber(char* top, void (*entry)()) {
  void** frame = reinterpret_cast<void**>(top) - FRAME_WORDS;
  for (int word = 0; word < FRAME_WORDS; ++word) frame[word] = nullptr;
  frame[RESUME_WORD] = reinterpret_cast<void*>(entry);
  return frame;
}
