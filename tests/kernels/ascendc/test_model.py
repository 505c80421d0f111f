"""Each rule of the chip: a kernel that breaks it is stopped, and its nearest lawful twin is not."""

import struct

import pytest
import torch

from ascend_helpers import check
from definitions import SUM
from helpers import values
from reduce_backends.ascend.sim import ModelBackend, region
from reduce_backends.ascend.tiling import Chip
from reduce_backends.common.launcher import Entry, LaunchError
from reduce_kernels.ascendc import source
from reduce_runtime.plugin import program_for

# Every kernel has 184 KiB allocated. `a`, `b` and `c` are float tensors of 128 lanes, `big` is the
# rest, and `queue` has one buffer. `bad` is 1 for the run that must be stopped, and 0 for its twin.
HARNESS = """
#include "acl/acl.h"
#include "kernel_operator.h"
using namespace AscendC;
#define AS(T, x) (x).ReinterpretCast<T>()
#define PASS(EVENT) SetFlag<HardEvent::EVENT>(0); WaitFlag<HardEvent::EVENT>(0)
__global__ __vector__ void kernel(int number, int bad, float* input, float* output) {
  TPipe pipe;
  TBuf<TPosition::VECCALC> first, second, third, rest, extra;
  TQue<TPosition::VECIN, 1> queue;
  pipe.InitBuffer(first, 512);
  pipe.InitBuffer(second, 512);
  pipe.InitBuffer(third, 512);
  pipe.InitBuffer(queue, 1, 512);
  pipe.InitBuffer(rest, 182 * 1024);
  auto a = first.Get<float>(), b = second.Get<float>(), c = third.Get<float>();
  auto big = rest.Get<float>();
  auto bits = AS(uint8_t, c);
  GlobalTensor<float> in, out;
  in.SetGlobalBuffer(input);
  out.SetGlobalBuffer(output);
  const DataCopyExtParams row(1, 256, 0, 0, 0);
  const DataCopyPadExtParams<float> unpadded(false, 0, 0, 0);
  const BinaryRepeatParams dense(1, 1, 1, 8, 8, 8), still(1, 1, 1, 0, 0, 0);
  const auto choice = SELMODE::VSEL_TENSOR_TENSOR_MODE;
  auto load = [&] { DataCopyPad(a, in, row, unpadded); PASS(MTE2_V); };
  auto store = [&] { PASS(V_MTE3); DataCopyPad(out, b, row); };
  switch (number) { CASES }
}
struct Arguments {
  int number, bad;
  float *input, *output;
};
extern "C" int reduce_launch(const Arguments* a, int cores, void* stream) {
  kernel<<<cores, 0, stream>>>(a->number, a->bad, a->input, a->output);
  return aclrtGetLastError(ACL_RT_THREAD_LEVEL);
}
extern "C" const char* reduce_error(int) { return aclGetRecentErrMsg(); }
"""


def typed(call, bad, good="float"):
    return f"if (bad) {call.replace('TYPE', bad)}; else {call.replace('TYPE', good)};"


def binary(name):
    return f"{name}(AS(TYPE, a), AS(TYPE, b), AS(TYPE, c), 8)"


