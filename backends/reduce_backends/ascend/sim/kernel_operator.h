// The part of Ascend C that the kernels use, with Huawei's names and argument orders, on the model.
// It has no GetValue or SetValue: in a kernel that compiles here, the scalar unit sees no element.
#pragma once

#include "model.h"

#define __aicore__
#define __global__
#define __vector__
#define __gm__

struct half {
  uint16_t bits;
};
struct bfloat16_t {
  uint16_t bits;
};

enum pipe_t { PIPE_V = model::kVector, PIPE_MTE2 = model::kCopyIn, PIPE_MTE3 = model::kCopyOut };

namespace model {

template <typename T> constexpr Type kTypeOf = T::is_not_a_type_of_the_chip;
template <> inline constexpr Type kTypeOf<int8_t> = Type::I8;
template <> inline constexpr Type kTypeOf<uint8_t> = Type::U8;
template <> inline constexpr Type kTypeOf<int16_t> = Type::I16;
template <> inline constexpr Type kTypeOf<uint16_t> = Type::U16;
template <> inline constexpr Type kTypeOf<half> = Type::F16;
template <> inline constexpr Type kTypeOf<bfloat16_t> = Type::BF16;
template <> inline constexpr Type kTypeOf<int32_t> = Type::I32;
template <> inline constexpr Type kTypeOf<uint32_t> = Type::U32;
template <> inline constexpr Type kTypeOf<float> = Type::F32;
template <> inline constexpr Type kTypeOf<int64_t> = Type::I64;
template <> inline constexpr Type kTypeOf<double> = Type::F64;

constexpr int Event(Pipe from, Pipe to) { return from * kPipes + to; }

}  // namespace model

namespace AscendC {

using RoundMode = model::Round;
using CMPMODE = model::Relation;
enum class SELMODE { VSEL_TENSOR_TENSOR_MODE = 2 };
enum class TPosition { VECIN, VECOUT, VECCALC };
enum class HardEvent {
  MTE2_V = model::Event(model::kCopyIn, model::kVector),
  V_MTE2 = model::Event(model::kVector, model::kCopyIn),
  V_MTE3 = model::Event(model::kVector, model::kCopyOut),
  MTE3_V = model::Event(model::kCopyOut, model::kVector),
};

template <typename T>
class LocalTensor {
 public:
  LocalTensor() = default;
  explicit LocalTensor(const model::Operand& at) : place{at.address, at.end, model::kTypeOf<T>} {}

  LocalTensor operator[](uint32_t offset) const { return LocalTensor(model::Slice(place, offset)); }
  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return LocalTensor<U>(place);
  }

  model::Operand place = {};
};

template <typename T>
struct GlobalTensor {
  void SetGlobalBuffer(T* buffer) { pointer = buffer; }

  T* pointer = nullptr;
};

template <TPosition position>
struct TBuf {
  template <typename T>
  LocalTensor<T> Get() {
    return LocalTensor<T>(place);
  }

  model::Operand place = {};
};

template <TPosition position, int32_t depth>
struct TQue {
  template <typename T>
  LocalTensor<T> AllocTensor() {
    return LocalTensor<T>(model::AllocTensor(handle));
  }
  template <typename T>
  void EnQue(const LocalTensor<T>& tensor) {
    model::EnQue(handle, tensor.place);
  }
  template <typename T>
  LocalTensor<T> DeQue() {
    return LocalTensor<T>(model::DeQue(handle));
  }
  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor) {
    model::FreeTensor(handle, tensor.place);
  }

  int handle = -1;
};

struct TPipe {
  template <TPosition position>
  void InitBuffer(TBuf<position>& buffer, uint32_t bytes) {
    buffer.place = model::Allocate(bytes);
  }
  template <TPosition position, int32_t depth>
  void InitBuffer(TQue<position, depth>& queue, uint8_t buffers, uint32_t bytes) {
    static_assert(position != TPosition::VECCALC, "a queue joins two pipes");
    const bool in = position == TPosition::VECIN;
    queue.handle = model::MakeQueue(in ? model::kCopyIn : model::kVector, in ? model::kVector : model::kCopyOut,
                                    depth, buffers, bytes);
  }
};

inline int64_t GetBlockIdx() { return model::CoreIndex(); }
inline int64_t GetBlockNum() { return model::CoreCount(); }
inline void SyncAll() { model::SyncAll(); }

template <pipe_t pipe>
void PipeBarrier() {
  model::Barrier(model::Pipe(pipe));
}
template <HardEvent event>
void SetFlag(int32_t id) {
  model::SetFlag(model::Pipe(int(event) / model::kPipes), model::Pipe(int(event) % model::kPipes), id);
}
template <HardEvent event>
void WaitFlag(int32_t id) {
  model::WaitFlag(model::Pipe(int(event) / model::kPipes), model::Pipe(int(event) % model::kPipes), id);
}

struct BinaryRepeatParams {
  BinaryRepeatParams(uint64_t dstBlk, uint64_t src0Blk, uint64_t src1Blk, uint64_t dstRep, uint64_t src0Rep,
                     uint64_t src1Rep)
      : strides{{dstBlk, dstRep}, {src0Blk, src0Rep}, {src1Blk, src1Rep}} {}

  model::Strides strides[3];
};

#define MODEL_BINARY(NAME)                                                                                 \
  template <typename T>                                                                                    \
  void NAME(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b, int32_t count) {  \
    model::Elementwise(model::Op::NAME, dst.place, &a.place, &b.place, nullptr, count);                    \
  }                                                                                                        \
  template <typename T>                                                                                    \
  void NAME(const LocalTensor<T>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b, uint64_t mask,    \
            uint64_t repeatTime, const BinaryRepeatParams& params) {                                       \
    const model::Operand operands[] = {dst.place, a.place, b.place};                                       \
    model::Strided(model::Op::NAME, operands, params.strides, mask, repeatTime);                           \
  }
