// DataCopyPad, in both directions. Part of model.cpp.
#pragma once

#include "core.h"

namespace model {
namespace {

uint64_t WholeBlocks(uint64_t bytes) { return (bytes + kBlock - 1) / kBlock * kBlock; }

void CheckCopy(const Operand& local, const void* global, const Bursts& bursts, uint64_t globalGap, bool writes) {
  RequireAligned(local);
  Require(bursts.count <= 4095, "DataCopyPad takes at most 4095 blocks");
  Require(bursts.bytes <= 2097151, "a block of DataCopyPad has at most 2097151 bytes");
  Require(bursts.bytes % Bytes(local.type) == 0, "a block of DataCopyPad holds whole elements");
  Require(bursts.count && bursts.bytes, "an empty DataCopyPad does nothing");
  const uint64_t begin = reinterpret_cast<uint64_t>(global);
  const uint64_t end = begin + bursts.count * (bursts.bytes + globalGap) - globalGap;
  const Settings& settings = *current->settings;
  for (const Region* r = settings.region; r < settings.region + settings.regions; ++r) {
    if (r->begin <= begin && end <= r->end && (r->writable || !writes)) return;
  }
  Stop("a copy %s global memory outside the launch's %s", writes ? "writes" : "reads", writes ? "outputs" : "tensors");
}

}  // namespace

void CopyIn(const Operand& out, const void* source, const Bursts& bursts, const Padding& padding) {
  CheckCopy(out, source, bursts, bursts.sourceGap, false);
  const uint64_t size = Bytes(out.type), left = padding.left * size, right = padding.right * size;
  Require(left <= kBlock && right <= kBlock, "a pad of DataCopyPad has at most 32 bytes");
  const uint64_t padded = WholeBlocks(left + bursts.bytes + right);
  Call call(kCopyIn);
  for (uint64_t i = 0; i < bursts.count; ++i) {
    const uint64_t offset = i * (padded + bursts.targetGap * kBlock);
    const char* from = static_cast<const char*>(source) + i * (bursts.bytes + bursts.sourceGap);
    call.Write(out, offset, padded);
    char* to = call.core.At<char>(out.address + offset);
    const uint32_t poison[] = {kPoison, kPoison};
    const void* filler = left + right == 0 ? from : padding.filled ? padding.value : poison;
    for (uint64_t at = 0; at < left; at += size) memcpy(to + at, filler, size);
    memcpy(to + left, from, bursts.bytes);
    for (uint64_t at = left + bursts.bytes; at < padded; ++at) to[at] = static_cast<const char*>(filler)[at & (size - 1)];
  }
  call.core.counts->bytesIn += bursts.count * bursts.bytes;
}

void CopyOut(void* target, const Operand& a, const Bursts& bursts) {
  CheckCopy(a, target, bursts, bursts.targetGap, true);
  Call call(kCopyOut);
  for (uint64_t i = 0; i < bursts.count; ++i) {
    const uint64_t offset = i * (WholeBlocks(bursts.bytes) + bursts.sourceGap * kBlock);
    call.Read(a, offset, bursts.bytes);
    memcpy(static_cast<char*>(target) + i * (bursts.bytes + bursts.targetGap), call.core.At<char>(a.address + offset),
           bursts.bytes);
  }
  call.core.counts->bytesOut += bursts.count * bursts.bytes;
}

}  // namespace model