RULES = [
    ("the Unified Buffer has 196608", "pipe.InitBuffer(extra, 8192 + bad);"),
    (
        "188416 once Select is used",
        "pipe.InitBuffer(extra, bad); Select(a, bits, b, b, choice, 8);",
    ),
    ("past the end of its tensor", "Abs(a, b, 128 + bad);"),
    ("a slice must start before the end", "a[127 + bad];"),
    ("a slice must start before the end", "a[64][63 + 100 * bad];"),
    ("aligned to 32 bytes", "Abs(a[8 - bad], b, 8);"),
    ("aligned to 32 bytes", "Abs(a, b[8 - bad], 8);"),
    ("aligned to 32 bytes", "DataCopyPad(a[8 - bad], in, row, unpadded);"),
    ("aligned to 32 bytes", "WholeReduceSum(a[1], b[bad], 64, 1, 1, 1, 8);"),
    ("aligned to 32 bytes", "BlockReduceSum(a[bad], b, 1, 64, 1, 1, 8);"),
    ("at most 255 repeats", "Add(a, b, c, 64, 255 + bad, still);"),
    ("at most 255 repeats", "Abs(big, big, 255 * 64 + bad);"),
    ("64 lanes of 32 bits", "Add(a, b, c, 64 + bad, 1, dense);"),
    ("128 of 16", "And(AS(uint16_t, a), AS(uint16_t, b), AS(uint16_t, c), 128 + bad, 1, dense);"),
    ("masked lanes", "WholeReduceSum(a, b, 64 - bad, 1, 1, 1, 8);"),
    ("has 8 bits", "Add(a, big, c, 64, 2, BinaryRepeatParams(1, 1, 1, 8, 255 + bad, 8));"),
    ("has 16 bits", "PairReduceSum(a, b, 1, 64, 1, 1, 65535 + bad);"),
    ("totally or not at all", "Add(a[8 * bad], a, b, 64);"),
    ("earlier repeat's output", "Add(big[64], big[64 - 64 * bad], b, 64, 2, dense);"),
    ("may not overlap its source", "BlockReduceSum(bad ? a : b, a, 1, 64, 1, 1, 8);"),
    ("at most 4095 blocks", "DataCopyPad(big, in, {4095u + bad, 4, 0, 0, 0}, unpadded);"),
    ("at most 2097151 bytes", "DataCopyPad(big, in, {1, bad ? 2097152u : 4, 0, 0, 0}, unpadded);"),
    ("pad of DataCopyPad", "DataCopyPad(a, in, row, {true, 0, uint8_t(8 + bad), 0});"),
    (
        "reads global memory outside",
        "DataCopyPad(big, in, {1, 16384u + 4 * bad, 0, 0, 0}, unpadded);",
    ),
    ("writes global memory outside", "Abs(b, a, 64); if (bad) out = in; store();"),
    ("never written", "Abs(b, a, 64 - 8 * bad); store();"),
    *(
        (f"{name} does not take {label}", typed(binary(name), type))
        for name in ("Add", "Mul", "Max", "Min")
        for label, type in [("bfloat16", "bfloat16_t"), ("int64", "int64_t"), ("float64", "double")]
    ),
    ("Div does not take int32", typed(binary("Div"), "int32_t")),
    ("Sqrt does not take bfloat16", typed("Sqrt(AS(TYPE, a), AS(TYPE, b), 8)", "bfloat16_t")),
    (
        "Select does not take int32",
        typed("Select(AS(TYPE, a), bits, AS(TYPE, b), AS(TYPE, b), choice, 8)", "int32_t"),
    ),
    (
        "reduction does not take int32",
        typed("WholeReduceSum(AS(TYPE, a), AS(TYPE, b), 64, 1, 1, 1, 8)", "int32_t"),
    ),
    (
        "Compare does not take int64",
        typed("Compare(bits, AS(TYPE, a), AS(TYPE, b), CMPMODE::EQ, 64)", "int64_t"),
    ),
    (
        "int32 for EQ only",
        "Compare(bits, AS(int32_t, a), AS(int32_t, b), bad ? CMPMODE::LT : CMPMODE::EQ, 64);",
    ),
    ("multiple of 256 bytes", "Compare(bits, a, b, CMPMODE::LT, 64 - 8 * bad);"),
    (
        "Cast from float does not take float64",
        typed("Cast(AS(TYPE, a), b, RoundMode::CAST_RINT, 8)", "double", "int32_t"),
    ),
    (
        "Cast from bfloat16 does not take half",
        typed("Cast(AS(TYPE, a), AS(bfloat16_t, b), RoundMode::CAST_NONE, 8)", "half"),
    ),
    ("And does not take int32", typed(binary("And"), "int32_t", "uint16_t")),
    ("one scalar amount", "ShiftRight(AS(int32_t, a), AS(int32_t, b), 32 + bad, 8);"),
    (
        "Gather must be aligned",
        "Duplicate(c, 0.0f, 8); PipeBarrier<PIPE_V>(); Gather(a, b, AS(uint32_t, c), 4 + bad, 8);",
    ),
    *(
        (
            "source of Gather is too short",
            f"""Duplicate(big, 0.0f, 256); PipeBarrier<PIPE_V>();
            Gather(big[256], b[{start} + 8 * bad], AS(uint32_t, big), 0, {count});""",
        )
        for start, count in [(112, 16), (64, 127), (40, 256)]
    ),
    ("0 to 5", "SetFlag<HardEvent::V_MTE2>(5 + bad); WaitFlag<HardEvent::V_MTE2>(5 + bad);"),
    (
        "SetFlag has no WaitFlag",
        "SetFlag<HardEvent::V_MTE2>(0); if (!bad) WaitFlag<HardEvent::V_MTE2>(0);",
    ),
    ("WaitFlag has no SetFlag", "SetFlag<HardEvent::V_MTE2>(0); WaitFlag<HardEvent::V_MTE2>(bad);"),
    ("already set", "if (bad) SetFlag<HardEvent::V_MTE2>(0); PASS(V_MTE2);"),
    (
        "PIPE_V reads what PIPE_V wrote with no PipeBarrier",
        "Abs(a, b, 8); if (!bad) PipeBarrier<PIPE_V>(); Abs(c, a, 8);",
    ),
    (
        "PIPE_V overwrites what PIPE_V read with no PipeBarrier",
        "Abs(a, b, 8); if (!bad) PipeBarrier<PIPE_V>(); Abs(b, c, 8);",
    ),
    (
        "PIPE_V reads what PIPE_MTE2 wrote with no queue or flag",
        "if (bad) DataCopyPad(a, in, row, unpadded); else load(); Abs(b, a, 8);",
    ),
    ("PIPE_MTE2 overwrites what PIPE_V read", "Abs(b, a, 8); if (!bad) { PASS(V_MTE2); } load();"),
    (
        "PIPE_MTE3 reads what PIPE_V wrote",
        "Abs(b, a, 64); if (bad) DataCopyPad(out, b, row); else store();",
    ),
    (
        "PIPE_V overwrites what PIPE_MTE3 read",
        "Abs(b, a, 64); store(); PipeBarrier<PIPE_V>(); if (!bad) { PASS(MTE3_V); } Abs(b, a, 8);",
    ),
    ("SyncAll can deadlock", "if (bad) SyncAll();"),
]
_TURN = """auto x = queue.AllocTensor<float>(); DataCopyPad(x, in, row, unpadded); {filled}
    queue.EnQue(x); x = queue.DeQue<float>(); Abs(a, x, 8); PipeBarrier<PIPE_V>(); {used}"""
