"""The buffer in which kernels leave their faults and printed lines for the host.

A record is the kernel's serial number, the message's index, and the words of its fields. The first
fault has the start of `words` to itself, and printed lines follow.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from rooftile.errors import DeviceError, Error
from rooftile.ir.messages import MAX_FIELDS, Message

HEADER_WORDS = 3
RECORD_WORDS = 2 + 2 * MAX_FIELDS  # at most
PRINT_WORDS = 1 << 20
FIXED_BYTES = 4 * (HEADER_WORDS + RECORD_WORDS)
TOTAL_BYTES = FIXED_BYTES + 4 * (PRINT_WORDS + RECORD_WORDS)
WRONG_PLANES = 0xFFFFFFFF  # in place of a message's index

WGSL = f"""\
struct Report {{
  faulted: atomic<u32>,
  printed: atomic<u32>,
  dropped: atomic<u32>,
  words: array<u32>,
}}

fn begin_fault(message: u32) -> bool {{
  if atomicExchange(&report.faulted, 1u) != 0u {{ return false; }}
  report.words[0] = args.serial;
  report.words[1] = message;
  return true;
}}

// Gives the place for the fields, or 0 if there is no room.
fn begin_line(message: u32, size: u32) -> u32 {{
  var at = atomicLoad(&report.printed);
  if at < {PRINT_WORDS}u {{ at = atomicAdd(&report.printed, size + 2u); }}
  if at >= {PRINT_WORDS}u {{
    atomicAdd(&report.dropped, 1u);
    return 0u;
  }}
  report.words[at + {RECORD_WORDS}u] = args.serial;
  report.words[at + {RECORD_WORDS + 1}u] = message;
  return at + {RECORD_WORDS + 2}u;
}}
"""

Messages = Mapping[int, Sequence[Message]]  # by a kernel's serial number


def used_bytes(fixed: Sequence[int]) -> int:
    """How much of the buffer is in use, from the words of its first `FIXED_BYTES`."""
    return min(TOTAL_BYTES, FIXED_BYTES + 4 * fixed[1])


def deliver(report: Sequence[int], messages: Messages) -> Error | None:
    """Print the lines in a report's words, and give its fault if it has one."""
    faulted, printed, dropped = report[:HEADER_WORDS]
    start, lines = FIXED_BYTES // 4, []
    at, end = start, start + min(printed, PRINT_WORDS)
    while at < end:
        message = messages[report[at]][report[at + 1]]
        size = sum(-(-field.dtype.bits // 32) for field in message.fields)
        lines.append(message.text(_values(message, iter(report[at + 2 : at + 2 + size]))))
        at += 2 + size
    if dropped:
        lines.append(f"[{dropped:,} more lines were dropped: synchronize more often]\n")
    if lines and sys.stdout is not None:
        sys.stdout.write("".join(lines))
    if not faulted:
        return None
    serial, index, *fields = report[HEADER_WORDS:start]
    if index == WRONG_PLANES:
        return DeviceError(
            "the driver ran a kernel with planes of another size or order than it gave the rest, "
            "so the kernel was stopped. Use shared memory and sync_cube() on this adapter"
        )
    message = messages[serial][index]
    return message.fault(_values(message, iter(fields)))


def _values(message: Message, words: Iterator[int]) -> list[Any]:
    halves = (islice(words, -(-field.dtype.bits // 32)) for field in message.fields)
    return message.decode([sum(w << (32 * i) for i, w in enumerate(both)) for both in halves])
