#!/usr/bin/env python3
"""A static model of an AMD kernel's speed, from the assembly of its hot loop:  bench/amd_model.py FILE.s ...

A file is Clang's assembly, or what `llvm-objdump -d --symbolize-operands` and then `llvm-readelf --notes` print of a code
object. The figures are clocks of one compute unit that runs one block, for one turn of the loop:

  mfma     the matrix unit of a SIMD is busy
  lds      the LDS is busy, without bank conflicts
  vector   a SIMD issues vector instructions, MFMAs included
  wait     a wave waits for global memory, which is assumed to answer in 700 clocks

`allows` is the share of the matrix rate that the first three allow, and `with waits` adds the fourth. Both are
ceilings: the model knows nothing of caches, of barriers or of the clock's fall under load. Where waves take
different branches, each is taken for the busiest.
"""

import argparse
import json
import re
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

LANES = 64
SIMDS = 4
MEMORY_LATENCY = 700
ISSUE_CLOCKS = 4
TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
LDS_WRITE_BYTES = 128
LDS_READ_BYTES = {"gfx942": 128, "gfx950": 256}
# The multiplications of a SIMD in a clock, by the instruction's depth in a tile of 16 x 16.
MULTIPLICATIONS = {
    ("bf16", 16): 256,
    ("bf16", 32): 512,
    ("fp8", 32): 512,
    ("bf8", 32): 512,
    ("f8f6f4", 128): 1024,
}


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: str

    def mfma_clocks(self) -> int:
        shape = re.match(r"v_mfma_(?:scale_)?f32_(\d+)x\d+x(\d+)_?([a-z0-9]+)", self.opcode)
        if not shape:
            return 0
        side, depth = int(shape[1]), int(shape[2])
        return side * side * depth // MULTIPLICATIONS[shape[3], depth * side // 16]

    def vector_clocks(self) -> int:
        if not self.opcode.startswith("v_"):
            return 0
        return ISSUE_CLOCKS * (4 if TRANSCENDENTAL.match(self.opcode) else 1)

    def lds_clocks(self, target: str) -> float:
        """A lane takes at least a bank of four bytes."""
        if self.is_global() and re.search(r"(\b|_)lds(\b|_)", f"{self.opcode} {self.operands}"):
            words = re.search(r"dwordx(\d)", self.opcode)
            return LANES * 4 * (int(words[1]) if words else 1) / LDS_WRITE_BYTES
        bits = re.match(r"ds_.*?_[buif](\d+)", self.opcode)
        if not bits:
            return 0
        accesses = 2 if re.match(r"ds_(read|write)2", self.opcode) else 1
        rate = LDS_READ_BYTES[target] if self.opcode.startswith("ds_read") else LDS_WRITE_BYTES
        return LANES * accesses * max(int(bits[1]) // 8, 4) / rate

    def is_global(self) -> bool:
        return re.match(r"(global|buffer|flat|scratch)_(load|store|atomic)", self.opcode) is not None

    def is_store(self) -> bool:
        return self.is_global() and "_store" in self.opcode

    def leaves_in_flight(self) -> int | None:
        """How many accesses to global memory a wait lets go on."""
        count = re.search(r"vmcnt\((\d+)\)", self.operands)
        return int(count[1]) if count else None


@dataclass
class Block:
    instructions: list[Instruction] = field(default_factory=list)
    successors: list[int] = field(default_factory=list)


def basic_blocks(assembly: str) -> list[Block]:
    blocks, labels = [Block()], {}
    for line in assembly.split("amdhsa.kernels:")[0].splitlines():
        line = re.split(r";|//", line)[0].rstrip()
        if label := re.search(r"(\.LBB\w+|(?<=<)L\d+)>?:$", line):
            labels[label[1]] = len(blocks)
            blocks.append(Block())
        elif words := re.match(r"\s+([a-z]+_\w+)\s*(.*)", line):
            blocks[-1].instructions.append(Instruction(words[1], words[2]))
            if re.match(r"s_c?branch|s_endpgm", words[1]):
                blocks.append(Block())
    for index, block in enumerate(blocks[:-1]):
        last = block.instructions[-1] if block.instructions else Instruction("", "")
        if "branch" in last.opcode:
            block.successors.append(labels[last.operands])
        if last.opcode not in ("s_branch", "s_endpgm"):
            block.successors.append(index + 1)
    return blocks


def back_edges(blocks: list[Block]) -> set[tuple[int, int]]:
    edges, seen, path = set(), {0}, {0: iter(blocks[0].successors)}
    while path:
        index = next(reversed(path))
        successor = next(path[index], None)
        if successor is None:
            path.popitem()
        elif successor in path:
            edges.add((index, successor))
        elif successor not in seen:
            seen.add(successor)
            path[successor] = iter(blocks[successor].successors)
    return edges


def steadiness(path: list[Instruction]) -> tuple[int, int, int]:
    """The usual turn multiplies and moves all that it can, and has none of the masks of an edge."""
    moves = sum(each.is_global() or each.opcode.startswith("ds_") for each in path)
    return sum(map(Instruction.mfma_clocks, path)), moves, -sum(map(Instruction.vector_clocks, path))


Flags = frozenset[tuple[str, bool]]


def flags_after(block: Block, before: Flags) -> Flags:
    """The masks that are known to be full or empty. With them LLVM makes an `if` and its `else` two `if`s in a row."""
    flags = dict(before)
    for each in block.instructions:
        to, *sources = each.operands.split(", ")
        if each.opcode == "s_mov_b64" and sources[0] in ("0", "-1"):
            flags[to] = sources[0] == "-1"
        elif each.opcode in ("s_and_b64", "s_andn2_b64") and sources[0] == "exec" and sources[1] in flags:
            flags[to] = flags.pop(sources[1]) == (each.opcode == "s_and_b64")
        else:
            flags.pop(to, None)
    return frozenset(flags.items())


def possible_successors(block: Block, flags: Flags) -> list[int]:
    branch = re.match(r"s_cbranch_(vcc|exec)(n?)z", block.instructions[-1].opcode) if block.instructions else None
    is_set = (dict(flags) | {"exec": True}).get(branch[1]) if branch else None
    if branch is None or is_set is None:
        return block.successors
    target, following = block.successors
    return [target if is_set == bool(branch[2]) else following]


def hot_loop(blocks: list[Block]) -> list[Instruction]:
    """The instructions of one usual turn of the loop that multiplies the most."""
    edges = back_edges(blocks)

    @cache
    def way(start: int, end: int, flags: Flags) -> list[Instruction] | None:
        block = blocks[start]
        if start == end:
            return block.instructions
        flags = flags_after(block, flags)
        rests = (way(to, end, flags) for to in possible_successors(block, flags) if (start, to) not in edges)
        found = [rest for rest in rests if rest is not None]
        return block.instructions + max(found, key=steadiness) if found else None

    return max((way(header, latch, frozenset()) or [] for latch, header in edges), key=steadiness, default=[])


def wait_clocks(loop: list[Instruction], busy: float) -> float:
    """Follows one wave, whose work is spread over the `busy` clocks of a turn, until its waits have settled."""
    work = [each.mfma_clocks() or ISSUE_CLOCKS for each in loop]
    pace, now, waited = busy / sum(work), 0.0, 0.0
    answers: list[float] = []
    turns = 8
    for _ in range(turns):
        for instruction, clocks in zip(loop, work):
            left = instruction.leaves_in_flight()
            if left is not None and left < len(answers):
                stall = max(answers[-1 - left] - now, 0)
                now, waited = now + stall, waited + stall
            elif instruction.is_global():
                answers.append(now + MEMORY_LATENCY)
            now += pace * clocks
    return waited / turns


def drains_between_stores(blocks: list[Block]) -> int:
    """How often the code waits for all of global memory between one store and the next."""
    marks = "".join(
        "s" if each.is_store() else "w" if each.leaves_in_flight() == 0 else "m" if each.mfma_clocks() else ""
        for block in blocks
        for each in block.instructions
    )
    return len(re.findall(r"(?<=s)w+(?=s)", marks))


@dataclass
class Figures:
    kernel: str
    registers: int
    mfma: float
    lds: float
    vector: float
    wait: float
    allows: float
    with_waits: float
    drains_in_loop: int
    drains_between_stores: int


def model(file: Path) -> Figures:
    assembly = file.read_text()

    def note(pattern: str) -> str:
        found = re.search(pattern, assembly)
        if not found:
            raise SystemExit(f"error: {file} lacks the notes of a kernel for gfx942 or gfx950")
        return found[1]

    target = note(r"amdhsa\.target:.*(gfx942|gfx950)")
    waves = int(note(r"\.max_flat_workgroup_size:\s*(\d+)")) // LANES
    blocks = basic_blocks(assembly)
    loop = hot_loop(blocks)
    mfma = waves / SIMDS * sum(map(Instruction.mfma_clocks, loop))
    if not mfma:
        raise SystemExit(f"error: {file} has no loop with matrix instructions")
    lds = waves * sum(each.lds_clocks(target) for each in loop)
    vector = waves / SIMDS * sum(map(Instruction.vector_clocks, loop))
    busy = max(mfma, lds, vector)
    wait = wait_clocks(loop, busy)
    return Figures(
        kernel=file.stem,
        registers=int(note(r"\.vgpr_count:\s*(\d+)")),
        mfma=mfma,
        lds=lds,
        vector=vector,
        wait=wait,
        allows=mfma / busy,
        with_waits=mfma / (busy + wait),
        drains_in_loop=sum(each.leaves_in_flight() == 0 for each in loop),
        drains_between_stores=drains_between_stores(blocks),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each file")
    arguments = parser.parse_args()
    if not arguments.json:
        print(
            "| Kernel | Registers | MFMA | LDS | Vector | Wait | Allows | With waits | Drains in loop, between stores |"
        )
        print("|---" * 9 + "|")
    for each in map(model, arguments.files):
        clocks = " | ".join(f"{count:.0f}" for count in (each.mfma, each.lds, each.vector, each.wait))
        shares = f"{each.allows:.0%} | {each.with_waits:.0%}"
        drains = f"{each.drains_in_loop}, {each.drains_between_stores}"
        row = f"| {each.kernel} | {each.registers} | {clocks} | {shares} | {drains} |"
        print(json.dumps(asdict(each)) if arguments.json else row)


if __name__ == "__main__":
    main()
