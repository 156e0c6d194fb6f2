"""The native code with which a launch list calls the driver, and the records that it works on.

It is in the notation of the lists' interpreter, whose device compiles it. Each field is a word.
Whatever is rare goes back to Python: ordering streams, captures, building a graph, and errors.
"""

from __future__ import annotations

from functools import cache
from string import Template
from typing import Any, NamedTuple

from rooftile.backends.cuda import report_layout, streams, tensor_maps
from rooftile.errors import DeviceError
from rooftile.runtime import registry

DRIVER_FUNCTIONS = (
    *("cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamIsCapturing"),
    *("cuLaunchKernel", tensor_maps.ENCODE, "cuGraphLaunch"),
    *("cuGraphExecKernelNodeSetParams", "cuGraphExecMemsetNodeSetParams"),
)


class GpuRecord(NamedTuple):
    """One for each device. The addresses of `DRIVER_FUNCTIONS` follow it."""

    usable: int  # 0 in a forked child
    context: int
    launches: int  # the address of their count
    zero: int  # where the device has a word of 0
    current_stream: int  # from here on, Python objects
    modules: int  # Python's
    torch_name: int
    cupy_name: int
    acquire: int
    release: int
    ledger: int
    notes: int
    spoiled_name: int
    caller: int
    thread_name: int
    make_room: int
    refuse: int


class BatchRecord(NamedTuple):
    """Launches that follow one another. Its lists are each a count and an address."""

    gpu: int
    launch_count: int
    launches: int  # LaunchRecords, end to end
    view_count: int
    views: int  # the slots that hold its arrays
    tensors_stream: int  # if others are torch's, the function that gives its stream. Or 0
    reports: int  # whether a kernel may fail or print
    saved_count: int
    saved: int  # the words that a note keeps
    number_word: int  # the two words that launches' numbers are made from
    turn_word: int
    footprint: int  # Python objects
    detour: int
    build_graph: int  # or 0, if it is not to be a graph
    graph: int = 0  # the instance
    turn_node: int = 0  # the node that tells the kernels which replay this is, if they report
    turn: int = 0  # from here on, that node's CUDA_MEMSET_NODE_PARAMS
    turn_pitch: int = 0
    turn_value_and_size: int = 4 << 32
    turn_width: int = 1
    turn_height: int = 1


class LaunchRecord(NamedTuple):
    """It starts with a CUDA_KERNEL_NODE_PARAMS, where two fields of 32 bits share each word."""

    function: int
    cubes_x_y: int
    cubes_z_units_x: int
    units_y_z: int
    shared_bytes: int
    parameters: int
    extra: int
    kernel: int
    context: int
    grid: int  # three words, which become the fields above
    fill_count: int
    fills: int  # for each value that varies: where it is kept, and two words to add up for it
    map_count: int
    maps: int  # MapRecords, end to end
    changed: int = 1  # whether a value has, since the grid and the maps were made
    node: int = 0
    node_is_stale: int = 0


class MapRecord(NamedTuple):
    """The arguments of `tensor_maps.encode`."""

    place: int
    element: int
    rank: int
    values: int  # the array's address, and then the bits to keep
    extents: int
    strides: int
    box: int
    steps: int


def offset_of(record: Any, field: str) -> int:
    """In words."""
    return int(record._fields.index(field))


