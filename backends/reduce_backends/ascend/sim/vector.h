// The vector unit's calls, with the rules on their operands. Part of model.cpp.
#pragma once

#include "arithmetic.h"

namespace model {
namespace {

uint64_t Repeats(int64_t count, uint64_t elementBytes) {
  Require(count > 0, "a vector call on no elements does nothing");
  return (count * elementBytes + kRepeat - 1) / kRepeat;
}

void Write(Call& call, const Operand& out, uint64_t bytes) {
  RequireAligned(out);
  call.Write(out, 0, bytes);
}

// Only a call whose lanes all stay where they are may work in place.
void Read(Call& call, const Operand& x, uint64_t bytes, const Operand& out, uint64_t outBytes, bool inPlace) {
  RequireAligned(x);
  if (x.address < out.address + outBytes && out.address < x.address + bytes) {
    Require(inPlace, "this call's destination may not overlap its source");
    Require(x.address == out.address, "operands must overlap totally or not at all");
  }
  call.Read(x, 0, bytes);
}

void CheckMask(uint64_t mask, Type type) {
  Require(mask >= 1 && mask <= kRepeat / Bytes(type), "a mask has 1 to 64 lanes of 32 bits, or 128 of 16");
}

uint64_t Offset(Strides strides, uint64_t repeat, uint64_t block) {
  return (repeat * strides.repeat + block * strides.block) * kBlock;
}

// The 256 bytes of one repeat, for a call that moves lanes.
void ReadRepeat(Call& call, const Operand& x, Strides strides, uint64_t repeat, void* lanes) {
  for (uint64_t block = 0; block < kRepeat / kBlock; ++block) {
    const uint64_t offset = Offset(strides, repeat, block);
    Require(!call.Wrote(x, offset), "this call's destination may not overlap its source");
    call.Read(x, offset, kBlock);
    memcpy(static_cast<char*>(lanes) + block * kBlock, call.core.At<char>(x.address + offset), kBlock);
  }
}

template <typename T, typename F>
void FillMask(uint8_t* mask, const Operand& a, const Operand& b, int64_t count, F holds) {
  const T *x = current->At<T>(a.address), *y = current->At<T>(b.address);
  for (int64_t i = 0; i < count; i += 8) {
    uint32_t byte = 0;
    for (int bit = 0; bit < 8; ++bit) byte |= uint32_t(holds(x[i + bit], y[i + bit])) << bit;
    mask[i / 8] = byte;
  }
}

}  // namespace

void Elementwise(Op op, const Operand& out, const Operand* a, const Operand* b, const void* scalar, int64_t count) {
  kTypings[int(op)].Check(out.type);
  const uint64_t size = Bytes(out.type), bytes = count * size;
  Call call(kVector, Repeats(count, size));
  Write(call, out, bytes);
  if (a) Read(call, *a, bytes, out, bytes, true);
  if (b) Read(call, *b, bytes, out, bytes, true);
  void* target = call.core.At<char>(out.address);
  const void* first = a ? call.core.At<char>(a->address) : target;
  const void* second = b ? call.core.At<char>(b->address) : first;
  uint32_t spread[kMaxRepeats * kRepeat / 4];
  if (scalar) {
    uint32_t bits;
    memcpy(&bits, scalar, sizeof bits);
    for (int64_t i = 0; i < count; ++i) spread[i] = bits;
    second = spread;
  }
  Compute(op, out.type, target, first, second, count);
}

void Strided(Op op, const Operand x[3], const Strides strides[3], uint64_t mask, uint64_t repeats) {
  const Type type = x[0].type;
  kTypings[int(op)].Check(type);
  CheckMask(mask, type);
  for (int k = 0; k < 3; ++k) {
    RequireAligned(x[k]);
    Require(strides[k].block <= 255 && strides[k].repeat <= 255, "a stride of a binary operation has 8 bits");
    Require(strides[k].block == 1, "a block stride other than 1 is outside the model");
  }
  Call call(kVector, repeats);
  const uint64_t bytes = mask * Bytes(type);
  for (uint64_t repeat = 0; repeat < repeats; ++repeat) {
    Operand now[3] = {x[0], x[1], x[2]};
    for (int k = 0; k < 3; ++k) now[k].address += Offset(strides[k], repeat, 0);
    for (uint64_t at = 0; at < bytes; at += kBlock) {
      Require(!call.Wrote(now[1], at) && !call.Wrote(now[2], at), "a repeat may not read an earlier repeat's output");
    }
    Write(call, now[0], bytes);
    for (int k = 1; k < 3; ++k) Read(call, now[k], bytes, now[0], bytes, true);
    Core& core = call.core;
    Compute(op, type, core.At<char>(now[0].address), core.At<char>(now[1].address), core.At<char>(now[2].address), mask);
  }
}

void Compare(const Operand& out, const Operand& a, const Operand& b, Relation relation, int64_t count) {
  Typing{"Compare", kFloats | SetOf(Type::I32), kWords}.Check(a.type);
  Require(a.type != Type::I32 || relation == Relation::EQ, "Compare takes int32 for EQ only");
  Require(count * 4 % kRepeat == 0, "Compare takes a multiple of 256 bytes");
  Call call(kVector, Repeats(count, 4));
  Write(call, out, count / 8);
  Read(call, a, count * 4, out, count / 8, false);
  Read(call, b, count * 4, out, count / 8, false);
  uint8_t* mask = call.core.At<uint8_t>(out.address);
  if (a.type == Type::I32) return FillMask<int32_t>(mask, a, b, count, [](int32_t x, int32_t y) { return x == y; });
  switch (relation) {
    case Relation::LT: return FillMask<float>(mask, a, b, count, [](float x, float y) { return x < y; });
    case Relation::EQ: return FillMask<float>(mask, a, b, count, [](float x, float y) { return x == y; });
    case Relation::LE: return FillMask<float>(mask, a, b, count, [](float x, float y) { return x <= y; });
    // Unlike IEEE 754's, this is false for NaN.
    case Relation::NE: return FillMask<float>(mask, a, b, count, [](float x, float y) { return x < y || x > y; });
  }
}

void Select(const Operand& out, const Operand& mask, const Operand& a, const Operand& b, int64_t count) {
  Typing{"Select", kFloats, kFloat}.Check(out.type);
  Call call(kVector, Repeats(count, 4));
  Core& core = call.core;
  core.selects = true;
  core.CheckRoom();
  Write(call, out, count * 4);
  Read(call, mask, (count + 7) / 8, out, count * 4, false);
  Read(call, a, count * 4, out, count * 4, true);
  Read(call, b, count * 4, out, count * 4, true);
  const uint8_t* bits = core.At<uint8_t>(mask.address);
  const uint32_t* sides[] = {core.At<uint32_t>(b.address), core.At<uint32_t>(a.address)};
  uint32_t* target = core.At<uint32_t>(out.address);
  for (uint64_t i = 0; i < uint64_t(count); ++i) target[i] = sides[bits[i / 8] >> i % 8 & 1][i];
}

void Cast(const Operand& out, const Operand& a, Round mode, int64_t count) {
  // By source type, in the order of Type.
  static constexpr Typing targets[] = {
      {"Cast from int8", SetOf(Type::F16), 0},
      {"Cast from uint8", SetOf(Type::F16), 0},
      {"Cast from int16", kFloats, 0},
      {"Cast from uint16", 0, 0},
      {"Cast from half", SetOf(Type::I8, Type::U8, Type::I16, Type::I32, Type::F32), kFloat},
      {"Cast from bfloat16", kWords, kFloat},
      {"Cast from int32", kFloats | SetOf(Type::I16, Type::I64), kFloat},
      {"Cast from uint32", 0, 0},
      {"Cast from float", kNumbers | SetOf(Type::BF16, Type::I64), SetOf(Type::I32)},
      {"Cast from int64", kWords, 0},
      {"Cast from float64", 0, 0},
  };
  targets[int(a.type)].Check(out.type);
  Require((Bytes(a.type) == 2) == (mode == Round::CAST_NONE), "a widening Cast takes CAST_NONE, and only it does");
  Require(a.type != Type::I32 || mode == Round::CAST_RINT, "a truncating Cast to float is outside the model");
  Call call(kVector, Repeats(count, 4));
  Write(call, out, count * 4);
  Read(call, a, count * Bytes(a.type), out, count * 4, false);
  Core& core = call.core;
  const uint16_t* halves = core.At<uint16_t>(a.address);
  float* target = core.At<float>(out.address);
  for (int64_t i = 0; i < count; ++i) {
    if (a.type == Type::F16) {
      target[i] = FromHalf(halves[i]);
    } else if (a.type == Type::BF16) {
      target[i] = BitCast<float>(uint32_t(halves[i]) << 16);
    } else if (a.type == Type::I32) {
      target[i] = core.At<int32_t>(a.address)[i];
    } else {
      const float x = core.At<float>(a.address)[i];
      core.At<int32_t>(out.address)[i] = Saturate(mode == Round::CAST_RINT ? __builtin_rintf(x) : x);
    }
  }
}

void Gather(const Operand& out, const Operand& a, const Operand& offsets, uint64_t base, int64_t count) {
  Typing{"Gather", kMovable, kMovable}.Check(out.type);
  const uint64_t size = Bytes(out.type);
  Call call(kVector, Repeats(count, size));
  Core& core = call.core;
  RequireAligned(a);
  // Huawei's CPU debugger measures the source as if each whole repeat read 64 elements, one block
  // after the repeat before it. It does so whatever the offsets are.
  const uint64_t whole = count * size / kRepeat;
  const uint64_t measured = (whole ? whole - 1 : 0) * kBlock + (count < 64 ? count : 64) * size;
  Require(a.address + measured <= a.end, "the source of Gather is too short for its repeats");
  Write(call, out, count * size);
  Read(call, offsets, count * 4, out, count * size, false);
  uint64_t checked = ~uint64_t(0);
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t offset = base + core.At<uint32_t>(offsets.address)[i];
    Require((offset & (size - 1)) == 0, "an offset of Gather must be aligned to its element");
    if (offset / kBlock != checked) {
      checked = offset / kBlock;
      Require(!call.Wrote(a, offset), "this call's destination may not overlap its source");
      call.Read(a, offset, size);
    }
    if (size == 4) {
      core.At<uint32_t>(out.address)[i] = *core.At<uint32_t>(a.address + offset);
    } else {
      core.At<uint16_t>(out.address)[i] = *core.At<uint16_t>(a.address + offset);
    }
  }
}

