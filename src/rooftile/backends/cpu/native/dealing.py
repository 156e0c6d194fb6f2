"""Who runs which tasks.

A kernel remembers how long its recent launches took. The caller starts alone if this one should be
brief, and recruits helpers at once if it shouldn't, or as soon as it turns out not to be. Each
thread of a team starts on its own contiguous share, so that a repeated launch finds its data in
that core's cache, and then helps with the others' shares. A thread takes as many tasks at a time as
run in some tens of microseconds.
"""

# Times are in nanoseconds. A launch's duration is what one thread would take.
CONSTANTS = {
    "TINY": 3_000,  # handing less work than this to a spinning worker gains nothing
    "BRIEF": 40_000,  # and a sleeping one would come too late for less than this
    "PATIENCE": 15_000,  # a launch that has overrun by this much is not brief after all
    "GRAIN": 2_000,  # dividing less work than this costs more than it evens out
    "SHORT_CHUNK": 10_000,
    "LONG_CHUNK": 200_000,
    "MAX_CHUNK": 1024,  # tasks; it bounds the wait for Ctrl-C when late tasks are the slow ones
    "POLL": 50_000_000,  # between looks for signals, each of which takes the GIL
    "STREAK": 4,
    "UNKNOWN": 2**24 - 1,  # the longest duration that fits in the low bits of a history's entry
}