RULES += [
    (rule, f"for (int i = 0; i < {turns}; ++i) {{ {_TURN.format(filled=filled, used=used)} }}")
    for rule, turns, filled, used in [
        ("PIPE_V reads what PIPE_MTE2 wrote", 1, "if (bad) Abs(b, x, 8);", "queue.FreeTensor(x);"),
        ("finds the queue empty", 1, "if (bad) queue.DeQue<float>();", "queue.FreeTensor(x);"),
        ("exceeds the queue's depth", 1, "if (bad) queue.EnQue(x);", "queue.FreeTensor(x);"),
        ("never freed", 1, "", "if (!bad) queue.FreeTensor(x);"),
        ("no free buffer", 2, "", "if (!bad) queue.FreeTensor(x);"),
        ("overwrites what PIPE_V read", 2, "", "queue.FreeTensor(x); if (bad) Abs(b, x, 8);"),
    ]
]

LAWFUL = {
    "poison": "Adds(AS(int32_t, b), AS(int32_t, a), 0, 64); store();",
    "divide": "load(); Div(b, a, a[8], 56); Abs(b[56], a, 8); store();",
    "root": "load(); Sqrt(b, a, 64); store();",
    "extremes": "load(); Max(b, a, a[8], 8); Min(b[8], a, a[8], 8); Abs(b[16], a, 48); store();",
    "unequal": """load(); Duplicate(c, 0.0f, 64); PipeBarrier<PIPE_V>();
        Compare(AS(uint8_t, b), a, c, CMPMODE::NE, 64); Abs(b[8], a, 56); store();""",
    "copy": "DataCopyPad(a, in, {2, 12, 4, 1, 0}, unpadded); PASS(MTE2_V); Abs(b, a, 64); store();",
    "sums": """load();
        WholeReduceSum(b, a, 64, 1, 1, 1, 8); BlockReduceSum(b[8], a, 1, 64, 1, 1, 8);
        PairReduceSum(b[16], a, 1, 64, 1, 1, 8); Abs(b[48], a, 16); store();""",
}
BODIES = [body for _, body in RULES] + list(LAWFUL.values())


