"""A stint is one call of a kernel's code by one thread. One that runs too long is interrupted.

Testing a flag in every loop would slow the tightest ones. Instead, a watcher thread notices that
the main thread has been in one stint for a while, and interrupts it. A kernel's code holds no lock
and owns nothing, so at any instruction of it the thread may run Python's signal handlers, and then
go on, or leave for good. A caller interrupts the workers of a stopped job in the same way.
"""

CONSTANTS = {
    "TICK": 100_000_000,  # nanoseconds between the watcher's looks
    "IDLE_TICKS": 20,  # after which it ends
    "WATCHER_STACK_BYTES": 1 << 20,  # it must also hold other libraries' thread-local data
    "NO_WATCHER": 0,
    "OUTSIDE": 1,
    "INSIDE": 2,
}

TEXT = r"""
@main_place = global i64 $NO_WATCHER  ; whether the main thread is inside a kernel's code
@main_entries = internal global i64 0  ; and how often it has gone in

define internal void @run_tasks(ptr %job, i64 %me, i64 %begin, i64 %end, ptr %memory) nounwind {
  %stint = alloca [$STINT_BYTES x i8], align 16
  %kernel = load ptr, ptr %job->kernel
  %may_run_long = load i64, ptr %kernel->may_run_long
  if icmp eq i64 %may_run_long, 0 {
    %run = load ptr, ptr %kernel->run
    %args = load ptr, ptr %job->args
    call i32 %run(ptr %args, i64 %begin, i64 %end, ptr %memory, ptr %job)
    ret void
  }
  store ptr %job, ptr %stint->job
  store i64 %begin, ptr %stint->begin
  store i64 %end, ptr %stint->end
  store ptr %memory, ptr %stint->memory
  store i1 false, ptr %stint->on_main_thread
  if icmp eq i64 %me, 0 {
    %is_main = load i1, ptr %job->on_main_thread
    store i1 %is_main, ptr %stint->on_main_thread
  }
  unless call i1 @attempt(ptr @run_stint, ptr %stint) {
    %mode = load i64, ptr %job->float_mode  ; a handler starts in the default mode
    call void @set_float_mode(i64 %mode)
  }
  ret void
}

define internal void @run_stint(ptr %stint) nounwind {
  %job = load ptr, ptr %stint->job
  %kernel = load ptr, ptr %job->kernel
  %run = load ptr, ptr %kernel->run
  %args = load ptr, ptr %job->args
  %begin = load i64, ptr %stint->begin
  %end = load i64, ptr %stint->end
  %memory = load ptr, ptr %stint->memory
  call void @enter_stint(ptr %stint)
  call i32 %run(ptr %args, i64 %begin, i64 %end, ptr %memory, ptr %job)
  call ptr @leave_stint()
  ret void
}

; From here on, this thread may be interrupted.
define internal void @enter_stint(ptr %stint) nounwind {
  if load i1, ptr %stint->on_main_thread {
    %entries = load atomic i64, ptr @main_entries monotonic, align 8
    %one_more = add i64 %entries, 1
    store atomic i64 %one_more, ptr @main_entries monotonic, align 8
    %place = atomicrmw xchg ptr @main_place, i64 $INSIDE monotonic
    if icmp eq i64 %place, $NO_WATCHER {
      call i64 @start_thread(ptr @watch, ptr null, i64 $WATCHER_STACK_BYTES)
    }
  }
  call void @set_thread_value(ptr %stint)
  ret void
}

; Gives the stint that this thread was in, or null.
define internal ptr @leave_stint() nounwind {
  %stint = call ptr @thread_value()
  if icmp ne ptr %stint, null {
    call void @set_thread_value(ptr null)
    if load i1, ptr %stint->on_main_thread {
      store atomic i64 $OUTSIDE, ptr @main_place monotonic, align 8
    }
  }
  ret ptr %stint
}

; Goes back into a stint that was left for a while. If its job has stopped, this does not return.
define internal void @resume_stint(ptr %stint) nounwind {
  %job = load ptr, ptr %stint->job
  %stop = load atomic i32, ptr %job->stop monotonic, align 4
  if icmp ne i32 %stop, 0 {
    call void @abandon(ptr %stint)
  }
  call void @enter_stint(ptr %stint)
  ret void
}

define internal void @on_interrupt(i32 %signal) nounwind {
  %stint = call ptr @leave_stint()
  if icmp eq ptr %stint, null {
    ret void
  }
  %job = load ptr, ptr %stint->job
  if load i1, ptr %stint->on_main_thread {
    call void @check_signals(ptr %job)
  }
  call void @resume_stint(ptr %stint)
  ret void
}

; The watcher's life.
define internal ptr @watch(ptr %unused) nounwind {
  %idle = alloca i64
  store i64 0, ptr %idle
  loop {
    %before = load atomic i64, ptr @main_entries monotonic, align 8
    call void @sleep_for(i32 $TICK)
    %after = load atomic i64, ptr @main_entries monotonic, align 8
    %same = icmp eq i64 %before, %after
    %place = load atomic i64, ptr @main_place monotonic, align 8
    %inside = icmp eq i64 %place, $INSIDE
    if and i1 %same, %inside {
      %main = load i64, ptr @main_thread
      call void @interrupt(i64 %main, ptr @on_interrupt)
    }
    %earlier = load i64, ptr %idle
    %longer = add i64 %earlier, 1
    %ticks = select i1 %same, i64 %longer, i64 0
    store i64 %ticks, ptr %idle
    if icmp sge i64 %ticks, $IDLE_TICKS {
      %swap = cmpxchg ptr @main_place, i64 $OUTSIDE, i64 $NO_WATCHER monotonic monotonic
      if extractvalue {i64, i1} %swap, 1 {
        break
      }
    }
  }
  ret ptr null
}
"""
