"""Windows on x86-64.

It has no signals. To interrupt a thread, we suspend it and point it at `detour`, which saves all
its registers, calls the handler and goes back. Its `longjmp` would look for tables that describe
our frames, so `attempt` and `abandon` are written out too.
"""

CONSTANTS = {
    "DOZE": 20_000_000,  # the shortest sleep is half a millisecond
    # In a thread's CONTEXT:
    "CONTEXT_BYTES": 1232,
    "CONTEXT_FLAGS": 6,  # the word that says what it holds,
    "CONTROL": 0x100001,  # such as the stack and the next instruction,
    "RIP": 31,  # whose address is in this word
}

_CALLEE_SAVED = "rbx rbp rsi rdi r12 r13 r14 r15".split()
_CALLER_SAVED = "rax rcx rdx r8 r9 r10 r11".split()
_VECTORS = {f"xmm{6 + n}": f"[rsp + {32 + 16 * n}]" for n in range(10)}  # also the callee's to save

# `attempt(body, stint)` keeps its stack pointer in `stint->escape`, which is the first field.
_ATTEMPT = [
    "attempt:",
    *(f"push {register}" for register in _CALLEE_SAVED),
    "sub rsp, 200",
    *(f"movaps {place}, {register}" for register, place in _VECTORS.items()),
    *("mov [rdx], rsp", "mov rax, rcx", "mov rcx, rdx", "call rax", "mov eax, 1"),
    "attempt_ended:",
    *(f"movaps {register}, {place}" for register, place in _VECTORS.items()),
    "add rsp, 200",
    *(f"pop {register}" for register in reversed(_CALLEE_SAVED)),
    "ret",
    "abandon:",
    *("mov rsp, [rcx]", "xor eax, eax", "jmp attempt_ended"),
]

# Windows keeps nothing below the stack pointer. This frame is under a page, and so needs no probe.
_WHICH_STATE = "mov eax, 0x800e7", "xor edx, edx"  # x87, SSE, AVX, AVX-512 and APX: 2688 bytes
_DETOUR = [
    "detour:",
    *("push qword ptr [rip + detoured_from]", "pushfq"),
    *(f"push {register}" for register in (*_CALLER_SAVED, "rbx", "rbp")),
    *("mov rbx, [rip + detour_handler]", "mov qword ptr [rip + detoured_from], 0"),
    *("mov rbp, rsp", "sub rsp, 2816", "and rsp, -64"),
    *(f"mov qword ptr [rsp + {64 + 512 + 8 * word}], 0" for word in range(8)),  # XSAVE's header
    *(*_WHICH_STATE, "$SAVE [rsp + 64]"),
    *("mov dword ptr [rsp], 0x1f80", "ldmxcsr [rsp]", "cld"),  # the default float mode
    "call rbx",
    *(*_WHICH_STATE, "$RESTORE [rsp + 64]"),
    "mov rsp, rbp",
    *(f"pop {register}" for register in reversed((*_CALLER_SAVED, "rbx", "rbp"))),
    *("popfq", "ret"),
]
_ASSEMBLY = ".text", ".intel_syntax noprefix", *_ATTEMPT, *_DETOUR, ".att_syntax"

