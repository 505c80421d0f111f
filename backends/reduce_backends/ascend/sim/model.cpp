// The model's runtime, built once: launches, allocation, queues and flags.
#include <fenv.h>
#include <stdlib.h>

#include "acl/acl.h"
#include "copies.h"
#include "core.h"
#include "vector.h"

namespace model {
namespace {

constexpr aclError kVectorCoreException = 507035;

thread_local Violation lastViolation;
thread_local aclError lastError;

Queue& QueueOf(int handle) {
  Require(handle >= 0, "a queue is used before InitBuffer");
  return current->queue[handle];
}

// The buffer that has been in this state the longest.
Queue::Buffer* Oldest(Queue& queue, Queue::State state) {
  Queue::Buffer* oldest = nullptr;
  for (Queue::Buffer* b = queue.buffer; b < queue.buffer + queue.size; ++b) {
    if (b->state == state && (!oldest || b->since < oldest->since)) oldest = b;
  }
  return oldest;
}

uint64_t CountOf(const Queue& queue, Queue::State state) {
  uint64_t count = 0;
  for (uint64_t i = 0; i < queue.size; ++i) count += queue.buffer[i].state == state;
  return count;
}

Operand Receive(Queue::Buffer* buffer, Pipe pipe, Queue::State next, const char* otherwise) {
  Require(buffer, otherwise);
  current->known[pipe].Learn(buffer->handed);
  buffer->state = next;
  return buffer->place;
}

void Hand(Queue& queue, const Operand& tensor, Queue::State from, Pipe pipe, Queue::State next, const char* otherwise) {
  for (Queue::Buffer* b = queue.buffer; b < queue.buffer + queue.size; ++b) {
    if (b->place.address == tensor.address && b->state == from) {
      *b = {b->place, next, current->AfterAll(pipe), ++current->ticket};
      return;
    }
  }
  Stop("%s", otherwise);
}

Core::Flag& FlagOf(Pipe from, Pipe to, int64_t id) {
  Require(id >= 0 && id <= 5, "event ids are 0 to 5");
  return current->flags[from][to][id];
}

void RunCore(Core& core, const Settings* chip, int64_t index, int64_t count, void (*body)(void*), void* closure) {
  Counts* tally = chip->counts;
  memset(&core, 0, __builtin_offsetof(Core, history));
  core.settings = chip;
  core.counts = tally;
  core.index = index;
  core.count = count;
  const uint64_t before = tally->bytesIn;
  body(closure);
  tally->busyCores += tally->bytesIn > before;
  for (const auto& from : core.flags) {
    for (const auto& to : from) {
      for (const Core::Flag& flag : to) Require(!flag.set, "a SetFlag has no WaitFlag");
    }
  }
  for (int q = 0; q < core.queues; ++q) {
    Require(CountOf(core.queue[q], Queue::kFree) == core.queue[q].size, "a queue's tensor is never freed");
  }
}

}  // namespace

Operand Allocate(uint64_t bytes) {
  Core& core = *current;
  const uint64_t address = core.allocated;
  core.allocated += (bytes + kBlock - 1) / kBlock * kBlock;
  core.CheckRoom();
  for (uint64_t at = address; at < core.allocated; at += 4) *core.At<uint32_t>(at) = kPoison;
  for (uint64_t at = address; at < core.allocated; at += kBlock) core.history[at / kBlock] = {};
  return {address, core.allocated, Type::U8};
}

Operand Slice(const Operand& tensor, uint64_t offset) {
  const uint64_t address = tensor.address + offset * Bytes(tensor.type);
  Require(address < tensor.end, "a slice must start before the end of its tensor");
  return {address, tensor.end, tensor.type};
}

int MakeQueue(Pipe producer, Pipe consumer, uint64_t depth, uint64_t buffers, uint64_t bytes) {
  uint64_t events = buffers;
  for (int q = 0; q < current->queues; ++q) {
    if (current->queue[q].producer == producer) events += current->queue[q].size;
  }
  Require(buffers && events <= 8, "the queues of one position have 1 to 8 buffers");
  Queue& queue = current->queue[current->queues];
  queue = {producer, consumer, depth, buffers, {}};
  for (uint64_t i = 0; i < buffers; ++i) queue.buffer[i].place = Allocate(bytes);
  return current->queues++;
}

Operand AllocTensor(int handle) {
  Queue& queue = QueueOf(handle);
  return Receive(Oldest(queue, Queue::kFree), queue.producer, Queue::kFilling, "AllocTensor finds no free buffer");
}

void EnQue(int handle, const Operand& tensor) {
  Queue& queue = QueueOf(handle);
  Require(CountOf(queue, Queue::kQueued) < queue.depth, "EnQue exceeds the queue's depth");
  Hand(queue, tensor, Queue::kFilling, queue.producer, Queue::kQueued, "EnQue takes a tensor from AllocTensor");
}

Operand DeQue(int handle) {
  Queue& queue = QueueOf(handle);
  return Receive(Oldest(queue, Queue::kQueued), queue.consumer, Queue::kInUse, "DeQue finds the queue empty");
}

void FreeTensor(int handle, const Operand& tensor) {
  Queue& queue = QueueOf(handle);
  Hand(queue, tensor, Queue::kInUse, queue.consumer, Queue::kFree, "FreeTensor takes a tensor from DeQue");
}

void SetFlag(Pipe from, Pipe to, int64_t id) {
  Core::Flag& flag = FlagOf(from, to, id);
  Require(!flag.set, "SetFlag finds its flag already set");
  flag = {true, current->AfterAll(from)};
}

void WaitFlag(Pipe from, Pipe to, int64_t id) {
  Core::Flag& flag = FlagOf(from, to, id);
  Require(flag.set, "a WaitFlag has no SetFlag");
  current->known[to].Learn(flag.clock);
  flag.set = false;
}

void Barrier(Pipe pipe) { current->known[pipe] = current->AfterAll(pipe); }
void SyncAll() { Stop("SyncAll can deadlock across streams; use a second launch"); }
int64_t CoreIndex() { return current->index; }
int64_t CoreCount() { return current->count; }

void Run(uint32_t cores, void* stream, void (*body)(void*), void* closure) {
  const Settings* chip = static_cast<const Settings*>(stream);
  // The calling thread may flush subnormals, which the chip does not.
  fenv_t saved;
  fegetenv(&saved);
  fesetenv(FE_DFL_ENV);
  current = static_cast<Core*>(aligned_alloc(alignof(Core), sizeof(Core)));
  try {
    Require(current, "the model is out of memory");
    Require(cores >= 1 && cores <= chip->cores, "a launch takes from one to all of the chip's cores");
    for (uint32_t index = 0; index < cores; ++index) RunCore(*current, chip, index, cores, body, closure);
  } catch (const Violation& violation) {
    lastViolation = violation;
    lastError = kVectorCoreException;
  }
  free(current);
  fesetenv(&saved);
}

}  // namespace model

extern "C" aclError aclrtGetLastError(aclrtLastErrLevel) {
  const aclError error = model::lastError;
  model::lastError = ACL_SUCCESS;
  return error;
}

extern "C" const char* aclGetRecentErrMsg() { return model::lastViolation.text; }
