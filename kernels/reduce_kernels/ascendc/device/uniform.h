// float32 arithmetic on the scalar unit, for values that are the same in every lane, such as the
// weights that var makes of its counts. It is all integer code, because Huawei documents neither
// the rounding of the scalar unit's floats nor whether the compiler contracts them.
#pragma once

#include "kernel_operator.h"

namespace rr {
namespace uniform {

constexpr uint64_t kSign = 0x80000000u;
constexpr uint64_t kInfinity = 0x7F800000u;
constexpr uint64_t kNan = 0x7FC00000u;

__aicore__ inline uint64_t Size(uint64_t x) { return x & (kSign - 1); }

// A finite x has the magnitude Digits(x) * 2^Exponent(x).
__aicore__ inline int32_t Exponent(uint64_t x) {
  const int32_t field = Size(x) >> 23;
  return (field ? field : 1) - 150;
}
__aicore__ inline uint64_t Digits(uint64_t x) { return Size(x) - (uint64_t(Exponent(x) + 149) << 23); }

__aicore__ inline int32_t TopBit(uint64_t x) {
  int32_t top = 0;
  for (int32_t stride = 32; stride; stride /= 2) {
    if (x >> (top + stride)) top += stride;
  }
  return top;
}

// The float nearest to digits * 2^exponent, for digits up to 2^63.
__aicore__ inline uint64_t Round(uint64_t sign, uint64_t digits, int32_t exponent) {
  int32_t dropped = TopBit(digits) - 23;
  if (dropped < -149 - exponent) dropped = -149 - exponent;
  if (digits == 0 || dropped > 63) return sign;
  if (dropped > 0) {
    digits = (digits + (uint64_t(1) << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
  } else {
    digits <<= -dropped;
  }
  const uint64_t size = (uint64_t(exponent + dropped + 149) << 23) + digits;
  return sign | (size < kInfinity ? size : kInfinity);
}

__aicore__ inline uint64_t FromInteger(uint64_t x) { return x >> 63 ? Round(kSign, -x, 0) : Round(0, x, 0); }

__aicore__ inline uint64_t Add(uint64_t x, uint64_t y) {
  const uint64_t big = Size(x) < Size(y) ? y : x, small = Size(x) < Size(y) ? x : y;
  if ((x ^ y) == kSign) return Size(x) < kInfinity ? 0 : kNan;
  const int32_t gap = Exponent(big) - Exponent(small);
  if (Size(big) >= kInfinity || gap > 32) return big;
  const uint64_t a = Digits(big) << 32, b = Digits(small) << (32 - gap);
  return Round(big & kSign, (x ^ y) & kSign ? a - b : a + b, Exponent(big) - 32);
}

__aicore__ inline uint64_t Multiply(uint64_t x, uint64_t y) {
  const uint64_t sign = (x ^ y) & kSign, a = Size(x), b = Size(y);
  if (a > kInfinity || b > kInfinity) return kNan;
  if (a == kInfinity || b == kInfinity) return a && b ? sign | kInfinity : kNan;
  return Round(sign, Digits(x) * Digits(y), Exponent(x) + Exponent(y));
}

__aicore__ inline uint64_t Divide(uint64_t x, uint64_t y) {
  const uint64_t sign = (x ^ y) & kSign, a = Size(x), b = Size(y);
  if (a > kInfinity || b > kInfinity || (a == b && (a == 0 || a == kInfinity))) return kNan;
  if (a == kInfinity || b == 0) return sign | kInfinity;
  if (b == kInfinity) return sign;
  const int32_t shift = 62 - TopBit(Digits(x));
  const uint64_t top = Digits(x) << shift, bottom = Digits(y);
  return Round(sign, top / bottom | (top % bottom != 0), Exponent(x) - shift - Exponent(y));
}

}  // namespace uniform
}  // namespace rr