_FUNCTIONS = r"""
@thread_key = internal global i32 0
@ticks_per_second = internal global i64 0
; Where an interrupted thread must go back to. Its `detour` clears this, for the next interrupt.
@detoured_from = global i64 0
@detour_handler = global ptr null

declare void @abandon(ptr)
declare i1 @attempt(ptr, ptr)
declare void @detour()

declare i32 @CloseHandle(ptr)
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare ptr @CreateWaitableTimerExW(ptr, ptr, i32, i32)
declare i32 @GetCurrentThreadId()
declare i32 @GetThreadContext(ptr, ptr)
declare ptr @OpenThread(i32, i32, i32)
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
declare i32 @ResumeThread(ptr)
declare i32 @SetThreadContext(ptr, ptr)
declare i32 @SetWaitableTimer(ptr, ptr, i32, ptr, ptr, i32)
declare void @Sleep(i32)
declare i32 @SuspendThread(ptr)
declare i32 @SwitchToThread()
declare i32 @TlsAlloc()
declare ptr @TlsGetValue(i32)
declare i32 @TlsSetValue(i32, ptr)
declare ptr @VirtualAlloc(ptr, i64, i32, i32)
declare i32 @VirtualFree(ptr, i64, i32)
declare i64 @VirtualQuery(ptr, ptr, i64)
declare i32 @WaitForSingleObject(ptr, i32)
declare i32 @WaitOnAddress(ptr, ptr, i64, i32)
declare void @WakeByAddressSingle(ptr)

define i32 @set_up() nounwind {
  call i32 @QueryPerformanceFrequency(ptr @ticks_per_second)
  %key = call i32 @TlsAlloc()
  store i32 %key, ptr @thread_key
  ret i32 (select i1 (icmp eq i32 %key, -1), i32 11, i32 0)  ; EAGAIN
}

; Time.

define internal i64 @now() nounwind {
  %counter = alloca i64
  call i32 @QueryPerformanceCounter(ptr %counter)
  %ticks = load i64, ptr %counter
  %rate = load i64, ptr @ticks_per_second
  %seconds = udiv i64 %ticks, %rate
  %fraction = udiv i64 (mul i64 (sub i64 %ticks, (mul i64 %seconds, %rate)), 1000000000), %rate
  ret i64 (add i64 (mul i64 %seconds, 1000000000), %fraction)
}

; `Sleep` takes up to 16 ms more than it is asked to. Windows 10 has had a finer timer since 2018.
define internal void @sleep_for(i32 %nanoseconds) nounwind {
  %due = alloca i64
  %timer = call ptr @CreateWaitableTimerExW(ptr null, ptr null, i32 2, i32 u0x1F0003)
  if icmp eq ptr %timer, null {
    %milliseconds = udiv i32 (add i32 %nanoseconds, 999999), 1000000
    call void @Sleep(i32 %milliseconds)
    ret void
  }
  %from_now = sdiv i64 (zext i32 %nanoseconds to i64), -100
  store i64 %from_now, ptr %due
  %set = call i32 @SetWaitableTimer(ptr %timer, ptr %due, i32 0, ptr null, ptr null, i32 0)
  if icmp ne i32 %set, 0 {
    call i32 @WaitForSingleObject(ptr %timer, i32 -1)
  }
  call i32 @CloseHandle(ptr %timer)
  ret void
}

define internal void @offer_core() nounwind {
  call i32 @SwitchToThread()
  ret void
}

; Memory. Large pages take a privilege, so `page` is of no use.

define internal ptr @allocate_pages(i64 %size, i64 %page) nounwind {
  ret ptr (call ptr @VirtualAlloc(ptr null, i64 %size, i32 u0x3000, i32 4))  ; to read and write
}

define internal void @free_pages(ptr %memory) nounwind {
  if icmp ne ptr %memory, null {
    call i32 @VirtualFree(ptr %memory, i64 0, i32 u0x8000)
  }
  ret void
}

; Threads.

define internal i64 @start_thread(ptr %function, ptr %argument, i64 %stack_bytes) nounwind {
  %id = alloca i32
  %handle = call ptr @CreateThread(ptr null, i64 %stack_bytes, ptr %function, ptr %argument, \
      i32 u0x10000, ptr %id)  ; the stack is only reserved
  if icmp eq ptr %handle, null {
    ret i64 0
  }
  call i32 @CloseHandle(ptr %handle)
  ret i64 (zext i32 (load i32, ptr %id) to i64)
}

define internal i64 @this_thread() nounwind {
  ret i64 (zext i32 (call i32 @GetCurrentThreadId()) to i64)
}

define internal ptr @thread_value() nounwind {
  ret ptr (call ptr @TlsGetValue(i32 (load i32, ptr @thread_key)))
}

define internal void @set_thread_value(ptr %value) nounwind {
  call i32 @TlsSetValue(i32 (load i32, ptr @thread_key), ptr %value)
  ret void
}

define internal void @prepare_to_sleep(ptr %seat) nounwind {
  ret void
}

define internal void @sleep_until_woken(ptr %seat) nounwind {
  %sleeping = alloca i64
  store i64 1, ptr %sleeping
  store atomic i64 1, ptr %seat->asleep monotonic, align 8
  fence seq_cst
  if icmp eq ptr (load atomic ptr, ptr %seat->mail monotonic, align 8), null {
    call i32 @WaitOnAddress(ptr %seat->asleep, ptr %sleeping, i64 8, i32 -1)
  }
  store atomic i64 0, ptr %seat->asleep monotonic, align 8
  ret void
}

define internal void @wake_sleeper(ptr %seat) nounwind {
  store atomic i64 0, ptr %seat->asleep seq_cst, align 8
  call void @WakeByAddressSingle(ptr %seat->asleep)
  ret void
}

; Interrupting a thread. One that is not in generated code is left alone: the caller tries again.

define internal void @interrupt(i64 %thread, ptr %handler) nounwind {
  %handle = call ptr @OpenThread(i32 u0x1A, i32 0, i32 (trunc i64 %thread to i32))
  if icmp eq ptr %handle, null {
    ret void
  }
  loop {  ; one at a time, which also keeps two threads from suspending each other
    %swap = cmpxchg ptr @detoured_from, i64 0, i64 1 acquire monotonic
    if extractvalue {i64, i1} %swap, 1 {
      break
    }
    call void @offer_core()
  }
  store ptr %handler, ptr @detour_handler
  %suspended = icmp ne i32 (call i32 @SuspendThread(ptr %handle)), -1
  unless call i1 @divert(ptr %handle, i1 %suspended) {
    store atomic i64 0, ptr @detoured_from release, align 8
  }
  if %suspended {
    call i32 @ResumeThread(ptr %handle)
  }
  call i32 @CloseHandle(ptr %handle)
  ret void
}

define internal i1 @divert(ptr %handle, i1 %suspended) nounwind {
  %context = alloca [$CONTEXT_BYTES x i8], align 16
  %region = alloca [6 x i64]
  unless %suspended {
    ret i1 false
  }
  store i64 $CONTROL, ptr %context[$CONTEXT_FLAGS]
  if icmp eq i32 (call i32 @GetThreadContext(ptr %handle, ptr %context)), 0 {
    ret i1 false
  }
  %next = load ptr, ptr %context[$RIP]
  if icmp eq i64 (call i64 @VirtualQuery(ptr %next, ptr %region, i64 48)), 0 {
    ret i1 false
  }
  if icmp ne i32 (load i32, ptr %region[5]), u0x20000 {  ; not private memory, but a library's
    ret i1 false
  }
  store atomic ptr %next, ptr @detoured_from release, align 8
  store ptr @detour, ptr %context[$RIP]
  ret i1 (icmp ne i32 (call i32 @SetThreadContext(ptr %handle, ptr %context)), 0)
}

; Workers take the process's cores, and no OpenMP team is looked for.

define internal void @adopt_affinity() nounwind {
  ret void
}

define internal i64 @count_threads() nounwind {
  ret i64 0
}

define internal i64 @read_clock(i64 %clock) nounwind {
  ret i64 -1
}

define internal i64 @team_note() nounwind {
  ret i64 0
}

define internal void @set_team_note(i64 %note) nounwind {
  ret void
}
"""

TEXT = "".join(f'module asm "{line}"\n' for line in _ASSEMBLY) + _FUNCTIONS
