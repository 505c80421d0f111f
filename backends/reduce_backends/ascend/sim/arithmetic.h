// What the vector unit computes in each lane, and for which types. Part of model.cpp.
#pragma once

#include "core.h"

namespace model {
namespace {

template <typename To, typename From>
To BitCast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

template <typename... Types>
constexpr uint32_t SetOf(Types... types) {
  return ((1u << int(types)) | ...);
}

constexpr uint32_t kFloats = SetOf(Type::F16, Type::F32);
constexpr uint32_t kNumbers = kFloats | SetOf(Type::I16, Type::I32);
constexpr uint32_t kHalfWords = SetOf(Type::I16, Type::U16);
constexpr uint32_t kIntegers = kHalfWords | SetOf(Type::I32, Type::U32);
constexpr uint32_t kMovable = kFloats | kIntegers | SetOf(Type::BF16);

// The types that the chip has for a call, and those of them that the model computes.
struct Typing {
  const char* name;
  uint32_t chip, modelled;

  void Check(Type type) const {
    static const char* const names[] = {"int8",  "uint8",  "int16", "uint16", "half",   "bfloat16",
                                        "int32", "uint32", "float", "int64",  "float64"};
    if (!(chip & SetOf(type))) Stop("%s does not take %s", name, names[int(type)]);
    if (!(modelled & SetOf(type))) Stop("%s of %s is outside the model", name, names[int(type)]);
  }
};

constexpr uint32_t kFloat = SetOf(Type::F32), kWords = SetOf(Type::I32, Type::F32);

// In the order of Op. A signed ShiftLeft keeps the sign bit, so the model has only the unsigned one.
constexpr Typing kTypings[] = {
    {"Duplicate", kMovable, kWords},
    {"CreateVecIndex", kNumbers, SetOf(Type::I32)},
    {"Add", kNumbers, kWords},
    {"Sub", kNumbers, kWords},
    {"Mul", kNumbers, kWords},
    {"Min", kNumbers, kWords},
    {"Max", kNumbers, kWords},
    {"Div", kFloats, kFloat},
    {"Sqrt", kFloats, kFloat},
    {"Abs", kFloats, kFloat},
    {"And", kHalfWords, kHalfWords},
    {"Or", kHalfWords, kHalfWords},
    {"Not", kHalfWords, kHalfWords},
    {"ShiftLeft", kIntegers, SetOf(Type::U32)},
    {"ShiftRight", kIntegers, SetOf(Type::I32, Type::U32)},
};

// Moves a finite, nonzero result by `drift` ulp. At 2, a hash of the result picks -1, 0 or 1.
float Drift(float x, int64_t drift) {
  const uint32_t bits = BitCast<uint32_t>(x), size = bits & 0x7FFFFFFF;
  if (size == 0 || size >= 0x7F800000) return x;
  return BitCast<float>(bits + uint32_t(drift == 2 ? int64_t((bits * 0x9E3779B1u >> 16) % 3) - 1 : drift));
}

// Integers in the order of their floats, with -0.0 below +0.0.
int32_t Rank(float x) {
  const int32_t bits = BitCast<int32_t>(x);
  return bits ^ ((bits >> 31) & 0x7FFFFFFF);
}

float FromHalf(uint16_t bits) {
  const uint32_t size = uint32_t(bits & 0x7FFF) << 13;
  const float x = size >= 0x7C00u << 13 ? BitCast<float>(size | 0x7F800000) : BitCast<float>(size) * 0x1p112f;
  return bits >> 15 ? -x : x;
}

int32_t Saturate(float x) { return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : x < -0x1p31f ? INT32_MIN : int32_t(x); }

template <typename T, typename F>
void Map(void* out, const void* a, const void* b, uint64_t count, F f) {
  const T *x = static_cast<const T*>(a), *y = static_cast<const T*>(b);
  for (uint64_t i = 0; i < count; ++i) static_cast<T*>(out)[i] = f(x[i], y[i]);
}

#define EACH(T, EXPRESSION) Map<T>(out, a, b, count, [=](T x, T y) -> T { return EXPRESSION; })

void Compute(Op op, Type type, void* out, const void* a, const void* b, uint64_t count) {
  const bool real = type == Type::F32;
  const int64_t drift = current->settings->drift;
  switch (op) {
    case Op::Duplicate: return EACH(uint32_t, y);
    case Op::Index:
      for (uint32_t i = 0; i < count; ++i) static_cast<uint32_t*>(out)[i] = *static_cast<const uint32_t*>(b) + i;
      return;
    case Op::Add: return real ? EACH(float, x + y) : EACH(uint32_t, x + y);
    case Op::Sub: return real ? EACH(float, x - y) : EACH(uint32_t, x - y);
    case Op::Mul: return real ? EACH(float, x * y) : EACH(uint32_t, x * y);
    case Op::Min: return real ? EACH(float, x != x || (y == y && Rank(x) < Rank(y)) ? x : y) : EACH(int32_t, x < y ? x : y);
    case Op::Max: return real ? EACH(float, x != x || (y == y && Rank(x) > Rank(y)) ? x : y) : EACH(int32_t, x > y ? x : y);
    case Op::Div: return EACH(float, Drift(x / y, drift));
    case Op::Sqrt: return EACH(float, Drift(__builtin_sqrtf(x), drift));
    case Op::Abs: return EACH(uint32_t, x & 0x7FFFFFFF);
    case Op::And: return EACH(uint16_t, x & y);
    case Op::Or: return EACH(uint16_t, x | y);
    case Op::Not: return EACH(uint16_t, ~x);
    case Op::ShiftLeft:
    case Op::ShiftRight: {
      const uint32_t amount = *static_cast<const uint32_t*>(b), most = amount < 32 ? amount : 31;
      const uint32_t kept = amount < 32 ? ~0u : 0;
      Require(amount <= 32, "a shift takes one scalar amount, from 0 to the type's width");
      if (op == Op::ShiftLeft) return EACH(uint32_t, x << most & kept);
      return type == Type::I32 ? EACH(int32_t, x >> most) : EACH(uint32_t, x >> most & kept);
    }
  }
}

#undef EACH

}  // namespace
}  // namespace model
