// The model's own interface, beneath the Ascend C names in kernel_operator.h. It takes types and
// wide integers as run-time values, so a call that CANN would refuse or truncate is stopped by name.
#pragma once

#include <stdint.h>

namespace model {

enum class Type { I8, U8, I16, U16, F16, BF16, I32, U32, F32, I64, F64 };
enum class Op { Duplicate, Index, Add, Sub, Mul, Min, Max, Div, Sqrt, Abs, And, Or, Not, ShiftLeft, ShiftRight };
enum class Round { CAST_NONE, CAST_RINT, CAST_TRUNC };
enum class Relation { LT, EQ, LE, NE };
enum Pipe { kVector, kCopyIn, kCopyOut, kPipes };

// A place in the Unified Buffer, and the end of the allocation that it lies in.
struct Operand {
  uint64_t address, end;
  Type type;
};

struct Strides {
  uint64_t block, repeat;
};

struct Bursts {
  uint64_t count, bytes, sourceGap, targetGap;
};

struct Padding {
  bool filled;
  uint64_t left, right;
  const void* value;
};

// `b` is null for a unary operation and for one that takes `scalar`.
void Elementwise(Op, const Operand& out, const Operand* a, const Operand* b, const void* scalar, int64_t count);
void Strided(Op, const Operand operands[3], const Strides strides[3], uint64_t mask, uint64_t repeats);
void Compare(const Operand& out, const Operand& a, const Operand& b, Relation, int64_t count);
void Select(const Operand& out, const Operand& mask, const Operand& a, const Operand& b, int64_t count);
void Cast(const Operand& out, const Operand& a, Round, int64_t count);
void Gather(const Operand& out, const Operand& a, const Operand& offsets, uint64_t base, int64_t count);
uint64_t Alternate(const Operand& out, const Operand& a, uint64_t pattern, bool counted, uint64_t repeats, Strides);
// Adds each `group` of neighbours; 0 stands for a whole repeat.
void Sum(const Operand& out, const Operand& a, uint64_t group, uint64_t mask, uint64_t repeats, uint64_t outStride,
         Strides);
void CopyIn(const Operand& out, const void* source, const Bursts&, const Padding&);
void CopyOut(void* target, const Operand& a, const Bursts&);

Operand Allocate(uint64_t bytes);
Operand Slice(const Operand& tensor, uint64_t offset);
int MakeQueue(Pipe producer, Pipe consumer, uint64_t depth, uint64_t buffers, uint64_t bytes);
Operand AllocTensor(int queue);
void EnQue(int queue, const Operand&);
Operand DeQue(int queue);
void FreeTensor(int queue, const Operand&);
void SetFlag(Pipe from, Pipe to, int64_t id);
void WaitFlag(Pipe from, Pipe to, int64_t id);
void Barrier(Pipe);
void SyncAll();
int64_t CoreIndex();
int64_t CoreCount();

void Run(uint32_t cores, void* stream, void (*body)(void*), void* closure);

// `kernel<<<cores, bytes, stream>>>(...)` is rewritten to `Launch(kernel, cores, bytes, stream)(...)`.
template <typename... Arguments>
auto Launch(void (*kernel)(Arguments...), uint32_t cores, uint32_t, void* stream) {
  return [=](Arguments... arguments) {
    auto body = [&] { kernel(arguments...); };
    Run(cores, stream, [](void* closure) { (*static_cast<decltype(body)*>(closure))(); }, &body);
  };
}

}  // namespace model
