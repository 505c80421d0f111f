"""Runs the PTX that Triton emits, thread by thread, in NumPy.

Triton's interpreter runs a kernel's source, and so never sees layouts, shuffles, shared memory or
the optimiser. This sees them. It knows only the instructions that our kernels compile to.
"""

import operator
import re

import numpy as np

U64 = np.uint64
_STACK_BYTES = 64
_COLLECTIVE = ("shfl", "bar", "ldmatrix", "stmatrix")


def _dtype(type):
    if type == "pred":
        return np.dtype(bool)
    return np.dtype({"b": "u", "s": "i"}.get(type[0], type[0]) + str(int(type[1:]) // 8))


def _extreme(larger, modifiers):
    def choose(a, b):
        first = (a > b) if larger else (a < b)
        if a.dtype.kind != "f":
            return np.where(first, a, b)
        first |= (a == b) & (np.signbit(b) if larger else np.signbit(a))
        return np.where(first | np.isnan(a if "NaN" in modifiers else b), a, b)

    return choose


def _compare(how, a, b):
    unordered = (a != a) | (b != b)
    if how in ("nan", "num"):
        return unordered == (how == "nan")
    result = getattr(operator, how[:2])(a, b)
    return result | unordered if how.endswith("u") else result & ~unordered


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_ELEMENTWISE = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "div": _divide,
    "rem": np.fmod,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "popc": lambda a: np.unpackbits(a[:, None].view(np.uint8), axis=1).sum(1),
    "copysign": lambda sign, size: np.copysign(size, sign),
}


class Kernel:
    def __init__(self, ptx):
        header, body = ptx[ptx.index(".entry") : ptx.index("// -- End function")].split("{", 1)
        self.parameters = re.findall(r"\.param .* (\w+_param_\d+)", header)
        self.threads = int(re.search(r"\.reqntid (\d+)", header)[1])
        self.code, self.labels = [], {}
        for line in re.sub(r"//.*", "", body).replace(";", "\n").splitlines():
            line = line.strip().removeprefix("{").strip()
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            elif line and line[0] not in ".}":
                guard, opcode, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", line).groups()
                operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,]+", re.sub(r"\s", "", rest))
                self.code.append((guard, opcode.split("."), operands))

    def run(self, programs, arguments, shared_bytes, memory):
        """`memory` has read(addresses, dtype) and write(addresses, values)."""
        with np.errstate(all="ignore"):
            for program in range(programs):
                _Block(self, program, arguments, shared_bytes, memory).run()


