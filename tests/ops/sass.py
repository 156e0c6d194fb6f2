"""Builds a kernel for CUDA, and reads its SASS."""

import heapq
import itertools
import os
import re
from unittest import mock

from rooftile.backends.cuda import toolkit
from rooftile.backends.cuda.architectures import Architecture
from rooftile.backends.cuda.emitter import emit


def some_of(cases):
    """The first, or with ALL_PLANS=1 all of them, since each takes seconds to build."""
    return cases if os.environ.get("ALL_PLANS") else cases[:1]


def sources(op, architecture, *args, **options):
    """The C++ of each kernel that an op's first config launches, with nothing built yet."""
    with mock.patch(
        "rooftile.language.launch.compiled.compiled_for", lambda _, program, *rest: program
    ):
        programs = op.compile(*args, target=f"cuda:{architecture}", **options)
    return [emit(program, Architecture.named(architecture)).source for program in programs]


def built(op, architecture, *args, **options):
    """Their SASS.

    None may spill, use local memory or draw a remark, such as that its wgmmas are serialised.
    """
    target, found = Architecture.named(architecture), []
    for source in sources(op, architecture, *args, **options):
        cubin, log = toolkit.build(source, target)
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, log
        assert not re.search(r"\(C75\d\d\)|warning", log), log
        with mock.patch.object(toolkit, "cubin", return_value=cubin):
            found.append(toolkit.assembly(source, target))
    return found


def _lines(sass):
    return [re.sub(r"^\s*/\*\w+\*/\s*", "", line) for line in sass.splitlines()]


def _opcode(line):
    return re.sub(r"^@\S+ ", "", line).split()[0]


def loop_around(sass, instruction):
    """The opcodes of the innermost loop with this instruction, leaving out those that elect."""
    lines = [re.sub(r"^@\S+ ", "", line) for line in _lines(sass)]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.startswith(".L")}
    jumps = ((i, re.match(r"BRA.*\((\.L\w+)\)", line)) for i, line in enumerate(lines))
    loops = [lines[labels[jump[1]] : i] for i, jump in jumps if jump]
    holding = [loop for loop in loops if len(loop) > 20 and instruction in "".join(loop)]
    return [_opcode(line) for line in min(holding, key=len) if line and line[0] != "."]


def shortest_run(sass, instruction, times):
    """The opcodes of the shortest way through a kernel that has this instruction so many times."""
    lines = [line for line in _lines(sass) if line.endswith(";") or re.match(r"\.L\w+:", line)]
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.startswith(".L")}
    ways, seen = [(0, 0, 0, ())], set()
    while True:
        _, at, met, opcodes = heapq.heappop(ways)
        if (at, met) in seen or at == len(lines):
            continue
        seen.add((at, met))
        line, following = lines[at], [at + 1]
        if not line.startswith("."):
            opcodes = (*opcodes, _opcode(line))
            met = min(met + opcodes[-1].startswith(instruction), times)
            if opcodes[-1] == "EXIT" and met == times:
                return opcodes
            if re.match(r"(EXIT|RET|BRA `)", line):  # with no predicate
                following = []
            if jump := re.search(r"BRA.*\((\.L\w+)\)", line):
                following.append(labels[jump[1]])
        for to in following:
            heapq.heappush(ways, (len(opcodes), to, met, opcodes))


def count(opcodes, name):
    return sum(opcode.startswith(name) for opcode in opcodes)


_ORDERING = {
    "await": r"mbarrier\.(try|test)_wait",
    "expect": r"mbarrier\.(arrive\.)?expect_tx",
    "arrive": r"mbarrier\.arrive",
    "bulk": r"cp\.async\.bulk\.tensor",
    "proxy": r"fence\.proxy\.async",
    "barrier": r"\b(bar|barrier)\.(sync|arrive)",
    "converge": r"bar\.warp\.sync",
    "fence": r"wgmma\.fence",
    "mma-registers": r"wgmma\.mma_async.*\},\s*\{",
    "mma-shared": r"wgmma\.mma_async",
    "commit": r"wgmma\.commit_group",
    "wait": r"wgmma\.wait_group\S* 0",
    "wait-some": r"wgmma\.wait_group",
}


def ordering_in_loops(ptx):
    """For each innermost loop of PTX that multiplies or copies: its steps, with repeats as one."""
    lines = [line.strip() for line in ptx.splitlines()]
    labels = {line.split(":")[0]: i for i, line in enumerate(lines) if line.startswith("$L__BB")}
    jumps = ((i, re.search(r"bra\S*\s+(\$L__BB\w+)", line)) for i, line in enumerate(lines))
    spans = {labels[jump[1]]: i for i, jump in jumps if jump and labels[jump[1]] < i}
    busy = [x for x in spans.items() if re.search(r"wgmma|\.bulk", "".join(lines[slice(*x)]))]
    for first, last in busy:
        if not any(first < start and end <= last for start, end in busy):
            steps = (
                next((name for name, form in _ORDERING.items() if re.search(form, line)), None)
                for line in lines[first:last]
            )
            yield [name for name, _ in itertools.groupby(filter(None, steps))]