#define MODEL_UNARY(NAME)                                                              \
  template <typename T>                                                                \
  void NAME(const LocalTensor<T>& dst, const LocalTensor<T>& a, int32_t count) {       \
    model::Elementwise(model::Op::NAME, dst.place, &a.place, nullptr, nullptr, count); \
  }
#define MODEL_WITH_SCALAR(NAME, OP)                                                               \
  template <typename T>                                                                           \
  void NAME(const LocalTensor<T>& dst, const LocalTensor<T>& a, const T& scalar, int32_t count) { \
    model::Elementwise(model::Op::OP, dst.place, &a.place, nullptr, &scalar, count);              \
  }
MODEL_BINARY(Add)
MODEL_BINARY(Sub)
MODEL_BINARY(Mul)
MODEL_BINARY(Div)
MODEL_BINARY(Min)
MODEL_BINARY(Max)
MODEL_BINARY(And)
MODEL_BINARY(Or)
MODEL_UNARY(Abs)
MODEL_UNARY(Sqrt)
MODEL_UNARY(Not)
MODEL_WITH_SCALAR(Adds, Add)
MODEL_WITH_SCALAR(Muls, Mul)
MODEL_WITH_SCALAR(ShiftLeft, ShiftLeft)
MODEL_WITH_SCALAR(ShiftRight, ShiftRight)
#undef MODEL_BINARY
#undef MODEL_UNARY
#undef MODEL_WITH_SCALAR

template <typename T>
void Duplicate(const LocalTensor<T>& dst, const T& scalar, int32_t count) {
  model::Elementwise(model::Op::Duplicate, dst.place, nullptr, nullptr, &scalar, count);
}
template <typename T>
void CreateVecIndex(LocalTensor<T> dst, const T& firstValue, uint32_t count) {
  model::Elementwise(model::Op::Index, dst.place, nullptr, nullptr, &firstValue, count);
}
template <typename T, typename U>
void Cast(const LocalTensor<T>& dst, const LocalTensor<U>& src, RoundMode mode, uint32_t count) {
  model::Cast(dst.place, src.place, mode, count);
}
template <typename T>
void Compare(const LocalTensor<uint8_t>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b, CMPMODE mode,
             uint32_t count) {
  model::Compare(dst.place, a.place, b.place, mode, count);
}
template <typename T>
void Select(const LocalTensor<T>& dst, const LocalTensor<uint8_t>& mask, const LocalTensor<T>& a,
            const LocalTensor<T>& b, SELMODE, uint32_t count) {
  model::Select(dst.place, mask.place, a.place, b.place, count);
}
template <typename T>
void Gather(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint32_t>& srcOffset,
            uint32_t srcBaseAddr, uint32_t count) {
  model::Gather(dst.place, src.place, srcOffset.place, srcBaseAddr, count);
}

struct GatherMaskParams {
  GatherMaskParams(uint64_t src0BlockStride, uint64_t repeatTimes, uint64_t src0RepeatStride, uint64_t)
      : repeats(repeatTimes), strides{src0BlockStride, src0RepeatStride} {}

  uint64_t repeats;
  model::Strides strides;
};

template <typename T>
void GatherMask(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint8_t pattern, bool reduceMode, uint32_t,
                const GatherMaskParams& params, uint64_t& rsvdCnt) {
  rsvdCnt = model::Alternate(dst.place, src.place, pattern, reduceMode, params.repeats, params.strides);
}

// The mask comes before the repeats in the first of these, and after them in the other two.
template <typename T>
void WholeReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint64_t mask, uint64_t repeatTime,
                    uint64_t dstRepStride, uint64_t srcBlkStride, uint64_t srcRepStride) {
  model::Sum(dst.place, src.place, 0, mask, repeatTime, dstRepStride, {srcBlkStride, srcRepStride});
}
template <typename T>
void BlockReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint64_t repeatTime, uint64_t mask,
                    uint64_t dstRepStride, uint64_t srcBlkStride, uint64_t srcRepStride) {
  model::Sum(dst.place, src.place, 32 / sizeof(T), mask, repeatTime, dstRepStride, {srcBlkStride, srcRepStride});
}
template <typename T>
void PairReduceSum(const LocalTensor<T>& dst, const LocalTensor<T>& src, uint64_t repeatTime, uint64_t mask,
                   uint64_t dstRepStride, uint64_t srcBlkStride, uint64_t srcRepStride) {
  model::Sum(dst.place, src.place, 2, mask, repeatTime, dstRepStride, {srcBlkStride, srcRepStride});
}

struct DataCopyExtParams {
  DataCopyExtParams(uint64_t blockCount, uint64_t blockLen, uint32_t srcStride, uint32_t dstStride, uint32_t)
      : bursts{blockCount, blockLen, srcStride, dstStride} {}

  model::Bursts bursts;
};

template <typename T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams(bool isPad, uint8_t leftPadding, uint8_t rightPadding, T paddingValue)
      : filled(isPad), left(leftPadding), right(rightPadding), value(paddingValue) {}

  bool filled;
  uint8_t left, right;
  T value;
};

template <typename T>
void DataCopyPad(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const DataCopyExtParams& params,
                 const DataCopyPadExtParams<T>& pad) {
  model::CopyIn(dst.place, src.pointer, params.bursts, {pad.filled, pad.left, pad.right, &pad.value});
}
template <typename T>
void DataCopyPad(const GlobalTensor<T>& dst, const LocalTensor<T>& src, const DataCopyExtParams& params) {
  model::CopyOut(dst.pointer, src.place, params.bursts);
}

}  // namespace AscendC