_TEXT = r"""
@PyLong_Type = external global i8

declare void @Py_DecRef(ptr)
declare ptr @Py_NewRef(ptr)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare i32 @PyDict_Contains(ptr, ptr)
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyList_Append(ptr, ptr)
declare i64 @PyList_Size(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyObject_CallNoArgs(ptr)
declare void @PyObject_GC_UnTrack(ptr)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare i32 @PyObject_IsTrue(ptr)
declare ptr @PyTuple_New(i64)

@one_int = private constant [2 x i8] c"L\00"
@two_ints = private constant [3 x i8] c"LL\00"

; The step LAUNCH, whose second field is the batch.
define i1 @run_batch(ptr %step, ptr %words, ptr %slots) nounwind {
  %found = alloca i64
  %error = alloca [3 x ptr]
  %batch = load ptr, ptr %step->fields[1]
  %gpu = load ptr, ptr %batch->gpu
  %object = call ptr @current_stream(ptr %batch, ptr %gpu)
  if icmp eq ptr %object, null {
    ret i1 false
  }
  %stream = call i64 @PyLong_AsLongLong(ptr %object)
  %is_cupys = and i1 (icmp ne i64 %stream, 0), \
      (icmp ne ptr (load ptr, ptr %object->type), @PyLong_Type)
  call void @Py_DecRef(ptr %object)
  %apart = and i1 %is_cupys, (icmp ne i64 (load i64, ptr %batch->tensors_stream), 0)
  %in_order = call i1 @all_are_on(ptr %batch, ptr %slots, i64 %stream)
  %forked = icmp eq i64 (load i64, ptr %gpu->usable), 0
  if or i1 (select i1 %in_order, i1 %apart, i1 true), %forked {
    ret i1 (call i1 @detour(ptr %batch, ptr %words, ptr %slots))
  }

  %context = load i64, ptr %gpu->context
  %get_current = load ptr, ptr %gpu->cuCtxGetCurrent
  if icmp ne i32 (call i32 %get_current(ptr %found)), 0 {
    ret i1 (call i1 @detour(ptr %batch, ptr %words, ptr %slots))
  }
  %enters = icmp ne i64 (load i64, ptr %found), %context
  if %enters {
    %push = load ptr, ptr %gpu->cuCtxPushCurrent
    if icmp ne i32 (call i32 %push(i64 %context)), 0 {
      ret i1 (call i1 @detour(ptr %batch, ptr %words, ptr %slots))
    }
  }
  %done = call i1 @run_in_context(ptr %batch, ptr %words, ptr %slots, i64 %stream)
  if %enters {
    %pop = load ptr, ptr %gpu->cuCtxPopCurrent
    call void @set_aside(ptr %error, i1 %done)
    call i32 %pop(ptr %found)
    call void @raise_again(ptr %error, i1 %done)
  }
  ret i1 %done
}

; As `streams.current`, which it calls unless the answer is plain.
define internal ptr @current_stream(ptr %batch, ptr %gpu) nounwind {
  %modules = load ptr, ptr %gpu->modules
  if icmp eq i32 (call i32 @PyDict_Contains(ptr %modules, ptr (load ptr, ptr %gpu->cupy_name))), 0 {
    %of_torch = load ptr, ptr %batch->tensors_stream
    if icmp ne ptr %of_torch, null {
      ret ptr (call ptr @PyObject_CallNoArgs(ptr %of_torch))
    }
    %torch_name = load ptr, ptr %gpu->torch_name
    if icmp eq i32 (call i32 @PyDict_Contains(ptr %modules, ptr %torch_name)), 0 {
      ret ptr (call ptr @PyLong_FromLongLong(i64 0))
    }
  }
  ret ptr (call ptr @PyObject_CallNoArgs(ptr (load ptr, ptr %gpu->current_stream)))
}

; Keeps an exception, if there is one, from what must be called all the same.
define internal void @set_aside(ptr %error, i1 %done) nounwind {
  unless %done {
    call void @PyErr_Fetch(ptr %error, ptr %error[1], ptr %error[2])
  }
  ret void
}

define internal void @raise_again(ptr %error, i1 %done) nounwind {
  unless %done {
    call void @PyErr_Restore(ptr (load ptr, ptr %error), ptr (load ptr, ptr %error[1]), \
        ptr (load ptr, ptr %error[2]))
  }
  ret void
}

define internal i1 @run_in_context(ptr %batch, ptr %words, ptr %slots, i64 %stream) nounwind {
  %capture = alloca i32
  if icmp ne i64 %stream, 0 {
    %gpu = load ptr, ptr %batch->gpu
    %is_capturing = load ptr, ptr %gpu->cuStreamIsCapturing
    %status = call i32 %is_capturing(i64 %stream, ptr %capture)
    if icmp ne i32 (select i1 (icmp eq i32 %status, 0), i32 (load i32, ptr %capture), i32 1), 0 {
      ret i1 (call i1 @detour(ptr %batch, ptr %words, ptr %slots))
    }
  }
  ret i1 (call i1 @submit(ptr %batch, ptr %words, ptr %slots, i64 %stream, i64 0))
}

define internal ptr @memory_of(ptr %batch, ptr %slots, i64 %at) nounwind {
  %views = load ptr, ptr %batch->views
  %view = load ptr, ptr %slots[(load i64, ptr %views[%at])]
  ret ptr (load ptr, ptr %view->memory)
}

define internal i1 @all_are_on(ptr %batch, ptr %slots, i64 %stream) nounwind {
  for %at from 0 to (load i64, ptr %batch->view_count) {
    %memory = call ptr @memory_of(ptr %batch, ptr %slots, i64 %at)
    if icmp ne i64 (call i64 @PyLong_AsLongLong(ptr (load ptr, ptr %memory->stream))), %stream {
      ret i1 false
    }
  }
  ret i1 true
}

define internal i1 @returned(ptr %result) nounwind {
  call void @Py_DecRef(ptr %result)
  ret i1 (icmp ne ptr %result, null)
}

define internal i1 @call_with_two(ptr %function, i64 %first, i64 %second) nounwind {
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @two_ints, \
      i64 %first, i64 %second)
  ret i1 (call i1 @returned(ptr %result))
}

define internal i1 @call_with_one(ptr %function, i64 %only) nounwind {
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @one_int, i64 %only)
  ret i1 (call i1 @returned(ptr %result))
}

; Python puts the streams in order, or meets the driver's error for itself, and calls `submit`.
define internal i1 @detour(ptr %batch, ptr %words, ptr %slots) nounwind {
  ret i1 (call i1 @call_with_two(ptr (load ptr, ptr %batch->detour), \
      i64 (ptrtoint ptr %words to i64), i64 (ptrtoint ptr %slots to i64)))
}

; With the context current. The device's lock guards the records, which all threads share.
define zeroext i1 @submit(ptr %batch, ptr %words, ptr %slots, i64 %stream, \
    i64 %capturing) nounwind {
  %error = alloca [3 x ptr]
  %gpu = load ptr, ptr %batch->gpu
  unless call i1 @returned(ptr (call ptr @PyObject_CallNoArgs(ptr (load ptr, ptr %gpu->acquire)))) {
    ret i1 false
  }
  %as_graph = and i1 (icmp ne i64 (load i64, ptr %batch->build_graph), 0), \
      (icmp eq i64 %capturing, 0)
  %done = call i1 @submit_alone(ptr %batch, ptr %words, ptr %slots, i64 %stream, i1 %as_graph)
  call void @set_aside(ptr %error, i1 %done)
  call i1 @returned(ptr (call ptr @PyObject_CallNoArgs(ptr (load ptr, ptr %gpu->release))))
  call void @raise_again(ptr %error, i1 %done)
  ret i1 %done
}

define internal i1 @submit_alone(ptr %batch, ptr %words, ptr %slots, i64 %stream, \
    i1 %as_graph) nounwind {
  %gpu = load ptr, ptr %batch->gpu
  if and i1 %as_graph, (icmp eq i64 (load i64, ptr %batch->graph), 0) {
    %unfilled = call i64 @fill_all(ptr %batch, ptr %words, i64 0, i1 false)
    unless call i1 @passed(ptr %gpu, i64 %unfilled) {
      ret i1 false
    }
    unless call i1 @call_with_one(ptr (load ptr, ptr %batch->build_graph), i64 %stream) {
      ret i1 false
    }
  }
  %number = call i64 @take_note(ptr %batch, ptr %words, ptr %slots, i64 %stream)
  if icmp slt i64 %number, 0 {
    ret i1 false
  }
  %state = call ptr @PyEval_SaveThread()  ; the driver waits when its queue is full
  %failure = call i64 @issue(ptr %batch, ptr %words, i64 %stream, i64 %number, i1 %as_graph)
  call void @PyEval_RestoreThread(ptr %state)
  ret i1 (call i1 @passed(ptr %gpu, i64 %failure))
}

; A failure is 0 for none, or holds the driver's status and the place of the function that gave it.
define internal i64 @failure_of(i64 %function, i32 %status) nounwind {
  %failure = or i64 (shl i64 %function, 32), (zext i32 %status to i64)
  ret i64 (select i1 (icmp eq i32 %status, 0), i64 0, i64 %failure)
}

define internal i1 @passed(ptr %gpu, i64 %failure) nounwind {
  if icmp eq i64 %failure, 0 {
    ret i1 true
  }
  ret i1 (call i1 @call_with_two(ptr (load ptr, ptr %gpu->refuse), i64 (lshr i64 %failure, 32), \
      i64 (and i64 %failure, 4294967295)))
}

define internal i1 @needs_a_note(ptr %batch, ptr %gpu) nounwind {
  %noted = call i64 @PyList_Size(ptr (load ptr, ptr %gpu->notes))
  if icmp ne i64 (or i64 %noted, (load i64, ptr %batch->reports)), 0 {
    ret i1 true
  }
  %spoiled = call ptr @PyObject_GetAttr(ptr (load ptr, ptr %gpu->ledger), \
      ptr (load ptr, ptr %gpu->spoiled_name))
  %truth = call i32 @PyObject_IsTrue(ptr %spoiled)
  call void @Py_DecRef(ptr %spoiled)
  ret i1 (icmp ne i32 %truth, 0)
}

; Tells the ledger of the batch, if that may matter. Gives the first launch's number, or -1.
define internal i64 @take_note(ptr %batch, ptr %words, ptr %slots, i64 %stream) nounwind {
  %gpu = load ptr, ptr %batch->gpu
  unless call i1 @needs_a_note(ptr %batch, ptr %gpu) {
    ret i64 0
  }
  %notes = load ptr, ptr %gpu->notes
  if icmp sge i64 (call i64 @PyList_Size(ptr %notes)), $MAX_LAUNCHES {
    unless call i1 @call_with_one(ptr (load ptr, ptr %gpu->make_room), i64 %stream) {
      ret i64 -1
    }
  }
  %tuple = call ptr @PyTuple_New(i64 4)
  if icmp eq ptr %tuple, null {
    ret i64 -1
  }
  call void @PyObject_GC_UnTrack(ptr %tuple)  ; it is in no cycle, and there are thousands
  %details = call ptr @details_of(ptr %batch, ptr %words, ptr %slots)
  store ptr %details, ptr %tuple->items[3]
  store ptr (call ptr @Py_NewRef(ptr (load ptr, ptr %batch->footprint))), ptr %tuple->items[2]
  %thread = call ptr @PyObject_GetAttr(ptr (load ptr, ptr %gpu->caller), \
      ptr (load ptr, ptr %gpu->thread_name))
  store ptr %thread, ptr %tuple->items[1]
  %count = load ptr, ptr %gpu->launches
  %last = load i32, ptr %count
  store i32 (add i32 %last, (trunc i64 (load i64, ptr %batch->launch_count) to i32)), ptr %count
  %number = zext i32 (add i32 %last, 1) to i64
  %first = call ptr @PyLong_FromLongLong(i64 %number)
  store ptr %first, ptr %tuple->items
  %missing = or i1 (icmp eq ptr %details, null), (icmp eq ptr %thread, null)
  unless or i1 %missing, (icmp eq ptr %first, null) {
    if icmp eq i32 (call i32 @PyList_Append(ptr %notes, ptr %tuple)), 0 {
      call void @Py_DecRef(ptr %tuple)
      ret i64 %number
    }
  }
  call void @Py_DecRef(ptr %tuple)
  ret i64 -1
}

; A tuple of the saved words, as bytes, and then the life of each view's memory.
define internal ptr @details_of(ptr %batch, ptr %words, ptr %slots) nounwind {
  %count = load i64, ptr %batch->saved_count
  %views = load i64, ptr %batch->view_count
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr null, i64 (shl i64 %count, 3))
  if icmp eq ptr %bytes, null {
    ret ptr null
  }
  %copy = call ptr @PyBytes_AsString(ptr %bytes)
  %saved = load ptr, ptr %batch->saved
  for %at from 0 to %count {
    store i64 (load i64, ptr %words[(load i64, ptr %saved[%at])]), ptr %copy[%at]
  }
  %tuple = call ptr @PyTuple_New(i64 (add i64 %views, 1))
  if icmp eq ptr %tuple, null {
    call void @Py_DecRef(ptr %bytes)
    ret ptr null
  }
  call void @PyObject_GC_UnTrack(ptr %tuple)
  store ptr %bytes, ptr %tuple->items
  for %each from 0 to %views {
    %memory = call ptr @memory_of(ptr %batch, ptr %slots, i64 %each)
    %life = call ptr @Py_NewRef(ptr (load ptr, ptr %memory->life))
    store ptr %life, ptr %tuple->items[(add i64 %each, 1)]
  }
  ret ptr %tuple
}

; A graph's kernels keep their numbers, and add the turn that its first node sets.
define internal i64 @fill_all(ptr %batch, ptr %words, i64 %number, i1 %as_graph) nounwind {
  %gpu = load ptr, ptr %batch->gpu
  %turn = select i1 %as_graph, i64 (load i64, ptr %batch->turn), i64 (load i64, ptr %gpu->zero)
  store i64 %turn, ptr %words[(load i64, ptr %batch->turn_word)]
  store i64 (select i1 %as_graph, i64 0, i64 %number), \
      ptr %words[(load i64, ptr %batch->number_word)]
  %launches = load ptr, ptr %batch->launches
  for %at from 0 to (load i64, ptr %batch->launch_count) {
    %failure = call i64 @fill(ptr %gpu, ptr %launches[(mul i64 %at, $LAUNCH_WORDS)], ptr %words)
    if icmp ne i64 %failure, 0 {
      ret i64 %failure
    }
  }
  ret i64 0
}

define internal i64 @fill(ptr %gpu, ptr %launch, ptr %words) nounwind {
  %fills = load ptr, ptr %launch->fills
  for %at from 0 to (load i64, ptr %launch->fill_count) {
    %fill = getelementptr i64, ptr %fills, i64 (mul i64 %at, 3)
    %place = load ptr, ptr %fill
    %value = add i64 (load i64, ptr %words[(load i64, ptr %fill[1])]), \
        (load i64, ptr %words[(load i64, ptr %fill[2])])
    if icmp ne i64 (load i64, ptr %place), %value {
      store i64 %value, ptr %place
      store i64 1, ptr %launch->changed
    }
  }
  if icmp eq i64 (load i64, ptr %launch->changed), 0 {
    ret i64 0
  }
  store i64 1, ptr %launch->node_is_stale
  %grid = load ptr, ptr %launch->grid
  store i64 (or i64 (load i64, ptr %grid), (shl i64 (load i64, ptr %grid[1]), 32)), \
      ptr %launch->cubes_x_y
  store i32 (trunc i64 (load i64, ptr %grid[2]) to i32), ptr %launch->cubes_z_units_x
  %maps = load ptr, ptr %launch->maps
  for %each from 0 to (load i64, ptr %launch->map_count) {
    %failure = call i64 @encode(ptr %gpu, ptr %maps[(mul i64 %each, $MAP_WORDS)])
    if icmp ne i64 %failure, 0 {
      ret i64 %failure
    }
  }
  store i64 0, ptr %launch->changed
  ret i64 0
}

define internal i64 @encode(ptr %gpu, ptr %map) nounwind {
  %place = load ptr, ptr %map->place
  %values = load ptr, ptr %map->values
  %encode = load ptr, ptr %gpu->cuTensorMapEncodeTiled
  %status = call i32 %encode(ptr %place, i32 (load i32, ptr %map->element), \
      i32 (load i32, ptr %map->rank), i64 (load i64, ptr %values), \
      ptr (load ptr, ptr %map->extents), ptr (load ptr, ptr %map->strides), \
      ptr (load ptr, ptr %map->box), ptr (load ptr, ptr %map->steps), \
      i32 0, i32 $SWIZZLE, i32 $PROMOTION, i32 0)
  store i64 (and i64 (load i64, ptr %place[1]), (load i64, ptr %values[1])), ptr %place[1]
  ret i64 (call i64 @failure_of(i64 $cuTensorMapEncodeTiled, i32 %status))
}

define internal i64 @issue(ptr %batch, ptr %words, i64 %stream, i64 %number, \
    i1 %as_graph) nounwind {
  %unfilled = call i64 @fill_all(ptr %batch, ptr %words, i64 %number, i1 %as_graph)
  if icmp ne i64 %unfilled, 0 {
    ret i64 %unfilled
  }
  if %as_graph {
    ret i64 (call i64 @launch_graph(ptr %batch, i64 %stream, i64 %number))
  }
  %gpu = load ptr, ptr %batch->gpu
  %launch_kernel = load ptr, ptr %gpu->cuLaunchKernel
  %launches = load ptr, ptr %batch->launches
  for %at from 0 to (load i64, ptr %batch->launch_count) {
    %launch = getelementptr i64, ptr %launches, i64 (mul i64 %at, $LAUNCH_WORDS)
    %grid = load ptr, ptr %launch->grid
    %units = trunc i64 (lshr i64 (load i64, ptr %launch->cubes_z_units_x), 32) to i32
    %status = call i32 %launch_kernel(ptr (load ptr, ptr %launch->function), \
        i32 (load i32, ptr %grid), i32 (load i32, ptr %grid[1]), i32 (load i32, ptr %grid[2]), \
        i32 %units, i32 1, i32 1, i32 (load i32, ptr %launch->shared_bytes), i64 %stream, \
        ptr (load ptr, ptr %launch->parameters), ptr null)
    if icmp ne i32 %status, 0 {
      ret i64 (call i64 @failure_of(i64 $cuLaunchKernel, i32 %status))
    }
  }
  ret i64 0
}

; Setting a node's values leaves alone the graph's launches that are queued or running.
define internal i64 @launch_graph(ptr %batch, i64 %stream, i64 %number) nounwind {
  %gpu = load ptr, ptr %batch->gpu
  %graph = load ptr, ptr %batch->graph
  %set_kernel = load ptr, ptr %gpu->cuGraphExecKernelNodeSetParams
  %launches = load ptr, ptr %batch->launches
  for %at from 0 to (load i64, ptr %batch->launch_count) {
    %launch = getelementptr i64, ptr %launches, i64 (mul i64 %at, $LAUNCH_WORDS)
    if icmp ne i64 (load i64, ptr %launch->node_is_stale), 0 {
      %status = call i32 %set_kernel(ptr %graph, ptr (load ptr, ptr %launch->node), ptr %launch)
      if icmp ne i32 %status, 0 {
        ret i64 (call i64 @failure_of(i64 $cuGraphExecKernelNodeSetParams, i32 %status))
      }
      store i64 0, ptr %launch->node_is_stale
    }
  }
  %turn_node = load ptr, ptr %batch->turn_node
  if icmp ne ptr %turn_node, null {
    store i32 (trunc i64 %number to i32), ptr %batch->turn_value_and_size
    %set_memset = load ptr, ptr %gpu->cuGraphExecMemsetNodeSetParams
    %refused = call i32 %set_memset(ptr %graph, ptr %turn_node, ptr %batch->turn, \
        ptr (load ptr, ptr %gpu->context))
    if icmp ne i32 %refused, 0 {
      ret i64 (call i64 @failure_of(i64 $cuGraphExecMemsetNodeSetParams, i32 %refused))
    }
  }
  %start = load ptr, ptr %gpu->cuGraphLaunch
  ret i64 (call i64 @failure_of(i64 $cuGraphLaunch, i32 (call i32 %start(ptr %graph, i64 %stream))))
}
"""


@cache
def functions() -> dict[str, int] | None:
    """The addresses of `run_batch` and `submit`. None on a host where no list is replayed."""
    constants = {
        **{name: place for place, name in enumerate(DRIVER_FUNCTIONS)},
        "MAX_LAUNCHES": report_layout.MAX_LAUNCHES,
        "LAUNCH_WORDS": len(LaunchRecord._fields),
        "MAP_WORDS": len(MapRecord._fields),
        "SWIZZLE": tensor_maps.SWIZZLE_128B,
        "PROMOTION": tensor_maps.PROMOTE_128B,
    }
    header = ["header"] * (object.__basicsize__ // 8)
    records = {
        "gpu": (*GpuRecord._fields, *DRIVER_FUNCTIONS),
        "batch": BatchRecord._fields,
        "launch": LaunchRecord._fields,
        "map": MapRecord._fields,
        "memory": (*header, *sorted(streams.CudaMemory.__slots__)),
    }
    try:
        host: Any = registry.device("cpu")
    except DeviceError:
        return None
    text = Template(_TEXT).substitute(constants)
    addresses: dict[str, int] = host._list_functions(text, records, ("run_batch", "submit"))
    return addresses
