"""Counting the kernels of a compiled GPU program, and the bytes that they move."""

import collections
import math
import re

_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, |$)", re.MULTILINE)
_NAME = re.compile(r"%[\w.-]+")
_WORKSPACE = re.compile(r"[us]8\[\d+\]\{0\}\)$")
_SLICES = ("slice", "dynamic-slice")
_KINDS = {"custom-call": "library", "fusion": "other", "copy": "other"}


def _bytes(types):
    arrays = _ARRAY.findall(_WORKSPACE.sub("", types))
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def _count_sliced_bytes(computation):
    """Returns the bytes that a fused computation reads of each parameter, by index: infinite unless it only slices it."""
    instructions = _INSTRUCTION.findall(computation)
    users = collections.defaultdict(list)
    for name, types, operation, operands in instructions:
        for operand in set(_NAME.findall(operands)):
            users[operand].append((name, types, operation))

    def count_bytes(name):
        counts = (
            _bytes(types) if operation in _SLICES else count_bytes(user) if operation == "bitcast" else math.inf
            for user, types, operation in users[name]
        )
        return sum(counts) or math.inf

    return {int(index): count_bytes(name) for name, _, operation, index in instructions if operation == "parameter"}


def list_kernels(program):
    """Yields each kernel's kind, the bytes of its operands and results, and its line of HLO. A loop counts once."""
    computations = {computation.strip().partition(" ")[0]: computation for computation in program.split("\n\n")}
    callees, sizes = dict(re.findall(r"(%\S+) = .* fusion\(.*calls=(%[\w.-]+)", program)), {}
    fused = {callee: computations.pop(callee) for callee in set(callees.values())}
    for line in "\n".join(computations.values()).split("\n"):
        if not (instruction := _INSTRUCTION.match(line)):
            continue
        name, types, operation, operands = instruction.groups()
        sizes[name] = _bytes(types)
        if kind := _KINDS.get(operation):
            sliced = _count_sliced_bytes(fused[callees[name]]) if operation == "fusion" else {}
            operand_sizes = enumerate(sizes.get(operand, 0) for operand in _NAME.findall(operands))
            yield kind, sizes[name] + sum(min(size, sliced.get(index, size)) for index, size in operand_sizes), line


def traffic(program):
    """By kind of kernel: how many there are, and the bytes that they move."""
    counts, moved = collections.Counter(), collections.Counter()
    for kind, byte_count, _ in list_kernels(program):
        counts[kind] += 1
        moved[kind] += byte_count
    return counts, moved
