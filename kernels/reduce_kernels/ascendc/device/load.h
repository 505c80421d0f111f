// Copying a tile in, and promoting it to registers of 32-bit lanes.
#pragma once

#include "copy.h"
#include "tiling.h"

namespace rr {

// One copy for each run of the innermost reduced axis that the tile meets.
__aicore__ inline void CopyIn(const Tiling& t, const Tile& tile, int k, const Reg& staged) {
  const Input& input = t.inputs[k];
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
    const Bursts& many = kept.count > reduced.count ? kept : reduced;
    const Bursts& few = kept.count > reduced.count ? reduced : kept;
    const uint64_t source = tile.address[k] + ReducedOffset(t, k, index);
    const uint64_t target = input.offset + (input.runPitch ? run * input.runPitch : done * input.stepPitch);
    for (uint64_t i = 0; i < few.count; ++i) {
      Copy<Direction::kIn>(staged[(target + i * few.pitch) / 4], source + i * few.stride, bytes, many);
    }
    done += steps;
  }
}

// Leaves in r[0] the byte at which CopyIn put each lane's element.
__aicore__ inline void StagedOffsets(const Tiling& t, const Tile& tile, const Input& input, Lanes v,
                                     const Bank& r, const Reg& iota) {
  const Reg offsets = r[0], step = r[1], run = r[2], other = r[3];
  OutputOfLane(t, v, offsets, iota);
  v.Mul<int32_t>(offsets, offsets, input.keptPitch);
  StepOfLane(t, v, step, iota);
  if (input.runPitch) {
    // The tile's first run may be short. Counted from where a whole one would start, a step's run
    // is a quotient, and its place in that run the remainder.
    const uint64_t size = StepAxis(t).size;
    v.Add<int32_t>(other, step, t.run - Least(t.run, size - (t.start + tile.first) % size));
    v.Mul<int32_t>(run, other, t.runFactor);
    v.ShiftRight<uint32_t>(run, run, t.runShift);
    v.Mul<int32_t>(r[4], run, t.run);
    v.Sub<int32_t>(other, other, r[4]);
    v.Min<int32_t>(step, step, other);
    v.Mul<int32_t>(run, run, input.runPitch);
    v.Add<int32_t>(offsets, offsets, run);
  }
  v.Mul<int32_t>(step, step, input.stepPitch);
  v.Add<int32_t>(offsets, offsets, step);
}

// The chip widens narrow integers only through floats, and gathers no bytes. So this gathers the
// word around each element and multiplies the element into its top bits, from where lift shifts it.
__aicore__ inline void GatherNarrow(Lanes v, const Reg& out, const Reg& staged, uint32_t bytes, const Bank& r) {
  const Reg offsets = r[0], other = r[1];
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

// Points in[0], and for a 64-bit input in[1], at an input's lanes. Returns how many of the
// registers `r` those keep. A gather works in two more, or in five if the input has padded runs.
__aicore__ inline uint32_t Promote(const Tiling& t, const Tile& tile, const Input& input, const Reg& staged,
                                   const Bank& r, const Reg& iota, Reg* in) {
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
      StagedOffsets(t, tile, input, v, r.From(1), iota);
      halves = r[2];
      v.Gather<uint16_t>(halves, staged, r[1], 0);
    }
    if (input.format == kFloat16) {
      v.Cast<float, half>(in[0], halves, RoundMode::CAST_NONE);
    } else {
      v.Cast<float, bfloat16_t>(in[0], halves, RoundMode::CAST_NONE);
    }
    return kept;
  }
  StagedOffsets(t, tile, input, v, r.From(kept), iota);
  if (input.bytes < 4) {
    GatherNarrow(v, in[0], staged, input.bytes, r.From(kept));
    return kept;
  }
  for (uint32_t part = 0; part < kept; ++part) {
    in[part] = r[part];
    v.Gather<int32_t>(in[part], staged, r[kept], 4 * part);
  }
  return kept;
}

}  // namespace rr
