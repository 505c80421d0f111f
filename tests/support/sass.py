"""Reads the machine code that ptxas made of a compiled Triton kernel."""

import re
import subprocess

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d)?\s*([A-Z0-9_.]+)([^;]*);")


def dump(compiled, option="-sass"):
    import triton

    cubin = compiled.metadata_group[f"{compiled.name}.cubin"]
    command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main_path(text, variant):
    """The opcodes that one thread runs for a step in the middle of a large tensor.

    That is the shortest path that moves all of a step's vectors of 8 bytes or more. If it lies in
    loops, it is one turn of the innermost two. The counter's outer loops together turn as often as
    the innermost, so the second stands for them all.
    """
    code = _INSTRUCTION.findall(text)
    number = {int(address, 16): k for k, (address, *_) in enumerate(code)}
    opcodes = [opcode for _, _, opcode, _ in code]
    vectors = [bool(re.match(r"(LDG|STG)\.E\.(64|128)", opcode)) for opcode in opcodes]
    targets = {
        k: number[int(operands.split()[-1], 16)]
        for k, (_, _, opcode, operands) in enumerate(code)
        if opcode.startswith("BRA")
    }
    loops = [(to, k) for k, to in targets.items() if to <= vectors.index(True) <= k]
    loops.sort(key=lambda loop: loop[1] - loop[0])
    first, last = loops[:2][-1] if loops else (0, len(code) - 1)
    wanted = sum(
        access.vectors // (32 * variant.tile.warps)
        for access in variant.inputs + variant.outputs
        if access.vector * access.itemsize >= 8
        and not (access.shifted and access in variant.outputs)
        and (access.moves[-1] or not loops)
    )

    # For each instruction, the shortest way on from it with each number of vectors.
    ways = {}
    for k in range(last, first - 1, -1):
        _, guard, opcode, operands = code[k]
        onward = [] if opcode == "BRA" and not guard and "P" not in operands else [k + 1]
        onward += [targets[k]] if targets.get(k, k) > k else []
        ends = k == last or (opcode == "EXIT" and not guard and not loops)
        rests = [(0, None)] if ends else [x for to in onward for x in ways.get(to, {}).items()]
        ways[k] = {}
        for moved, rest in sorted(rests, key=lambda x: -x[1][0] if x[1] else 0):
            ways[k][min(moved + vectors[k], wanted)] = (rest[0] + 1 if rest else 1, k, rest)
    path, way = [], ways[first][wanted]
    while way:
        _, k, way = way
        path.append(opcodes[k])
    return path
