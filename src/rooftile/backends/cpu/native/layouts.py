"""The records that the native code works on."""

from __future__ import annotations

import itertools

from rooftile.runtime import torch_access
from rooftile.runtime.device import DeviceView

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
ARRAY = _record(
    counts=_HEADER - 1, type=1, data=1, ndim=1, shape=1, strides=1, base=1, dtype=1, flags=1
)
# The third of its `characters` is the byte order.
DTYPE = _record(header=_HEADER, scalar_type=1, characters=1, flags=1, itemsize=1)

# The same of CPython's. The slots of a class lie in the order of their names.
_ITEMS = tuple.__basicsize__ // 8
OBJECT = _record(counts=_HEADER - 1, type=1, tensor=1)  # the last only in one of torch's
TUPLE = _record(header=_HEADER, length=_ITEMS - _HEADER, items=0)
PINNED = _record(header=_HEADER, _device=1, _known=1, _lender=1)
VIEW = _record(counts=_HEADER - 1, type=1, **dict.fromkeys(sorted(DeviceView.__slots__), 1))
OF_PYTHON = f"{_HEADER} {_ITEMS} {bytes.__basicsize__}"

# DLPack's DLTensor, and our table of torch's functions.
TENSOR = _record(data=1, device=1, rank_and_type=1, shape=1, strides=1, byte_offset=1)
TORCH = _record(**torch_access.FIELDS)

# The tuple that a table of launch lists gives its native entry, and the array that starts it.
SHELF = _record(header=_ITEMS, table=1, lists=1, families=1, handling_of=1, array_words=1, miss=1)
# A tuple of `runtime/lists/index.py`. The last is a function of a key.
FAMILY = _record(header=_ITEMS, words=1, weights=1, places_of=1)
# The most words and slots that a list needs, and the shift that makes a hash into a hint's index.
TABLE = _record(words=1, slots=1, shift=1, hints=0)

# A list's code, and its parts. See `runtime/lists/assembly.py` and `batches`.
LIST = _record(described_words=1, described_slots=1, words=1, slots=1, bounds=0)
STEP = _record(code=1, length=1, fields=0)
BATCH = _record(code=1, length=1, function=1, threads=1, launches=0)
LAUNCH = _record(length=1, kernel=1, first_word=1, signature=1, sizes=1, rest=0)

# One per call of the interpreter, on its stack.
REPLAY = _record(
    words=1,
    slots=1,
    filled=1,  # how many slots may hold an object
    word=1,  # where the description goes on,
    word_end=1,  # and must end
    slot=1,
    slot_end=1,
    hash=1,
    described_words=1,  # how many the arguments took
    described_slots=1,
    handling_of=1,  # as on the shelf
    array_words=1,
    torch_is_idle=1,  # once that has been seen
    least=1,  # of the list that is being tried
    greatest=1,
    constants=1,
    committed=1,
    result=1,
)

RECORDS = {
    "kernel": KERNEL,
    "job": JOB,
    "stint": STINT,
    "scratch": SCRATCH,
    "workspace": WORKSPACE,
    "seat": SEAT,
    "openmp": OPENMP,
    "array": ARRAY,
    "dtype": DTYPE,
    "object": OBJECT,
    "tuple": TUPLE,
    "pinned": PINNED,
    "view": VIEW,
    "tensor": TENSOR,
    "torch": TORCH,
    "shelf": SHELF,
    "family": FAMILY,
    "table": TABLE,
    "list": LIST,
    "step": STEP,
    "batch": BATCH,
    "launch": LAUNCH,
    "replay": REPLAY,
}
