"""OpenMP's threads as a launch's helpers.

After a parallel region, such as one of torch's ops, the threads of the caller's OpenMP team spin
for milliseconds, on the cores that our workers need. So while they spin, they take our workers'
seats as guests, in a parallel region of ours. Once they sleep the workers serve again, since
handing a launch to them costs less, and they need not be waited for.

Only the holder of the pool runs this, apart from `visit` and `sign_in`.
"""

# Times are in nanoseconds.
CONSTANTS = {
    "LOOK": 100_000,  # between looks at whether the team spins, which take two system calls
    "CENSUS": 10_000_000,  # between looks for a team, at least
    # Our own regions keep the team spinning, so after this many in a row it is left to fall asleep.
    "MOST_VISITS": 50_000,
    "REST": 40_000_000,
}

TEXT = r"""
@find_team = external global i8

@openmp = internal global [$OPENMP_BYTES x i8] zeroinitializer, align 8
@next_census = internal global i64 0
; The thread whose team was spinning at the last look, or 0.
@inviter = internal global i64 0
@next_look = internal global i64 0
@visits = internal global i64 0

; Python calls this in a forked child. Its thread still has OpenMP's record of a team that is gone.
define void @forget_team() nounwind {
  store i64 0, ptr @inviter
  call void @set_team_note(i64 0)
  ret void
}

; How many of the seats after the caller's should go to guests.
define internal i64 @available_guests(ptr %job) nounwind {
  %now = load i64, ptr %job->clock
  %me = call i64 @this_thread()
  %due = load i64, ptr @next_look
  if icmp sge i64 %now, %due {
    %spinning = call i1 @team_spins(ptr %job)
    %found = select i1 %spinning, i64 %me, i64 0
    store atomic i64 %found, ptr @inviter monotonic, align 8
    %later = add i64 %now, $LOOK
    store i64 %later, ptr @next_look
  }
  %inviter = load i64, ptr @inviter
  if icmp ne i64 %inviter, %me {
    store i64 0, ptr @visits
    ret i64 0
  }
  %visits = load i64, ptr @visits
  %one_more = add i64 %visits, 1
  store i64 %one_more, ptr @visits
  if icmp sge i64 %one_more, $MOST_VISITS {
    store atomic i64 0, ptr @inviter monotonic, align 8
    %rested = add i64 %now, $REST
    store i64 %rested, ptr @next_look
  }
  %openmp = getelementptr i8, ptr @openmp, i64 0
  %ask = load ptr, ptr %openmp->omp_get_max_threads
  %size = call i32 %ask()
  %wide = sext i32 %size to i64
  %others = sub i64 %wide, 1
  ret i64 %others
}

; Whether the other threads of the caller's team are running. One stands for all.
define internal i1 @team_spins(ptr %job) nounwind {
  %clock = call i64 @team_clock(ptr %job)
  if icmp sge i64 %clock, 0 {
    ret i1 false
  }
  %first = call i64 @read_clock(i64 %clock)
  %second = call i64 @read_clock(i64 %clock)
  if icmp slt i64 %second, 0 {  ; the thread has ended
    call void @set_team_note(i64 0)
    ret i1 false
  }
  %running = icmp ne i64 %first, %second
  ret i1 %running
}

; The processor-time clock of a thread of the caller's team, which is negative. A caller without a
; team notes instead how many threads the process had, and looks again only once that has changed.
define internal i64 @team_clock(ptr %job) nounwind {
  %note = call i64 @team_note()
  %now = load i64, ptr %job->clock
  %due = load i64, ptr @next_census
  %found = icmp slt i64 %note, 0
  %early = icmp slt i64 %now, %due
  if or i1 %found, %early {
    ret i64 %note
  }
  %threads = call i64 @count_threads()
  if icmp ne i64 %threads, %note {
    %state = call i32 @PyGILState_Ensure()
    %result = call ptr (ptr, ptr, ...)
        @PyObject_CallFunction(ptr @find_team, ptr @two_ints, ptr @openmp, ptr @sign_in)
    %clock = call i64 @take_int(ptr %result)
    call void @keep_error(ptr %job)
    call void @PyGILState_Release(i32 %state)
    %has_team = icmp slt i64 %clock, 0
    %new_note = select i1 %has_team, i64 %clock, i64 %threads
    call void @set_team_note(i64 %new_note)
  }
  %ended = call i64 @now()
  %cost = sub i64 %ended, %now
  %in_proportion = mul i64 %cost, 20
  %pause = call i64 @llvm.smax.i64(i64 %in_proportion, i64 $CENSUS)
  %later = add i64 %ended, %pause
  store i64 %later, ptr @next_census
  %current = call i64 @team_note()
  ret i64 %current
}

define internal i64 @number_in_team() nounwind {
  %openmp = getelementptr i8, ptr @openmp, i64 0
  %ask = load ptr, ptr %openmp->omp_get_thread_num
  %number = call i32 %ask()
  %wide = sext i32 %number to i64
  ret i64 %wide
}

; The body of the region by which `find_team` meets the team's second thread.
define internal void @sign_in(ptr %place) nounwind {
  %number = call i64 @number_in_team()
  if icmp eq i64 %number, 1 {
    %thread = call i64 @this_thread()
    store i64 %thread, ptr %place
  }
  ret void
}

; The whole team comes, since OpenMP would end the threads that a smaller region leaves out.
define internal void @invite_guests(ptr %job) nounwind {
  %openmp = getelementptr i8, ptr @openmp, i64 0
  %start = load ptr, ptr %openmp->GOMP_parallel_start
  call void %start(ptr @visit, ptr %job, i32 0)
  ret void
}

define internal void @release_guests() nounwind {
  %openmp = getelementptr i8, ptr @openmp, i64 0
  %end = load ptr, ptr %openmp->GOMP_parallel_end
  call void %end()
  ret void
}

define internal void @visit(ptr %job) nounwind {
  %me = call i64 @number_in_team()
  %team = load i64, ptr %job->team
  %seated = icmp slt i64 %me, %team
  %invited = call i1 @is_guest(ptr %job, i64 %me)
  if and i1 %seated, %invited {
    %seat = call ptr @seat(i64 %me)
    %thread = call i64 @this_thread()
    store i64 %thread, ptr %seat->guest
    %own_mode = call i64 @float_mode()
    call void @answer(ptr %job, i64 %me, ptr %seat->guest_mail)
    call void @set_float_mode(i64 %own_mode)
  }
  ret void
}
"""
