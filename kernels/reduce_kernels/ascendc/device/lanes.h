// Registers of 32-bit lanes in the Unified Buffer, and the vector instructions on them.
#pragma once

#include "kernel_operator.h"

namespace rr {

using AscendC::CMPMODE;
using AscendC::RoundMode;
using Reg = AscendC::LocalTensor<int32_t>;

constexpr uint32_t kBlockBytes = 32;
constexpr uint32_t kBlockLanes = 8;
constexpr uint32_t kRepeatLanes = 64;
constexpr uint32_t kRepeatBlocks = 8;
constexpr uint32_t kMaxRepeats = 255;

__aicore__ inline uint64_t Least(uint64_t a, uint64_t b) { return a < b ? a : b; }
__aicore__ inline uint32_t RoundUp(uint32_t n, uint32_t unit) { return (n + unit - 1) / unit * unit; }

template <typename T>
__aicore__ inline void Swap(T& a, T& b) {
  const T held = a;
  a = b;
  b = held;
}

template <typename T>
__aicore__ inline AscendC::LocalTensor<T> As(const Reg& x) {
  return x.ReinterpretCast<T>();
}

template <typename T>
__aicore__ inline T FromBits(uint32_t bits) {
  union {
    uint32_t bits;
    T value;
  } both = {bits};
  return both.value;
}

// Vector calls may overlap in time, and nearly each one here reads the result of the one before.
__aicore__ inline void Fence() { AscendC::PipeBarrier<PIPE_V>(); }

// Registers that lie `stride` lanes apart, from lane `first` of `memory` on. A slice may not start
// at or past a tensor's end, so one is taken only for a register that is used.
struct Bank {
  Reg memory;
  uint32_t stride, first = 0;

  __aicore__ inline Reg operator[](uint32_t i) const { return memory[first + i * stride]; }
  __aicore__ inline Bank From(uint32_t i) const { return Shifted(i * stride); }
  __aicore__ inline Bank Shifted(uint32_t lanes) const { return {memory, stride, first + lanes}; }
};

// The instructions, on the first `count` lanes. Compare needs whole repeats. A mask is the first
// `count` bits of a register, and a uint32_t operand is the bits of a value for every lane.
struct Lanes {
  int32_t count;

  __aicore__ inline void Set(const Reg& out, uint32_t a) const {
    AscendC::Duplicate(out, FromBits<int32_t>(a), count);
    Fence();
  }
  __aicore__ inline void Set(const Reg& out, const Reg& a) const { Add<int32_t>(out, a, 0u); }

  // Each of these defines `NAME<T>(out, operands...)` as that call on lanes of type T.
#define RR_UNARY(NAME)                                              \
  template <typename T>                                             \
  __aicore__ inline void NAME(const Reg& out, const Reg& a) const { \
    AscendC::NAME(As<T>(out), As<T>(a), count);                     \
    Fence();                                                        \
  }
#define RR_BINARY(NAME)                                                           \
  template <typename T>                                                           \
  __aicore__ inline void NAME(const Reg& out, const Reg& a, const Reg& b) const { \
    AscendC::NAME(As<T>(out), As<T>(a), As<T>(b), count);                         \
    Fence();                                                                      \
  }
  // Div and Sqrt are not correctly rounded; rounding.py makes them so.
  RR_UNARY(Abs) RR_UNARY(Sqrt) RR_UNARY(Not)
  RR_BINARY(Add) RR_BINARY(Sub) RR_BINARY(Mul) RR_BINARY(Div)
  RR_BINARY(Min) RR_BINARY(Max) RR_BINARY(And) RR_BINARY(Or)
#undef RR_UNARY
#undef RR_BINARY

  template <typename T>
  __aicore__ inline void Add(const Reg& out, const Reg& a, uint32_t b) const {
    AscendC::Adds(As<T>(out), As<T>(a), FromBits<T>(b), count);
    Fence();
  }
  template <typename T>
  __aicore__ inline void Mul(const Reg& out, const Reg& a, uint32_t b) const {
    AscendC::Muls(As<T>(out), As<T>(a), FromBits<T>(b), count);
    Fence();
  }

