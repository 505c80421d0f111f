// One vector core: its Unified Buffer, and what each of its pipes is known to have finished.
//
// Calls take effect at once, in program order. Beside that, each pipe has a clock, and each 32-byte
// block remembers who last wrote and read it. An access that no barrier, flag or queue orders after
// a conflicting one is stopped, whether or not the chip would have happened to get it right.
#pragma once

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "model.h"

namespace model {

constexpr uint64_t kBlock = 32, kRepeat = 256, kMaxRepeats = 255;
constexpr uint64_t kChipBytes = 192 << 10, kSelectBytes = 8 << 10;
// A NaN as a half, a bfloat16 and a float, and far from any small integer.
constexpr uint32_t kPoison = 0x7FDB7FDB;

struct Region {
  uint64_t begin, end, writable;
};

// These two are mirrored in __init__.py.
struct Counts {
  uint64_t bytesIn, bytesOut, calls, repeats, overlappedRepeats, busyCores;
};
// The chip and its global memory, which a launch is given as its stream. It adds to `counts`.
struct Settings {
  uint64_t cores, bufferBytes;
  int64_t drift;
  uint64_t regions;
  const Region* region;
  Counts* counts;
};

struct Violation {
  char text[256];
};

[[noreturn]] __attribute__((format(printf, 1, 2))) inline void Stop(const char* format, ...) {
  Violation violation;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(violation.text, sizeof violation.text, format, arguments);
  va_end(arguments);
  throw violation;
}

inline void Require(bool holds, const char* rule) {
  if (!holds) Stop("%s", rule);
}

inline uint64_t Bytes(Type type) {
  constexpr uint64_t sizes[] = {1, 1, 2, 2, 2, 2, 4, 4, 4, 8, 8};
  return sizes[int(type)];
}

// For each pipe, the latest of its calls that is certain to be over.
struct Clock {
  uint64_t latest[kPipes];

  void Learn(const Clock& other) {
    for (int p = 0; p < kPipes; ++p) latest[p] = other.latest[p] > latest[p] ? other.latest[p] : latest[p];
  }
};

struct Queue {
  enum State { kFree, kFilling, kQueued, kInUse };
  struct Buffer {
    Operand place;
    State state;
    Clock handed;
    uint64_t since;
  };

  Pipe producer, consumer;
  uint64_t depth, size;
  Buffer buffer[8];
};

struct Core {
  struct History {
    uint64_t written, read[kPipes];
    Pipe writer;
  };
  struct Flag {
    bool set;
    Clock clock;
  };

  const Settings* settings;
  Counts* counts;
  int64_t index, count;
  uint64_t allocated, ticket;
  bool selects;
  Clock issued, known[kPipes];
  Flag flags[kPipes][kPipes][6];
  int queues;
  Queue queue[16];
  History history[kChipBytes / kBlock];
  alignas(32) unsigned char memory[kChipBytes];

  template <typename T>
  T* At(uint64_t address) {
    return reinterpret_cast<T*>(memory + address);
  }

  Clock AfterAll(Pipe pipe) const {
    Clock clock = known[pipe];
    clock.latest[pipe] = issued.latest[pipe];
    return clock;
  }

  void CheckRoom() const {
    const uint64_t room = settings->bufferBytes - (selects ? kSelectBytes : 0);
    if (allocated > room) {
      Stop("%llu bytes are allocated, but the Unified Buffer has %llu%s", (unsigned long long)allocated,
           (unsigned long long)room, selects ? " once Select is used" : "");
    }
  }
};

inline thread_local Core* current;

// One call on one pipe. Declare what it writes before what it reads.
class Call {
 public:
  explicit Call(Pipe on, uint64_t repeats = 0) : core(*current), pipe(on), now(++core.issued.latest[on]) {
    Require(repeats <= kMaxRepeats, "a call has at most 255 repeats");
    core.counts->calls += 1;
    core.counts->repeats += repeats;
    if (core.known[kVector].latest[kCopyIn] < core.issued.latest[kCopyIn]) core.counts->overlappedRepeats += repeats;
  }

  void Write(const Operand& x, uint64_t offset, uint64_t bytes) {
    const Clock known = core.known[pipe];
    for (Core::History *h = First(x, offset, bytes), *end = Past(x, offset, bytes); h < end; ++h) {
      if (h->written > known.latest[h->writer] && !Mine(*h)) Race("overwrites what", h->writer, "wrote");
      for (int p = 0; p < kPipes; ++p) {
        if (h->read[p] > known.latest[p] && !(p == pipe && h->read[p] == now)) Race("overwrites what", Pipe(p), "read");
      }
      h->written = now;
      h->writer = pipe;
    }
  }

  void Read(const Operand& x, uint64_t offset, uint64_t bytes) {
    const Clock known = core.known[pipe];
    for (Core::History *h = First(x, offset, bytes), *end = Past(x, offset, bytes); h < end; ++h) {
      if (h->written > known.latest[h->writer] && !Mine(*h)) Race("reads what", h->writer, "wrote");
      if (pipe == kCopyOut) Require(h->written, "a copy out reads part of the buffer that was never written");
      h->read[pipe] = now;
    }
  }

  bool Wrote(const Operand& x, uint64_t offset) const { return Mine(*First(x, offset, 1)); }

  Core& core;

 private:
  bool Mine(const Core::History& h) const { return h.writer == pipe && h.written == now; }

  Core::History* First(const Operand& x, uint64_t offset, uint64_t bytes) const {
    Require(x.address + offset + bytes <= x.end, "an operand reaches past the end of its tensor");
    return core.history + (x.address + offset) / kBlock;
  }
  Core::History* Past(const Operand& x, uint64_t offset, uint64_t bytes) const {
    return core.history + (x.address + offset + bytes + kBlock - 1) / kBlock;
  }

  [[noreturn]] void Race(const char* action, Pipe other, const char* earlier) const {
    static const char* const names[] = {"PIPE_V", "PIPE_MTE2", "PIPE_MTE3"};
    Stop("%s %s %s %s with no %s between them", names[pipe], action, names[other], earlier,
         other == pipe ? "PipeBarrier" : "queue or flag");
  }

  const Pipe pipe;
  const uint64_t now;
};

inline void RequireAligned(const Operand& x) {
  Require(x.address % kBlock == 0, "an operand in the Unified Buffer must be aligned to 32 bytes");
}

}  // namespace model
