#!/usr/bin/env python3
"""Counts the instructions of the innermost loops that multiply, in a program for Arm: `loops.py target/arm/runner`.

A spill is a load or a store of a vector register on the stack.
"""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator

MULTIPLIES = ("fmla", "usdot", "sdot", "bfdot", "sadalp")
LEAST_MULTIPLIES = 16
INSTRUCTION = re.compile(r"^ *([0-9a-f]+):\t(\S+)\s*(.*)$", re.MULTILINE)
BRANCH = re.compile(r"b|b\.\w+|cbn?z|tbn?z")
SPILL = re.compile(r"[qd]\d+, .*\[(sp|x29)")

Instruction = tuple[int, str, str]


def kernels(program: str) -> Iterator[list[Instruction]]:
    command = ["aarch64-linux-gnu-objdump", "--disassemble", "--demangle", "--no-show-raw-insn", program]
    for function in subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\n\n"):
        if "depute_cpu::simd::neon" in function.partition("\n")[0]:
            yield [(int(address, 16), name, rest) for address, name, rest in INSTRUCTION.findall(function)]


def straight_loops(code: list[Instruction]) -> Iterator[list[Instruction]]:
    """Those that end with their only branch."""
    after_branch = 0
    for position, (address, name, operands) in enumerate(code):
        if BRANCH.fullmatch(name):
            target = int(operands.partition(" <")[0].split()[-1], 16)
            if code[after_branch][0] <= target <= address:
                yield code[position - (address - target) // 4 : position + 1]
            after_branch = position + 1


def main(program: str) -> int:
    loops: Counter[tuple[str, int, int, int]] = Counter()
    for loop in (loop for code in kernels(program) for loop in straight_loops(code)):
        names = Counter(name for _, name, _ in loop)
        multiply = max(MULTIPLIES, key=lambda name: names[name])
        spills = sum(bool(SPILL.match(operands)) for _, _, operands in loop)
        if names[multiply] >= LEAST_MULTIPLIES:
            loops[multiply, names[multiply], len(loop), spills] += 1
    print("instruction  multiplies  instructions  spills  loops")
    for (multiply, multiplies, length, spills), count in sorted(loops.items()):
        print(f"{multiply:11}  {multiplies:10}  {length:12}  {spills:6}  {count:5}")
    return 0 if loops else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