TEXT = r"""
declare i64 @llvm.abs.i64(i64, i1)
declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)

; Runs all of a launch. It needs no GIL, and a job that has not stopped may be used again.
define internal void @run_job(ptr %job, ptr %memory) nounwind {
  if call i1 @open_job(ptr %job) {
    call void @deal(ptr %job, ptr %memory)
  }
  call void @close_job(ptr %job)
  ret void
}

define internal void @deal(ptr %job, ptr %memory) nounwind {
  %tasks = load i64, ptr %job->tasks
  if icmp sgt i64 %tasks, 1 {
    %expected = call i64 @recall(ptr %job)
    %duration = call i64 @lead(ptr %job, ptr %memory, i64 %expected)
    call void @remember(ptr %job, i64 %duration)
  }
  if icmp eq i64 %tasks, 1 {
    call void @run_tasks(ptr %job, i64 0, i64 0, i64 1, ptr %memory)
    %kernel = load ptr, ptr %job->kernel
    if load i1, ptr %kernel->may_run_long {
      %now = call i64 @now()
      call void @poll(ptr %job, i64 %now)
    }
  }
  ret void
}

; The duration of the last launch with this signature. With none to go by, a few long tasks must not
; run in turn, so it is taken to be long, unless this kernel's new sizes keep turning out tiny.
; Callers share these words with no lock: a lost update only makes a guess worse.
define internal i64 @recall(ptr %job) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %label = call i64 @history_label(ptr %job)
  %index = lshr i64 %label, $HISTORY_SHIFT
  %place = getelementptr i64, ptr %kernel->history, i64 %index
  %entry = load atomic i64, ptr %place monotonic, align 8
  %duration = xor i64 %entry, %label
  if icmp ule i64 %duration, $UNKNOWN {
    ret i64 %duration
  }
  %streak = load atomic i64, ptr %kernel->streak monotonic, align 8
  %always_tiny = icmp sge i64 %streak, $STREAK
  %guess = select i1 %always_tiny, i64 $GRAIN, i64 $UNKNOWN
  ret i64 %guess
}

; It writes only what has changed, since workers read the kernel's record.
define internal void @remember(ptr %job, i64 %measured) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %label = call i64 @history_label(ptr %job)
  %index = lshr i64 %label, $HISTORY_SHIFT
  %place = getelementptr i64, ptr %kernel->history, i64 %index
  %old_entry = load atomic i64, ptr %place monotonic, align 8
  %old = xor i64 %old_entry, %label
  %known = icmp ule i64 %old, $UNKNOWN
  %duration = call i64 @llvm.smin.i64(i64 %measured, i64 $UNKNOWN)
  %tiny = icmp slt i64 %duration, $TINY
  %streak = load atomic i64, ptr %kernel->streak monotonic, align 8
  %step = select i1 %known, i64 0, i64 1
  %longer = add i64 %streak, %step
  %new_streak = select i1 %tiny, i64 %longer, i64 0
  if icmp ne i64 %new_streak, %streak {
    store atomic i64 %new_streak, ptr %kernel->streak monotonic, align 8
  }
  if %known {
    %change = sub i64 %duration, %old
    %size = call i64 @llvm.abs.i64(i64 %change, i1 false)
    %noise = lshr i64 %old, 3
    if icmp sle i64 %size, %noise {
      ret void
    }
  }
  %entry = or i64 %label, %duration
  store atomic i64 %entry, ptr %place monotonic, align 8
  ret void
}

; The high bits of this launch's entry in the history. The highest say where that is.
define internal i64 @history_label(ptr %job) nounwind {
  %signature = load i64, ptr %job->signature
  %tasks = load i64, ptr %job->tasks
  %both = add i64 %signature, %tasks
  %mixed = mul i64 %both, -7046029254386353131
  %filled = or i64 %mixed, $UNKNOWN
  %label = xor i64 %filled, $UNKNOWN
  ret i64 %label
}

; How many tasks should run in `time`, from 1 to a chunk's most.
define internal i64 @tasks_in(ptr %job, i64 %time, i64 %expected) nounwind {
  if icmp eq i64 %expected, $UNKNOWN {
    ret i64 1
  }
  %tasks = load i64, ptr %job->tasks
  %bounded = call i64 @llvm.smin.i64(i64 %tasks, i64 $UNKNOWN)
  %product = mul i64 %bounded, %time
  %divisor = or i64 %expected, 1
  %count = udiv i64 %product, %divisor
  %some = call i64 @llvm.smax.i64(i64 %count, i64 1)
  %chunk = call i64 @llvm.smin.i64(i64 %some, i64 $MAX_CHUNK)
  ret i64 %chunk
}

; The caller's part. Gives the launch's duration.
define internal i64 @lead(ptr %job, ptr %memory, i64 %expected) nounwind {
  %chunk = alloca i64
  %tasks = load i64, ptr %job->tasks
  %clock = getelementptr i8, ptr %job->clock, i64 0
  %started = call i64 @now()
  store i64 %started, ptr %clock
  store i64 0, ptr %job->busy
  store i64 0, ptr %job->ran
  %patience = call i64 @patience(i64 %expected, i64 %started)
  %first = call i64 @first_chunk(ptr %job, i64 %expected)
  store i64 %first, ptr %chunk
  loop {
    %begin = load i64, ptr %job->ran
    %busy = load i64, ptr %job->busy
    %left = sub i64 %tasks, %begin
    %stop = load atomic i32, ptr %job->stop monotonic, align 4
    %stopped = icmp ne i32 %stop, 0
    %finished = icmp eq i64 %left, 0
    if or i1 %stopped, %finished {
      ret i64 %busy
    }
    if icmp sge i64 %busy, %patience {
      %as_expected = icmp eq i64 %begin, 0
      %guess = select i1 %as_expected, i64 %expected, i64 $UNKNOWN
      if call i1 @recruit(ptr %job, i64 %begin, i64 %guess) {
        break
      }
    }
    %wanted = load i64, ptr %chunk
    %count = call i64 @llvm.smin.i64(i64 %wanted, i64 %left)
    %end = add i64 %begin, %count
    %paced = call i64 @run_chunk(ptr %job, i64 0, i64 %begin, i64 %end, ptr %memory, ptr %clock)
    store i64 %paced, ptr %chunk
  }
  %duration = call i64 @lead_team(ptr %job, ptr %memory)
  ret i64 %duration
}

; How long the caller works alone before it asks for help.
define internal i64 @patience(i64 %expected, i64 %now) nounwind {
  %allowed = add i64 %expected, $PATIENCE
  if icmp slt i64 %expected, $TINY {
    ret i64 %allowed
  }
  %lately = call i1 @note_demand(i64 %now)
  %long = icmp sge i64 %expected, $BRIEF
  %worthwhile = or i1 %lately, %long
  %patience = select i1 %worthwhile, i64 0, i64 %allowed
  ret i64 %patience
}

; What a caller that works alone takes first. The time that a task takes may depend on data, so it
; runs a quarter at most, and can then still get help.
define internal i64 @first_chunk(ptr %job, i64 %expected) nounwind {
  %chunk = call i64 @tasks_in(ptr %job, i64 $BRIEF, i64 %expected)
  %tasks = load i64, ptr %job->tasks
  %rounded = add i64 %tasks, 3
  %quarter = lshr i64 %rounded, 2
  %careful = call i64 @llvm.smin.i64(i64 %chunk, i64 %quarter)
  ret i64 %careful
}

; The rest of the caller's part, once it has helpers. Gives the launch's duration.
define internal i64 @lead_team(ptr %job, ptr %memory) nounwind {
  %started = call i64 @now()
  store i64 %started, ptr %job->clock
  call void @work(ptr %job, i64 0, ptr %memory, ptr %job->clock)
  call void @dismiss(ptr %job)
  %ended = load i64, ptr %job->clock
  call i1 @note_demand(i64 %ended)
  ; Helpers' times are mostly cache misses when tasks are tiny, so go by the caller's own pace,
  %busy = load i64, ptr %job->busy
  %ran = load i64, ptr %job->ran
  %tasks = load i64, ptr %job->tasks
  %some = call i64 @llvm.smax.i64(i64 %ran, i64 1)
  %bounded_busy = call i64 @llvm.smin.i64(i64 %busy, i64 $UNKNOWN)
  %bounded_tasks = call i64 @llvm.smin.i64(i64 %tasks, i64 $UNKNOWN)
  %product = mul i64 %bounded_busy, %bounded_tasks
  %by_pace = udiv i64 %product, %some
  ; unless theirs were the long ones.
  %elapsed = sub i64 %ended, %started
  %brief = icmp slt i64 %elapsed, $PATIENCE
  %least = select i1 %brief, i64 0, i64 %elapsed
  %duration = call i64 @llvm.smax.i64(i64 %by_pace, i64 %least)
  ret i64 %duration
}

; Splits the tasks from `begin` on into one share for each seat of the team.
define internal void @split(ptr %job, i64 %begin, i64 %expected) nounwind {
entry:
  %grain = call i64 @tasks_in(ptr %job, i64 $GRAIN, i64 %expected)
  store i64 %grain, ptr %job->grain
  %first_chunk = call i64 @tasks_in(ptr %job, i64 $SHORT_CHUNK, i64 %expected)
  store i64 %first_chunk, ptr %job->first_chunk
  %team = load i64, ptr %job->team
  %tasks = load i64, ptr %job->tasks
  br label %share
share:
  %index = phi i64 [0, %entry], [%following, %share]
  %start = phi i64 [%begin, %entry], [%end, %share]
  %left = sub i64 %tasks, %start
  %takers = sub i64 %team, %index
  %lacking = sub i64 %takers, 1
  %rounded = add i64 %left, %lacking  ; up, since the first seats start first
  %count = udiv i64 %rounded, %takers
  %end = add i64 %start, %count
  %seat = call ptr @seat(i64 %index)
  store atomic i64 %start, ptr %seat->next monotonic, align 8
  store i64 %end, ptr %seat->end
  %following = add i64 %index, 1
  %more = icmp slt i64 %following, %team
  br i1 %more, label %share, label %done
done:
  ret void
}

; Runs tasks until no share has any left to take. `clock` holds this thread's last look at the time.
define internal void @work(ptr %job, i64 %me, ptr %memory, ptr %clock) nounwind {
  %visited = alloca i64
  store i64 %me, ptr %visited
  %team = load i64, ptr %job->team
  loop {
    %index = load i64, ptr %visited
    %seat = call ptr @seat(i64 %index)
    call void @work_on_share(ptr %job, i64 %me, ptr %seat, ptr %memory, ptr %clock)
    %following = add i64 %index, 1
    %last = icmp eq i64 %following, %team
    %wrapped = select i1 %last, i64 0, i64 %following
    if icmp eq i64 %wrapped, %me {
      break
    }
    store i64 %wrapped, ptr %visited
  }
  ret void
}

; Takes at most half of what is left, down to the grain, so that the threads end together.
define internal void @work_on_share(
    ptr %job, i64 %me, ptr %seat, ptr %memory, ptr %clock) nounwind {
  %chunk = alloca i64
  %first = load i64, ptr %job->first_chunk
  store i64 %first, ptr %chunk
  %grain = load i64, ptr %job->grain
  %limit = load i64, ptr %seat->end
  loop {
    %next = load atomic i64, ptr %seat->next monotonic, align 8
    %left = sub i64 %limit, %next
    %stop = load atomic i32, ptr %job->stop monotonic, align 4
    %stopped = icmp ne i32 %stop, 0
    %empty = icmp sle i64 %left, 0
    if or i1 %stopped, %empty {
      break
    }
    %odd = add i64 %left, 1
    %half = lshr i64 %odd, 1
    %divisible = icmp sgt i64 %half, %grain
    %fair = select i1 %divisible, i64 %half, i64 %left
    %wanted = load i64, ptr %chunk
    %count = call i64 @llvm.smin.i64(i64 %wanted, i64 %fair)
    %begin = atomicrmw add ptr %seat->next, i64 %count monotonic
    if icmp sge i64 %begin, %limit {
      break
    }
    %past = add i64 %begin, %count
    %end = call i64 @llvm.smin.i64(i64 %past, i64 %limit)
    %paced = call i64 @run_chunk(ptr %job, i64 %me, i64 %begin, i64 %end, ptr %memory, ptr %clock)
    store i64 %paced, ptr %chunk
  }
  ret void
}

; Runs tasks [begin, end), and gives how many to take next.
define internal i64 @run_chunk(
    ptr %job, i64 %me, i64 %begin, i64 %end, ptr %memory, ptr %clock) nounwind {
  %started = load i64, ptr %clock
  call void @run_tasks(ptr %job, i64 %me, i64 %begin, i64 %end, ptr %memory)
  %ended = call i64 @now()
  store i64 %ended, ptr %clock
  %elapsed = sub i64 %ended, %started
  %count = sub i64 %end, %begin
  if icmp eq i64 %me, 0 {
    %busy = load i64, ptr %job->busy
    %busier = add i64 %busy, %elapsed
    store i64 %busier, ptr %job->busy
    %ran = load i64, ptr %job->ran
    %total = add i64 %ran, %count
    store i64 %total, ptr %job->ran
    call void @poll(ptr %job, i64 %ended)
  }
  %fourfold = shl i64 %count, 2
  %grown = call i64 @llvm.smin.i64(i64 %fourfold, i64 $MAX_CHUNK)
  %short = icmp slt i64 %elapsed, $SHORT_CHUNK
  %long = icmp sgt i64 %elapsed, $LONG_CHUNK
  %kept = select i1 %long, i64 1, i64 %count
  %chunk = select i1 %short, i64 %grown, i64 %kept
  ret i64 %chunk
}

; Now and then, the caller lets Python handle signals, which it does on the main thread alone, and
; interrupts the workers if the job has stopped.
define internal void @poll(ptr %job, i64 %now) nounwind {
  %last = load i64, ptr %job->polled_at
  %since = sub i64 %now, %last
  if icmp slt i64 %since, $POLL {
    ret void
  }
  store i64 %now, ptr %job->polled_at
  if icmp eq i64 %last, 0 {  ; the launch has only begun
    ret void
  }
  if load i1, ptr %job->on_main_thread {
    call void @check_signals(ptr %job)
  }
  %stop = load atomic i32, ptr %job->stop monotonic, align 4
  if icmp ne i32 %stop, 0 {
    call void @interrupt_workers(ptr %job)
  }
  ret void
}
"""
