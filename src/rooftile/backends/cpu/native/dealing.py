"""Who runs which tasks.

The caller starts alone if the launch seems tiny, and recruits workers at once if it doesn't, or as
soon as it turns out not to be. Each thread of a team starts on its own contiguous share, so that a
repeated launch finds its data in that core's cache, and then helps with the others' shares. A
thread takes as many tasks at a time as it has just run in some tens of microseconds.
"""

# Times are in nanoseconds.
CONSTANTS = {
    "TINY": 5_000,  # handing less work than this to a spinning worker gains nothing
    "PATIENCE": 15_000,  # a launch that has run this long is not tiny after all
    "SHORT_CHUNK": 10_000,
    "LONG_CHUNK": 200_000,
    "MAX_CHUNK": 1024,  # tasks; it bounds the wait for Ctrl-C when late tasks are the slow ones
    "POLL": 50_000_000,  # between looks for signals, each of which takes the GIL
    "STREAK": 4,
}

TEXT = r"""
declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)

; How the last launch with these sizes and int arguments went. With none to go by, a few long tasks
; must not run in turn, so it seems long, unless this kernel's new sizes keep turning out tiny.
; Callers share these words with no lock: a lost update only makes a guess worse.
define internal i1 @seems_tiny(ptr %job) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %place = call ptr @history_entry(ptr %job)
  %entry = load atomic i64, ptr %place monotonic, align 8
  %known = call i1 @describes(i64 %entry, ptr %job)
  %was_tiny = trunc i64 %entry to i1
  %streak = load atomic i64, ptr %kernel->streak monotonic, align 8
  %always_tiny = icmp sge i64 %streak, $STREAK
  %tiny = select i1 %known, i1 %was_tiny, i1 %always_tiny
  ret i1 %tiny
}

define internal void @remember(ptr %job, i1 %tiny) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %place = call ptr @history_entry(ptr %job)
  %old = load atomic i64, ptr %place monotonic, align 8
  %known = call i1 @describes(i64 %old, ptr %job)
  %streak = load atomic i64, ptr %kernel->streak monotonic, align 8
  %step = select i1 %known, i64 0, i64 1
  %longer = add i64 %streak, %step
  %new_streak = select i1 %tiny, i64 %longer, i64 0
  store atomic i64 %new_streak, ptr %kernel->streak monotonic, align 8
  %signature = load i64, ptr %job->signature
  %shifted = shl i64 %signature, 1
  %bit = zext i1 %tiny to i64
  %entry = or i64 %shifted, %bit
  store atomic i64 %entry, ptr %place monotonic, align 8
  ret void
}

define internal ptr @history_entry(ptr %job) nounwind {
  %kernel = load ptr, ptr %job->kernel
  %signature = load i64, ptr %job->signature
  %index = lshr i64 %signature, $HISTORY_SHIFT
  %place = getelementptr i64, ptr %kernel->history, i64 %index
  ret ptr %place
}

define internal i1 @describes(i64 %entry, ptr %job) nounwind {
  %signature = load i64, ptr %job->signature
  %shifted = shl i64 %signature, 1
  %difference = xor i64 %entry, %shifted
  %same = icmp ule i64 %difference, 1
  ret i1 %same
}

; The caller's part. Gives whether the launch was tiny.
define internal i1 @lead(ptr %job, ptr %memory, i1 %seems_tiny) nounwind {
entry:
  %tasks = load i64, ptr %job->tasks
  %quarter = lshr i64 %tasks, 2
  %some = call i64 @llvm.smax.i64(i64 %quarter, i64 1)
  %bold = call i64 @llvm.smin.i64(i64 %some, i64 $MAX_CHUNK)
  %first_chunk = select i1 %seems_tiny, i64 %bold, i64 1
  %patience = select i1 %seems_tiny, i64 $PATIENCE, i64 0
  br label %next
next:
  %begin = phi i64 [0, %entry], [%end, %alone]
  %chunk = phi i64 [%first_chunk, %entry], [%paced, %alone]
  %left = sub i64 %tasks, %begin
  %busy = load i64, ptr %job->busy
  %stop = load atomic i32, ptr %job->stop monotonic, align 4
  %going = icmp eq i32 %stop, 0
  %unfinished = icmp sgt i64 %left, 0
  %more = and i1 %going, %unfinished
  br i1 %more, label %consider, label %done
consider:
  %long = icmp sge i64 %busy, %patience
  br i1 %long, label %ask, label %alone
ask:
  %helped = call i1 @recruit(ptr %job, i64 %begin)
  br i1 %helped, label %together, label %alone
alone:
  %count = call i64 @llvm.smin.i64(i64 %chunk, i64 %left)
  %end = add i64 %begin, %count
  %paced = call i64 @run_chunk(ptr %job, i64 0, i64 %begin, i64 %end, ptr %memory)
  br label %next
together:
  %started = call i64 @now()
  call void @work(ptr %job, i64 0, ptr %memory)
  call void @dismiss(ptr %job)
  %ended = call i64 @now()
  %elapsed = sub i64 %ended, %started
  %brief = icmp slt i64 %elapsed, $PATIENCE
  ; Workers' times are mostly cache misses when tasks are tiny, so go by the caller's own pace.
  %own_time = load i64, ptr %job->busy
  %own_tasks = load i64, ptr %job->ran
  %needed = mul i64 %own_time, %tasks
  %allowed = mul i64 %own_tasks, $TINY
  %little = icmp ult i64 %needed, %allowed
  %needless = and i1 %brief, %little
  ret i1 %needless
done:
  %tiny = icmp slt i64 %busy, $TINY
  ret i1 %tiny
}

; Splits the tasks from `begin` on into one share for each seat of the team.
define internal void @split(ptr %job, i64 %begin) nounwind {
entry:
  %team = load i64, ptr %job->team
  %tasks = load i64, ptr %job->tasks
  br label %share
share:
  %index = phi i64 [0, %entry], [%following, %share]
  %start = phi i64 [%begin, %entry], [%end, %share]
  %left = sub i64 %tasks, %start
  %takers = sub i64 %team, %index
  %count = udiv i64 %left, %takers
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

; Runs tasks until no share has any left to take.
define internal void @work(ptr %job, i64 %me, ptr %memory) nounwind {
entry:
  %team = load i64, ptr %job->team
  br label %visit
visit:
  %index = phi i64 [%me, %entry], [%wrapped, %leave]
  %seat = call ptr @seat(i64 %index)
  %limit = load i64, ptr %seat->end
  br label %look
look:
  %chunk = phi i64 [1, %visit], [%paced, %run]
  %next = load atomic i64, ptr %seat->next monotonic, align 8
  %left = sub i64 %limit, %next
  %stop = load atomic i32, ptr %job->stop monotonic, align 4
  %going = icmp eq i32 %stop, 0
  %any = icmp sgt i64 %left, 0
  %more = and i1 %going, %any
  br i1 %more, label %take, label %leave
take:
  %odd = add i64 %left, 1
  %half = lshr i64 %odd, 1
  %count = call i64 @llvm.smin.i64(i64 %chunk, i64 %half)
  %begin = atomicrmw add ptr %seat->next, i64 %count monotonic
  %got = icmp slt i64 %begin, %limit
  br i1 %got, label %run, label %leave
run:
  %wanted = add i64 %begin, %count
  %end = call i64 @llvm.smin.i64(i64 %wanted, i64 %limit)
  %paced = call i64 @run_chunk(ptr %job, i64 %me, i64 %begin, i64 %end, ptr %memory)
  br label %look
leave:
  %following = add i64 %index, 1
  %last = icmp eq i64 %following, %team
  %wrapped = select i1 %last, i64 0, i64 %following
  %round = icmp eq i64 %wrapped, %me
  br i1 %round, label %done, label %visit
done:
  ret void
}

; Runs tasks [begin, end), and gives how many to take next.
define internal i64 @run_chunk(ptr %job, i64 %me, i64 %begin, i64 %end, ptr %memory) nounwind {
  %started = call i64 @now()
  call void @run_tasks(ptr %job, i64 %me, i64 %begin, i64 %end, ptr %memory)
  %ended = call i64 @now()
  %elapsed = sub i64 %ended, %started
  %count = sub i64 %end, %begin
  %is_caller = icmp eq i64 %me, 0
  br i1 %is_caller, label %account, label %pace
account:
  %busy = load i64, ptr %job->busy
  %busier = add i64 %busy, %elapsed
  store i64 %busier, ptr %job->busy
  %ran = load i64, ptr %job->ran
  %total = add i64 %ran, %count
  store i64 %total, ptr %job->ran
  call void @poll(ptr %job, i64 %ended)
  br label %pace
pace:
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