uint64_t Alternate(const Operand& out, const Operand& a, uint64_t pattern, bool counted, uint64_t repeats,
                   Strides strides) {
  Typing{"GatherMask", kMovable, kMovable}.Check(out.type);
  Require((pattern == 1 || pattern == 2) && !counted, "this form of GatherMask is outside the model");
  RequireAligned(a);
  Call call(kVector, repeats);
  Write(call, out, repeats * kRepeat / 2);
  uint32_t* target = call.core.At<uint32_t>(out.address);
  for (uint64_t repeat = 0; repeat < repeats; ++repeat, target += 32) {
    uint32_t words[64];
    ReadRepeat(call, a, strides, repeat, words);
    if (Bytes(out.type) == 4) {
      for (int i = 0; i < 32; ++i) target[i] = words[2 * i + pattern - 1];
    } else {
      for (int i = 0; i < 64; ++i) reinterpret_cast<uint16_t*>(target)[i] = words[i] >> 16 * (pattern - 1);
    }
  }
  return repeats * kRepeat / 2 / Bytes(out.type);
}

void Sum(const Operand& out, const Operand& a, uint64_t group, uint64_t mask, uint64_t repeats, uint64_t outStride,
         Strides strides) {
  Typing{"a reduction", kFloats, kFloat}.Check(out.type);
  CheckMask(mask, out.type);
  Require(mask == 64, "what masked lanes add to a sum is undocumented; pad them instead");
  Require((outStride | strides.block | strides.repeat) <= 65535, "a stride of a reduction has 16 bits");
  RequireAligned(a);
  if (group) RequireAligned(out);
  const uint64_t sums = group ? 64 / group : 1;
  Call call(kVector, repeats);
  for (uint64_t repeat = 0; repeat < repeats; ++repeat) call.Write(out, repeat * outStride * sums * 4, sums * 4);
  for (uint64_t repeat = 0; repeat < repeats; ++repeat) {
    float lanes[64];
    ReadRepeat(call, a, strides, repeat, lanes);
    for (uint64_t left = 32; left >= sums; left /= 2) {
      for (uint64_t i = 0; i < left; ++i) lanes[i] = lanes[2 * i] + lanes[2 * i + 1];
    }
    memcpy(call.core.At<float>(out.address) + repeat * outStride * sums, lanes, sums * 4);
  }
}

}  // namespace model
