"""The records that the native code works on."""

from __future__ import annotations

import itertools

AFFINITY_BYTES = 1024  # a bit for each core
HISTORY = 32  # how many launches of different sizes a kernel remembers


def _record(**words: int) -> dict[str, int]:
    """Byte offsets, from each field's length in 8-byte words. `size` is that of the whole."""
    offsets = itertools.accumulate((8 * count for count in words.values()), initial=0)
    return dict(zip((*words, "size"), offsets, strict=True))


# One per executable, filled by Python.
KERNEL = _record(
    tasks=1,  # the generated functions
    run=1,
    prepare=1,  # these two are null in a kernel that has no workspace
    finish=1,
    scratch_bytes=1,
    may_run_long=1,  # whether a few tasks may take so long that they need interrupting
    grid_rank=1,
    params=1,
    words=1,  # the length of the generated functions' `args`
    on_print=1,  # Python functions
    on_fault=1,
    to_bits=1,
    streak=1,  # how many launches of new sizes in a row have turned out tiny
    history=HISTORY,  # signatures of launches, each with its duration in the low bits
    kinds=0,  # per parameter: an array's rank, or one of the kinds below
)
BOOL, INT, F32, F64, NARROW_FLOAT = range(-1, -6, -1)

# One per launch, on the caller's stack. Its first four words are the generated code's context.
JOB = _record(
    print=1,
    fault=1,
    stop_address=1,
    workspace=1,
    borrowed=1,  # the scratch record that holds it
    stop=1,
    kernel=1,
    args=1,
    tasks=1,
    threads=1,  # how many may work on it
    team=1,  # how many do, the caller included
    guests=1,  # how many of the seats after the caller's are for OpenMP's threads
    first_chunk=1,  # how many tasks a thread takes at first,
    grain=1,  # and how few are not worth halving
    float_mode=1,  # the caller's
    has_error=1,
    error_type=1,  # the first exception
    error_value=1,
    error_traceback=1,
    padding=16,  # workers read what is above, and only the caller touches what is below
    signature=1,
    on_main_thread=1,
    polled_at=1,  # when the caller last looked for signals
    clock=1,  # and at the time
    busy=1,  # nanoseconds that the caller has spent on tasks,
    ran=1,  # and how many those were
)

# One per call of a kernel that may run long, on the stack of the thread that makes it.
STINT = _record(escape=64, job=1, begin=1, end=1, memory=1, on_main_thread=1)

# A thread's memory for shared and local arrays, which only ever grows.
SCRATCH = _record(memory=1, bytes=1, next=1)

# The start of a workspace. The kernel fills in the fields from `threads` on.
WORKSPACE = _record(
    next=1,
    caller=1,
    offered=1,  # how many threads the job had before
    threads=1,  # how many should work on it
    exclusive=1,  # whether it updates arrays with plain stores. The runtime may clear this
    arrays=1,  # how many it updates. Where the bytes of each start and end follows
)

# One per thread of the pool; the first is the caller's. Groups lie on separate cache lines.
SEAT = _record(
    mail=1,  # null, a job on offer, or 1 while the worker is on one
    guest_mail=1,  # the same, for an OpenMP thread that takes the worker's place
    guest=1,
    next=1,  # the share of tasks that this thread starts on
    end=12,
    asleep=16,
    mutex=8,
    wakeup=8,
    thread=1,
    scratch=15,
)

# The functions of the process's OpenMP runtime, filled by Python.
OPENMP = _record(
    GOMP_parallel_start=1, GOMP_parallel_end=1, omp_get_max_threads=1, omp_get_thread_num=1
)

# What NumPy's C interface inlines into every extension, and so cannot move.
_HEADER = object.__basicsize__ // 8
ARRAY = _record(counts=_HEADER - 1, type=1, data=1, ndim=1, shape=1, strides=1)

RECORDS = {
    "kernel": KERNEL,
    "job": JOB,
    "stint": STINT,
    "scratch": SCRATCH,
    "workspace": WORKSPACE,
    "seat": SEAT,
    "openmp": OPENMP,
    "array": ARRAY,
}