@pytest.fixture(scope="module")
def run():
    cases = "\n".join(f"case {n}: {{ {body} }} break;" for n, body in enumerate(BODIES))
    library = ModelBackend().load(
        {source.MAIN: HARNESS.replace("CASES", cases)}, torch.device("cpu")
    )

    def run(body, numbers=(), bad=False, drift="none", cores=1):
        input, output = torch.zeros(4096), torch.zeros(64)
        input[: len(numbers)] = torch.tensor(numbers)
        entry = Entry("kernel", library, cores)
        arguments = struct.pack(
            "2i2Q", BODIES.index(body), bad, input.data_ptr(), output.data_ptr()
        )
        memory = [region(input, False), region(output, True)]
        ModelBackend(Chip(cores=1), drift).queue(entry, arguments, memory)
        return output

    return run


@pytest.mark.parametrize(("rule", "body"), RULES, ids=[rule for rule, _ in RULES])
def test_a_kernel_that_breaks_a_rule_is_stopped(run, rule, body):
    run(body)
    with pytest.raises(LaunchError, match=rule):
        run(body, bad=True)


def test_a_launch_on_more_cores_than_there_are_is_stopped(run):
    with pytest.raises(LaunchError, match="the chip's cores"):
        run(LAWFUL["root"], cores=2)


def test_the_buffer_starts_poisoned(run):
    poison = run(LAWFUL["poison"])
    assert all(poison.view(d).isnan().all() for d in (torch.float32, torch.half, torch.bfloat16))


@pytest.mark.parametrize(
    ("drift", "moves"), [("down", {-1}), ("none", {0}), ("up", {1}), ("mixed", {-1, 0, 1})]
)
def test_div_and_sqrt_move_by_one_ulp(run, drift, moves):
    x = torch.arange(1.0, 65.0)
    for name, exact in (("divide", x[:56] / x[8:]), ("root", x.double().sqrt().float())):
        got = run(LAWFUL[name], x.tolist(), drift=drift)[: len(exact)]
        assert set((got.view(torch.int32) - exact.view(torch.int32)).tolist()) == moves


def test_nan_wins_and_negative_zero_is_below_zero(run):
    nan = float("nan")
    got = run(LAWFUL["extremes"], [nan, 1, 0.0, -0.0, 0, 0, 0, 0, 1, nan, -0.0, 0.0])
    assert (
        str(got[:4].tolist() + got[8:12].tolist()) == "[nan, nan, 0.0, 0.0, nan, nan, -0.0, -0.0]"
    )


def test_ne_with_nan_is_false(run):
    assert run(LAWFUL["unequal"], [1, float("nan"), 0, 2]).view(torch.uint8)[0] == 0b1001


def test_gaps_and_the_tail_of_a_copy(run):
    got = run(LAWFUL["copy"], [1, 2, 3, 4, 5, 6, 7])
    assert got[:8].tolist() == [1, 2, 3, 1, 1, 1, 1, 1]
    assert got[8:16].isnan().all()
    assert got[16:24].tolist() == [5, 6, 7, 5, 5, 5, 5, 5]


def test_reductions_add_adjacent_pairs(run):
    big = 2.0**24
    got = run(LAWFUL["sums"], [1, big, 1, 1, -big, 1, 1])
    assert (got[0], got[8]) == (4, 4)
    assert got[16:20].tolist() == [big, 2, 1 - big, 1]


@pytest.mark.parametrize("shape", [(1, 1), (1, 100), (300, 1)])
def test_a_broadcast_input_is_a_long_enough_source_for_gather(shape):
    x = values(shape).expand(300, 100)
    check(ModelBackend(), program_for(SUM, torch.float32), [x], [1])


@pytest.mark.parametrize(
    ("file", "old", "new", "rule"),
    [
        ("tree.h", "Fence();", "", "no PipeBarrier"),
        (
            "reduce.asc",
            "outgoing.EnQue(staged);",
            "CopyOut(t, tile, 0, staged);",
            "no queue or flag",
        ),
    ],
)
def test_a_fault_planted_in_the_real_kernel_is_stopped(file, old, new, rule):
    class Planted(ModelBackend):
        def load(self, files, device):
            return super().load(files | {file: files[file].replace(old, new)}, device)

    with pytest.raises(LaunchError, match=rule):
        check(Planted(), program_for(SUM, torch.float32), [values((3, 100))], [1])
