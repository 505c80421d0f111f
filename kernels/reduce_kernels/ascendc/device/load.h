// Copying a tile in, and promoting it to registers of 32-bit lanes.
#pragma once

#include "copy.h"
#include "tiling.h"

namespace rr {

// One copy for each run of the innermost reduced axis that the tile meets.
__aicore__ inline void CopyIn(const Tiling& t, const Tile& tile, int k, const Reg& staged) {
  const Input& input = t.inputs[k];
  if (input.format == kComputed) return;
  const Axis& along = StepAxis(t);
  for (uint64_t done = 0, run = 0; done < tile.steps; ++run) {
    const uint64_t index = t.start + tile.first + done;
    const uint64_t steps = Least(tile.steps - done, along.size - index % along.size);
    Bursts kept = {tile.outputs, TileAxis(t).stride[k], input.keptPitch};
    Bursts reduced = {steps, along.stride[k], input.stepPitch};
    uint32_t bytes = input.bytes;
    if (input.keptInBurst) {
      bytes += (kept.count - 1) * kept.stride;
      kept.count = 1;
    }
    if (input.stepInBurst) {
      bytes += (reduced.count - 1) * reduced.stride;
      reduced.count = 1;
    }
    // One call copies along the axis with the most bursts.
    Bursts many = reduced, few = kept, rows = {input.rowPitch ? tile.rows : 1, RowAxis(t).stride[k], input.rowPitch};
    if (few.count > many.count) Swap(few, many);
    if (rows.count > many.count) Swap(rows, many);
    const uint64_t source = tile.address[k] + ReducedOffset(t, k, index);
    const uint64_t target = input.offset + (input.runPitch ? run * input.runPitch : done * input.stepPitch);
    for (uint64_t j = 0; j < rows.count; ++j) {
      for (uint64_t i = 0; i < few.count; ++i) {
        const Reg to = staged[(target + j * rows.pitch + i * few.pitch) / 4];
        Copy<Direction::kIn>(to, source + j * rows.stride + i * few.stride, bytes, many);
      }
    }
    done += steps;
  }
}

// The byte at which CopyIn put each lane's element. It works in one of the registers `r`, or in four
// if the input has padded runs.
__aicore__ inline void StagedOffsets(const Tiling& t, const Tile& tile, const Input& input, const Reg& offsets,
                                     const Bank& r, const Reg& iota) {
  const Lanes v = Exactly(t.width * t.depth);
  const Reg step = r[0];
  OutputOfLane(t, v, offsets, iota);
  if (t.height > 1) {
    v.ShiftRight<uint32_t>(step, offsets, t.acrossBits);
    v.Mul<int32_t>(step, step, input.rowPitch);
    v.LowBits(offsets, offsets, t.acrossBits);
  }
  v.Mul<int32_t>(offsets, offsets, input.keptPitch);
  if (t.height > 1) v.Add<int32_t>(offsets, offsets, step);
  StepOfLane(t, v, step, iota);
  if (input.runPitch) {
    const Reg run = r[1], other = r[2];
    // The tile's first run may be short. Counted from where a whole one would start, a step's run
    // is a quotient, and its place in that run the remainder.
    const uint64_t size = StepAxis(t).size;
    v.Add<int32_t>(other, step, t.run - Least(t.run, size - (t.start + tile.first) % size));
    v.Mul<int32_t>(run, other, t.runFactor);
    v.ShiftRight<uint32_t>(run, run, t.runShift);
    v.Mul<int32_t>(r[3], run, t.run);
    v.Sub<int32_t>(other, other, r[3]);
    v.Min<int32_t>(step, step, other);
    v.Mul<int32_t>(run, run, input.runPitch);
    v.Add<int32_t>(offsets, offsets, run);
  }
  v.Mul<int32_t>(step, step, input.stepPitch);
  v.Add<int32_t>(offsets, offsets, step);
}

// The chip widens narrow integers only through floats, and gathers no bytes. So this gathers the
// word around each element and multiplies the element into its top bits, from where lift shifts it.
__aicore__ inline void GatherNarrow(Lanes v, const Reg& out, const Reg& staged, uint32_t bytes, const Reg& offsets,
                                    const Reg& other) {
  v.ShiftRight<uint32_t>(other, offsets, 2);
  v.ShiftLeft(other, other, 2);
  v.Gather<int32_t>(out, staged, other, 0);
  for (uint32_t bit = bytes - 1; bit < 2; ++bit) {
    // The factor is 1 where this bit of the offset is set.
    const uint32_t factor = 1u << (8 << bit);
    v.ShiftLeft(other, offsets, 31 - bit);
    v.ShiftRight<uint32_t>(other, other, 31);
    v.Mul<int32_t>(other, other, 1 - factor);
    v.Add<int32_t>(other, other, factor);
    v.Mul<int32_t>(out, out, other);
  }
}

// `first + column * across + row * down` in 32 bits, for the part of those three 64-bit numbers that
// `shift` and `mask` pick. `r` holds the lanes' columns, their rows and a spare register.
__aicore__ inline void OffsetPart(const Tiling& t, const Tile& tile, int k, const Reg& out, const Bank& r,
                                  uint32_t shift, uint32_t mask) {
  const Lanes v = Exactly(t.width * t.depth);
  v.Mul<int32_t>(out, r[0], uint32_t(TileAxis(t).stride[k] >> shift) & mask);
  v.Add<int32_t>(out, out, uint32_t(tile.address[k] >> shift) & mask);
  if (t.height == 1) return;
  v.Mul<int32_t>(r[2], r[1], uint32_t(RowAxis(t).stride[k] >> shift) & mask);
  v.Add<int32_t>(out, out, r[2]);
}

// Puts each lane's offset by input k's strides into r[0] and r[1]. It works in three more registers.
__aicore__ inline void ComputeOffsets(const Tiling& t, const Tile& tile, int k, const Bank& r, const Reg& iota) {
  const Lanes v = Exactly(t.width * t.depth);
  const Reg low = r[0], high = r[1];
  const Bank places = r.From(2);
  OutputOfLane(t, v, places[0], iota);
  if (t.height > 1) {
    v.ShiftRight<uint32_t>(places[1], places[0], t.acrossBits);
    v.LowBits(places[0], places[0], t.acrossBits);
  }
  // What the low word carries into the high one. A tile has at most 2^13 lanes, so 16-bit digits fit.
  OffsetPart(t, tile, k, high, places, 0, 0xFFFF);
  v.ShiftRight<uint32_t>(high, high, 16);
  OffsetPart(t, tile, k, low, places, 16, 0xFFFF);
  v.Add<int32_t>(high, high, low);
  v.ShiftRight<uint32_t>(high, high, 16);
  OffsetPart(t, tile, k, low, places, 32, ~0u);
  v.Add<int32_t>(high, high, low);
  OffsetPart(t, tile, k, low, places, 0, ~0u);
}

// Points in[0], and for a 64-bit input in[1], at an input's lanes. Returns how many of the
// registers `r` those keep. A gather of a narrow input works in one more.
__aicore__ inline uint32_t Promote(const Tiling& t, const Input& input, const Reg& staged, const Reg& offsets,
                                   const Bank& r, Reg* in) {
  if (input.direct && input.format == kBits) {
    in[0] = staged;
    return 0;
  }
  const Lanes v = Exactly(t.width * t.depth);
  const uint32_t kept = input.bytes == 8 ? 2 : 1;
  in[0] = r[0];
  if (input.format != kBits) {
    Reg halves = staged;
    if (!input.direct) {
      halves = r[1];
      v.Gather<uint16_t>(halves, staged, offsets, 0);
    }
    if (input.format == kFloat16) {
      v.Cast<float, half>(in[0], halves, RoundMode::CAST_NONE);
    } else {
      v.Cast<float, bfloat16_t>(in[0], halves, RoundMode::CAST_NONE);
    }
    return kept;
  }
  if (input.bytes < 4) {
    GatherNarrow(v, in[0], staged, input.bytes, offsets, r[1]);
    return kept;
  }
  for (uint32_t part = 0; part < kept; ++part) {
    in[part] = r[part];
    v.Gather<int32_t>(in[part], staged, offsets, 4 * part);
  }
  return kept;
}

}  // namespace rr
