"""Kernels in LLVM text, which test the launch and the pool apart from the code generator."""

from functools import cache

import numpy as np

from rooftile.backends.cpu import executable, jit
from rooftile.backends.cpu.machine import Machine
from rooftile.errors import KernelIndexError
from rooftile.ir.messages import Field, Message, Site
from rooftile.ir.nodes import Buffer, Program, Scalar
from rooftile.ir.types import i64
from tests.systems import WINDOWS

POSIX_CALLS = """
declare i64 @pthread_self()
declare i32 @usleep(i32)
"""
WINDOWS_CALLS = """
declare i32 @GetCurrentThreadId()
declare void @Sleep(i32)

define internal i64 @pthread_self() {
  %id = call i32 @GetCurrentThreadId()
  %wide = zext i32 %id to i64
  ret i64 %wide
}

define internal i32 @usleep(i32 %microseconds) {
  %rounded = add i32 %microseconds, 999
  %milliseconds = udiv i32 %rounded, 1000
  call void @Sleep(i32 %milliseconds)
  ret i32 0
}
"""
FRAME = """
declare ptr @memcpy(ptr, ptr, i64)

define i64 @tasks(ptr %args) {{
  %count = load i64, ptr %args
  ret i64 %count
}}

define i32 @run(ptr %args, i64 %begin, i64 %end, ptr noalias %scratch, ptr %context) {{
entry:
  %out_word = getelementptr i64, ptr %args, i64 1
  %out = load ptr, ptr %out_word
  %number_word = getelementptr i64, ptr %args, i64 4
  %number = load i64, ptr %number_word
  br label %task
task:
  %i = phi i64 [%begin, %entry], [%following, %next]
  %cell = getelementptr i64, ptr %out, i64 %i
  {body}
  br label %next
next:
  %following = add i64 %i, 1
  %more = icmp slt i64 %following, %end
  br i1 %more, label %task, label %done
done:
  ret i32 0
}}
"""

COUNT = "atomicrmw add ptr %cell, i64 1 monotonic"
# Sleeps for as many microseconds as the cell says, and leaves the thread's id there.
SLEEP = """
  %long = load i64, ptr %cell
  %time = trunc i64 %long to i32
  %none = icmp eq i32 %time, 0
  br i1 %none, label %sign, label %sleep
sleep:
  call i32 @usleep(i32 %time)
  br label %sign
sign:
  %me = call i64 @pthread_self()
  store i64 %me, ptr %cell
"""
# Waits until `number` tasks have begun, or for 20 s, and leaves the thread's id in the cell. The
# cell after the last task's counts them.
MEET = """
  %tasks = load i64, ptr %args
  %begun = getelementptr i64, ptr %out, i64 %tasks
  atomicrmw add ptr %begun, i64 1 seq_cst
  br label %wait
wait:
  %tries = phi i32 [0, %task], [%tried, %wait]
  call i32 @usleep(i32 200)
  %tried = add i32 %tries, 1
  %count = load atomic i64, ptr %begun seq_cst, align 8
  %met = icmp sge i64 %count, %number
  %tired = icmp eq i32 %tried, 100000
  %over = or i1 %met, %tired
  br i1 %over, label %sign, label %wait
sign:
  %me = call i64 @pthread_self()
  store i64 %me, ptr %cell
"""
SCRATCH = """
  %last = getelementptr i8, ptr %scratch, i64 %number
  store volatile i8 1, ptr %last
  call i32 @usleep(i32 2000)
  store ptr %scratch, ptr %cell
"""
PRINT = """
  store i64 %i, ptr %scratch
  %print = load ptr, ptr %context
  call void %print(ptr %context, i64 0, ptr %scratch)
"""
# Tasks from `number` on fail.
FAIL = """
  %bad = icmp sge i64 %i, %number
  br i1 %bad, label %fail, label %fine
fail:
  store i64 %i, ptr %scratch
  %fault_word = getelementptr ptr, ptr %context, i64 1
  %fault = load ptr, ptr %fault_word
  call void %fault(ptr %context, i64 0, ptr %scratch)
  ret i32 1
fine:
  store i64 1, ptr %cell
"""
# Copies out the words that follow `out`'s own.
ECHO = """
  %size_word = getelementptr i64, ptr %args, i64 2
  %size = load i64, ptr %size_word
  %bytes = mul i64 %size, 8
  call ptr @memcpy(ptr %out, ptr %number_word, i64 %bytes)
"""


@cache
def compiled(body):
    calls = WINDOWS_CALLS if WINDOWS else POSIX_CALLS
    return jit.compile_object(calls + FRAME.format(body=body), Machine.host())


def kernel(body, *params, scratch_bytes=8):
    """`run((tasks,), out, number)`, or with `params` in place of the number."""
    out = Buffer("out", "global", i64, unit_strides=(True,))
    message = Message(("task ", Field(i64), "\n"), Site(()), KernelIndexError)
    params = params or (Scalar("number", i64),)
    program = Program("test", [out, *params], over_rank=1, messages=[message])
    return executable.bind(executable.link(compiled(body), scratch_bytes), program)


def threads_that_meet(threads, tasks=None):
    """The ids of the threads of a launch that goes on only once `threads` of them are in it."""
    tasks = tasks or 3 * threads
    cells = np.zeros(tasks + 1, np.int64)
    kernel(MEET)((tasks,), cells, threads)
    return set(cells[:-1].tolist())
