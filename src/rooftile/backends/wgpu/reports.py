"""The buffer in which kernels leave their faults and printed lines for the host.

A record is the launch's number, the message's index, and the words of its fields. Launches are
numbered from 1 each time the buffer has been read.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from rooftile.errors import DeviceError, Error
from rooftile.ir.messages import MAX_FIELDS, Message
from rooftile.runtime.faults import details_lost

MAX_LAUNCHES = 4096  # between two readings
HEADER_WORDS = 3
RECORD_WORDS = 2 + 2 * MAX_FIELDS  # at most
FAULT_RECORDS = 64
PRINT_WORDS = 1 << 20
COUNTED_WORDS = HEADER_WORDS + MAX_LAUNCHES  # those that must start at 0
_LINES = COUNTED_WORDS + FAULT_RECORDS * RECORD_WORDS
TOTAL_BYTES = 4 * (_LINES + PRINT_WORDS + RECORD_WORDS)
WRONG_PLANES = 0xFFFFFFFF  # in place of a message's index

HAS_FAILED = "atomicLoad(&report.failed[args.launch - 1u]) != 0u"
WGSL = f"""\
struct Report {{
  faults: atomic<u32>,
  printed: atomic<u32>,
  dropped: atomic<u32>,
  failed: array<atomic<u32>, {MAX_LAUNCHES}>,
  words: array<u32>,
}}

// Gives the place for the fields, or 0 if this launch has failed before or there is no room.
fn begin_fault(message: u32) -> u32 {{
  if atomicExchange(&report.failed[args.launch - 1u], 1u) != 0u {{ return 0u; }}
  let record = atomicAdd(&report.faults, 1u);
  if record >= {FAULT_RECORDS}u {{ return 0u; }}
  let at = record * {RECORD_WORDS}u;
  report.words[at] = args.launch;
  report.words[at + 1u] = message;
  return at + 2u;
}}

// Gives the place for the fields, or 0 if there is no room.
fn begin_line(message: u32, size: u32) -> u32 {{
  var at = atomicLoad(&report.printed);
  if at < {PRINT_WORDS}u {{ at = atomicAdd(&report.printed, size + 2u); }}
  if at >= {PRINT_WORDS}u {{
    atomicAdd(&report.dropped, 1u);
    return 0u;
  }}
  at += {_LINES - COUNTED_WORDS}u;
  report.words[at] = args.launch;
  report.words[at + 1u] = message;
  return at + 2u;
}}
"""

Messages = Mapping[int, Sequence[Message]]  # by a launch's number


def used_bytes(header: Sequence[int]) -> int:
    return min(TOTAL_BYTES, 4 * (_LINES + header[1]))


def print_lines(report: Sequence[int], messages: Messages) -> None:
    _, printed, dropped = report[:HEADER_WORDS]
    at, end, lines = _LINES, _LINES + min(printed, PRINT_WORDS), []
    while at < end:
        message = messages[report[at]][report[at + 1]]
        size = sum(-(-field.dtype.bits // 32) for field in message.fields)
        lines.append(message.text(_values(message, iter(report[at + 2 : at + 2 + size]))))
        at += 2 + size
    if dropped:
        lines.append(f"[{dropped:,} more lines were dropped: synchronize more often]\n")
    if lines and sys.stdout is not None:
        sys.stdout.write("".join(lines))


def faults(report: Sequence[int], messages: Messages) -> dict[int, Callable[[], Error]]:
    """What makes the error of each launch that failed."""
    flags = enumerate(report[HEADER_WORDS:COUNTED_WORDS], 1)
    found: dict[int, Callable[[], Error]] = {n: details_lost for n, failed in flags if failed}
    for record in range(min(report[0], FAULT_RECORDS)):
        at = COUNTED_WORDS + record * RECORD_WORDS
        launch, index, *fields = report[at : at + RECORD_WORDS]
        if index == WRONG_PLANES:
            found[launch] = _wrong_planes
        else:
            message = messages[launch][index]
            found[launch] = partial(message.fault, _values(message, iter(fields)))
    return found


def _wrong_planes() -> Error:
    return DeviceError(
        "the driver ran a kernel with planes of another size or order than it gave the rest, "
        "so its results are lost. Use shared memory and sync_cube() on this adapter"
    )


def _values(message: Message, words: Iterator[int]) -> list[Any]:
    halves = (islice(words, -(-field.dtype.bits // 32)) for field in message.fields)
    return message.decode([sum(w << (32 * i) for i, w in enumerate(both)) for both in halves])