class _Block:
    def __init__(self, kernel, program, arguments, shared_bytes, memory):
        self.kernel, self.memory = kernel, memory
        self.thread = np.arange(kernel.threads)
        # Each thread's stack lies before shared memory, and only global memory is elsewhere.
        stacks = _STACK_BYTES * kernel.threads
        self.shared = np.full(stacks + -(-shared_bytes // 8) * 8, 0xA5, np.uint8)
        uniform = {"%ctaid.x": program, "global_smem": stacks}
        uniform.update(zip(kernel.parameters, arguments, strict=True))
        self.registers = {name: np.full(kernel.threads, x, U64) for name, x in uniform.items()}
        self.registers["%tid.x"] = self.thread.astype(U64)
        self.registers["__local_depot0"] = self.thread.astype(U64) * U64(_STACK_BYTES)

    def run(self):
        code = self.kernel.code
        waits = np.array([opcode[0] in (*_COLLECTIVE, "ret") for _, opcode, _ in code])
        counters = np.zeros_like(self.thread)
        while True:
            # Threads that branched apart run on until all reach the same collective instruction.
            free = counters[~waits[counters]]
            at = free.min() if free.size else counters[0]
            here = counters == at
            assert free.size or here.all(), "threads wait at different instructions"
            guard, (name, *modifiers), operands = code[at]
            if name == "ret":
                return
            counters[here] += 1
            self.active = here & self.get(guard, "pred") if guard else here
            if name == "bra":
                counters[self.active] = self.kernel.labels[operands[0]]
            elif name != "bar":
                getattr(self, f"_{name}", self._arithmetic)(name, modifiers, *operands)

    def get(self, operand, type):
        if operand[0] == "!":
            return ~self.get(operand[1:], type)
        bits = self.registers.get(operand)
        if bits is None:
            # A register that no thread has set may be read, if the value then goes unused.
            literal = "0xDEAD" if operand[0] == "%" else re.sub("^0[fd]", "0x", operand)
            bits = np.full(len(self.thread), int(literal.removesuffix("U"), 0) % 2**64, U64)
        if type.endswith("x2"):  # two numbers to a register
            dtype = _dtype(type[:-2])
            return bits.astype(f"u{2 * dtype.itemsize}").view(dtype)
        dtype = _dtype(type)
        return bits != 0 if type == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def set(self, register, values):
        if values.dtype.kind == "f" or len(values) > len(self.thread):
            values = values.view(f"u{values.nbytes // len(self.thread)}")
        self.registers[register] = np.where(
            self.active, values.astype(U64), self.registers.get(register, U64(0xDEAD))
        )

    def _arithmetic(self, name, modifiers, target, *sources):
        if modifiers[-2:] in (["f32", "f16"], ["f32", "bf16"]):  # the first operand is narrow
            *modifiers, narrow = modifiers
            half = self.get(sources[0], "u16")
            wide = (
                half.view(np.float16) if narrow == "f16" else (half.astype("u4") << 16).view("f4")
            )
            self.set("%widened", wide.astype(np.float32))
            sources = ("%widened", *sources[1:])
        assert set(modifiers[:-1]) <= {"rn", "lo", "wide", "NaN"}, (name, modifiers)
        type = modifiers[-1]
        values = [self.get(source, type) for source in sources]
        if "wide" in modifiers:
            wide = type[0] + str(2 * int(type[1:]))
            values = [x.astype(_dtype(wide)) for x in values[:2]]
            values += [self.get(source, wide) for source in sources[2:]]
        extreme = name in ("min", "max")
        result = (_extreme(name == "max", modifiers) if extreme else _ELEMENTWISE[name])(*values)
        if type == "f32":  # a GPU keeps no NaN's sign or payload
            result = np.where(result != result, np.uint32(0x7FFFFFFF), result.view(np.uint32))
        self.set(target, result)

    def _mov(self, name, modifiers, target, source):
        (type,), parts = modifiers, _names(target if "{" in target else source)
        if len(parts) == 1:
            return self.set(target, self.get(source, type))
        part = f"u{int(type[1:]) // len(parts)}"
        if "{" in target:
            pieces = self.get(source, type).view(_dtype(part)).reshape(-1, len(parts))
            for register, piece in zip(parts, pieces.T, strict=True):
                self.set(register, piece)
        else:
            pieces = np.stack([self.get(register, part) for register in parts], axis=1)
            self.set(target, pieces.view(_dtype(type))[:, 0])

    def _cvta(self, name, modifiers, target, source):
        self.set(target, self.get(source, modifiers[-1]))

    def _cvt(self, name, modifiers, target, source):
        *rounding, to, type = modifiers
        assert rounding in ([], ["rn"], ["rzi"]), modifiers
        self.set(target, self.get(source, type).astype(_dtype(to)))

    def _setp(self, name, modifiers, target, a, b):
        how, type = modifiers
        results = _compare(how, self.get(a, type), self.get(b, type)).reshape(len(self.thread), -1)
        for register, result in zip(target.split("|"), results.T, strict=True):
            self.set(register, result)

    def _selp(self, name, modifiers, target, a, b, condition):
        (type,) = modifiers
        self.set(
            target, np.where(self.get(condition, "pred"), self.get(a, type), self.get(b, type))
        )

    def _shl(self, name, modifiers, target, source, amount):
        value = self.get(source, modifiers[0])
        amount = np.minimum(self.get(amount, "u32"), 64).astype(value.dtype)
        self.set(target, value << amount if name == "shl" else value >> amount)

    _shr = _shl

    def _shf(self, name, modifiers, target, low, high, amount):
        both = self.get(high, "u32").astype(U64) << U64(32) | self.get(low, "u32")
        amount = self.get(amount, "u32")
        amount = amount & 31 if modifiers[1] == "wrap" else np.minimum(amount, 32)
        self.set(target, both << amount >> U64(32) if modifiers[0] == "l" else both >> amount)

    def _bfe(self, name, modifiers, target, source, start, length):
        value, start, length = self.get(source, modifiers[0]), int(start), int(length)
        width = 8 * value.itemsize
        self.set(target, value << (width - start - length) >> (width - length))

    def _bfi(self, name, modifiers, target, field, source, start, length):
        field, source = self.get(field, "u64"), self.get(source, "u64")
        mask = U64(2 ** int(length) - 1 << int(start))
        self.set(target, source & ~mask | field << U64(start) & mask)

    def _prmt(self, name, modifiers, target, a, b, selector):
        assert modifiers == ["b32"]
        choices = np.stack([self.get(a, "u32"), self.get(b, "u32")], axis=1).view(np.int8)
        digits = self.get(selector, "u32")[:, None] >> np.arange(0, 16, 4)
        chosen = np.take_along_axis(choices, digits & 7, axis=1)
        self.set(target, np.where(digits & 8, chosen >> 7, chosen).view(np.uint32)[:, 0])

    def _shfl(self, name, modifiers, target, source, lane, clamp, members):
        assert (clamp, members) == ("31", "-1")
        lane = self.get(lane, "s32") & 31
        other = {"bfly": self.thread ^ lane, "idx": self.thread & -32 | lane}[modifiers[1]]
        self.set(target, self.get(source, "u32")[other])

    def _address(self, operand, space, size):
        base, _, offset = operand[1:-1].partition("+")
        type = "s64" if space == "global" else "s32"
        addresses = (self.get(base, type) + int(offset or 0))[self.active]
        assert not (addresses % size).any() and (addresses >= 0).all(), f"misaligned {operand}"
        return addresses.astype(U64)

    def _ld(self, name, modifiers, targets, address):
        space, type, targets = modifiers[0].partition(":")[0], modifiers[-1], _names(targets)
        if space == "param":
            return self.set(targets[0], self.get(address[1:-1], type))
        dtype = _dtype(type)
        first = self._address(address, space, len(targets) * dtype.itemsize)
        for k, target in enumerate(targets):
            values, at = np.zeros(len(self.thread), dtype), first + U64(k * dtype.itemsize)
            if space != "global":
                values[self.active] = self.shared.view(dtype)[at // U64(dtype.itemsize)]
            else:
                values[self.active] = self.memory.read(at, dtype)
            self.set(target, values)

    def _st(self, name, modifiers, address, sources):
        space, type, sources = modifiers[0].partition(":")[0], modifiers[-1], _names(sources)
        dtype = _dtype(type)
        first = self._address(address, space, len(sources) * dtype.itemsize)
        for k, source in enumerate(sources):
            values, at = self.get(source, type)[self.active], first + U64(k * dtype.itemsize)
            if space != "global":
                self.shared.view(dtype)[at // U64(dtype.itemsize)] = values
            else:
                self.memory.write(at, values)

    def _matrix_elements(self, modifiers, address, matrix):
        """Each thread's two 16-bit elements of an 8 x 8 matrix whose rows eight lanes point at."""
        assert "m8n8" in modifiers
        starts = self._address(address, "shared", 1).astype(int) // 2
        row, column = self.thread[:, None] % 32 // 4, self.thread[:, None] % 4 * 2 + np.arange(2)
        if "trans" in modifiers:
            row, column = column, row
        return starts[(self.thread[:, None] & -32) + 8 * matrix + row] + column

    def _ldmatrix(self, name, modifiers, targets, address):
        for matrix, target in enumerate(_names(targets)):
            halves = self.shared.view(np.uint16)[self._matrix_elements(modifiers, address, matrix)]
            self.set(target, halves.view(np.uint32)[:, 0])

    def _stmatrix(self, name, modifiers, address, sources):
        for matrix, source in enumerate(_names(sources)):
            halves = self.get(source, "u32").view(np.uint16).reshape(-1, 2)
            self.shared.view(np.uint16)[self._matrix_elements(modifiers, address, matrix)] = halves


def _names(operand):
    return operand.strip("{}").split(",")
