// Strided copies between global memory and the Unified Buffer.
#pragma once

#include "lanes.h"

namespace rr {

constexpr uint64_t kMaxBursts = 4095;
constexpr uint64_t kMaxGap = 0xFFFFFFFFu;

// `count` bursts, `stride` bytes apart in global memory and `pitch` bytes apart in the buffer.
struct Bursts {
  uint64_t count, stride, pitch;
};

enum class Direction { kIn, kOut };

// Each burst starts a 32-byte block of the buffer, and DataCopyPad pads its end.
template <Direction direction>
__aicore__ inline void Copy(const Reg& buffer, uint64_t address, uint32_t bytes, const Bursts& bursts) {
  // A gap is unsigned and has 32 bits, so bursts that overlap or lie far apart go one by one.
  const bool together = bursts.count > 1 && bursts.stride >= bytes && bursts.stride - bytes <= kMaxGap;
  const uint64_t batch = together ? kMaxBursts : 1;
  const uint32_t globalGap = together ? bursts.stride - bytes : 0;
  const uint32_t localGap = together ? (bursts.pitch - RoundUp(bytes, kBlockBytes)) / kBlockBytes : 0;
  for (uint64_t done = 0; done < bursts.count; done += batch) {
    AscendC::GlobalTensor<uint8_t> memory;
    memory.SetGlobalBuffer(reinterpret_cast<__gm__ uint8_t*>(address + done * bursts.stride));
    const AscendC::LocalTensor<uint8_t> staged = As<uint8_t>(buffer)[done * bursts.pitch];
    const uint16_t count = Least(batch, bursts.count - done);
    if constexpr (direction == Direction::kIn) {
      AscendC::DataCopyPad(staged, memory, AscendC::DataCopyExtParams(count, bytes, globalGap, localGap, 0),
                           AscendC::DataCopyPadExtParams<uint8_t>(false, 0, 0, 0));
    } else {
      AscendC::DataCopyPad(memory, staged, AscendC::DataCopyExtParams(count, bytes, localGap, globalGap, 0));
    }
  }
}

}  // namespace rr