  template <typename To, typename From>
  __aicore__ inline void Cast(const Reg& out, const Reg& a, RoundMode mode) const {
    AscendC::Cast(As<To>(out), As<From>(a), mode, count);
    Fence();
  }

  // Unsigned, because the signed shift keeps the sign bit.
  __aicore__ inline void ShiftLeft(const Reg& out, const Reg& a, uint32_t amount) const {
    AscendC::ShiftLeft(As<uint32_t>(out), As<uint32_t>(a), amount, count);
    Fence();
  }
  template <typename T>
  __aicore__ inline void ShiftRight(const Reg& out, const Reg& a, T amount) const {
    AscendC::ShiftRight(As<T>(out), As<T>(a), amount, count);
    Fence();
  }
  __aicore__ inline void LowBits(const Reg& out, const Reg& a, uint32_t bits) const {
    ShiftLeft(out, a, 32 - bits);
    ShiftRight<uint32_t>(out, out, 32 - bits);
  }

  // Bit operations exist for 16-bit lanes only: a word is two of them, and a mask a sixteenth.
  __aicore__ inline void And(const Reg& out, const Reg& a, const Reg& b) const { Lanes{2 * count}.And<uint16_t>(out, a, b); }
  __aicore__ inline void Or(const Reg& out, const Reg& a, const Reg& b) const { Lanes{2 * count}.Or<uint16_t>(out, a, b); }
  __aicore__ inline void Not(const Reg& out, const Reg& a) const { Lanes{2 * count}.Not<uint16_t>(out, a); }
  __aicore__ inline void Both(const Reg& out, const Reg& a, const Reg& b) const { Lanes{count / 16}.And<uint16_t>(out, a, b); }
  __aicore__ inline void Either(const Reg& out, const Reg& a, const Reg& b) const { Lanes{count / 16}.Or<uint16_t>(out, a, b); }
  __aicore__ inline void Invert(const Reg& out, const Reg& a) const { Lanes{count / 16}.Not<uint16_t>(out, a); }

  template <typename T>
  __aicore__ inline void Compare(const Reg& mask, const Reg& a, const Reg& b, CMPMODE mode) const {
    AscendC::Compare(As<uint8_t>(mask), As<T>(a), As<T>(b), mode, count);
    Fence();
  }
  // Select only moves bits, so its float form serves integers too.
  __aicore__ inline void Select(const Reg& out, const Reg& mask, const Reg& a, const Reg& b) const {
    AscendC::Select(As<float>(out), As<uint8_t>(mask), As<float>(a), As<float>(b),
                    AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
    Fence();
  }

  // The element of type T at `base` plus each lane's offset, both in bytes.
  template <typename T>
  __aicore__ inline void Gather(const Reg& out, const Reg& a, const Reg& offsets, uint32_t base) const {
    AscendC::Gather(As<T>(out), As<T>(a), As<uint32_t>(offsets), base, count);
    Fence();
  }
  // Packs the even (0) or odd (1) elements of type T, from whole repeats.
  template <typename T>
  __aicore__ inline void Alternate(const Reg& out, const Reg& a, uint32_t parity) const {
    const uint16_t repeats = RoundUp(count, kRepeatLanes) / kRepeatLanes;
    const uint8_t pattern = 1 + parity;
    uint64_t kept = 0;
    AscendC::GatherMask(As<T>(out), As<T>(a), pattern, false, 0,
                        AscendC::GatherMaskParams(1, repeats, kRepeatBlocks, 0), kept);
    Fence();
  }
};

__aicore__ inline Lanes Exactly(uint32_t lanes) { return {static_cast<int32_t>(lanes)}; }
// The lanes beyond the wanted ones compute on whatever they hold, and reach no result.
__aicore__ inline Lanes AtLeast(uint32_t lanes) { return Exactly(RoundUp(lanes, kRepeatLanes)); }

}  // namespace rr
