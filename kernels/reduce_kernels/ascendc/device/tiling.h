// What the host tells the kernel, and where each tile lies. Every field is a uint64_t, in the order
// in which reduce_backends/ascend/tiling.py declares and explains it.
#pragma once

#include "program.h"

namespace rr {

enum Format : uint64_t { kBits, kFloat16, kBFloat16, kComputed };

struct Input {
  uint64_t bytes, format, direct, offset, rowPitch, keptPitch, stepPitch, runPitch, keptInBurst, stepInBurst;
};

struct Output {
  uint64_t bytes, offset, pitch, blockStride;
};

struct Axis {
  uint64_t size, stride[kInputs + kOutputs];
};

struct Buffers {
  uint64_t stagedIn, stagedOut, iota, gathered, tile, operand, slot, cacheSlot, levels, pool;
};

struct Tiling {
  uint64_t columns, width, height, depth, minorBits, acrossBits, groups, block, blocks;
  uint64_t start, length, count, unit, lastUnit, indexBase;
  uint64_t run, runFactor, runShift, keptAxes, reducedAxes;
  Buffers buffers;
  Input inputs[kInputs];
  Output outputs[kOutputs];
  Axis axes[kAxes];
  uint64_t params[kParams + 1];  // C++ has no empty arrays
};

struct Operands {
  uint64_t address[kInputs + kOutputs];
};

// Up to `width` outputs, in `height` rows of neighbours, by up to `depth` reduced elements. A task is
// one block of one group of outputs, and a core takes the tiles of its tasks in order.
struct Tile {
  uint64_t task, number;
  uint64_t block, first;
  uint32_t rows, outputs, steps;  // `outputs` in each row
  bool endsBlock;
  uint64_t address[kInputs + kOutputs];
};

__aicore__ inline const Axis& TileAxis(const Tiling& t) { return t.axes[t.keptAxes - 1]; }
__aicore__ inline const Axis& RowAxis(const Tiling& t) { return t.axes[t.keptAxes - 2]; }
__aicore__ inline const Axis& StepAxis(const Tiling& t) { return t.axes[t.keptAxes + t.reducedAxes - 1]; }

__aicore__ inline Tile Locate(const Tiling& t, const Operands& operands, uint64_t task, uint64_t number) {
  Tile tile;
  tile.task = task;
  tile.number = number;
  tile.block = task / t.groups;
  tile.first = tile.block * t.block + number * t.depth;
  const uint64_t left = Least(t.block - number * t.depth, t.length - tile.first);
  tile.steps = Least(left, t.depth);
  tile.endsBlock = left <= t.depth;

  // The "address" of an input that is computed counts elements from 0, and so is its value.
  for (int k = 0; k < kInputs + kOutputs; ++k) {
    tile.address[k] = k < kInputs && t.inputs[k].format == kComputed ? 0 : operands.address[k];
  }
  uint64_t rest = task % t.groups;
  for (uint64_t inner = 0; inner < t.keptAxes; ++inner) {
    const Axis& axis = t.axes[t.keptAxes - 1 - inner];
    const uint64_t extent = inner == 0 ? t.width / t.height : inner == 1 ? t.height : 1;
    const uint64_t tiles = (axis.size + extent - 1) / extent, position = rest % tiles * extent;
    if (inner == 0) tile.outputs = Least(extent, axis.size - position);
    if (inner == 1) tile.rows = Least(extent, axis.size - position);
    for (int k = 0; k < kInputs + kOutputs; ++k) tile.address[k] += position * axis.stride[k];
    rest /= tiles;
  }
  return tile;
}

// The bytes from an output's first element of an input to the one at a flattened reduced index.
__aicore__ inline uint64_t ReducedOffset(const Tiling& t, int input, uint64_t index) {
  uint64_t offset = 0;
  for (uint64_t a = t.keptAxes + t.reducedAxes; a-- > t.keptAxes; index /= t.axes[a].size) {
    offset += index % t.axes[a].size * t.axes[a].stride[input];
  }
  return offset;
}

// A tile's lanes are [output][step] in the AR pattern, and [step][output] in RA (`columns`).
// `iota` holds each lane's own number.
__aicore__ inline void Coordinate(const Tiling& t, Lanes v, const Reg& out, const Reg& iota, bool minor) {
  if (minor) {
    v.LowBits(out, iota, t.minorBits);
  } else {
    v.ShiftRight<uint32_t>(out, iota, t.minorBits);
  }
}
__aicore__ inline void StepOfLane(const Tiling& t, Lanes v, const Reg& out, const Reg& iota) {
  Coordinate(t, v, out, iota, !t.columns);
}
__aicore__ inline void OutputOfLane(const Tiling& t, Lanes v, const Reg& out, const Reg& iota) {
  Coordinate(t, v, out, iota, t.columns);
}

}  // namespace rr
