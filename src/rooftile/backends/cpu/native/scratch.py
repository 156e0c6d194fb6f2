"""Each thread's memory for shared and local arrays.

A worker keeps its own. A caller borrows one from a list, since a signal handler or `sys.stdout` may
launch in the middle of a launch.
"""

CONSTANTS = {"LARGE_SCRATCH": 128 << 10, "HUGE_PAGE": 2 << 20}

TEXT = r"""
@spare_scratch = internal global ptr null
@spares_locked = global i64 0

declare ptr @calloc(i64, i64)

; Whether the scratch memory is, or could be made, large enough for the kernel.
define internal i1 @reserve(ptr %scratch, ptr %kernel) nounwind {
  %needed = load i64, ptr %kernel->scratch_bytes
  %enough = call i1 @grow(ptr %scratch, i64 %needed)
  ret i1 %enough
}

define internal i1 @grow(ptr %scratch, i64 %needed) nounwind {
  %bytes = load i64, ptr %scratch->bytes
  if icmp ule i64 %needed, %bytes {
    ret i1 true
  }
  ; In small pages, a panel's rows collide at random in the second cache, and miss the TLB.
  %large = icmp uge i64 %needed, $LARGE_SCRATCH
  %page = select i1 %large, i64 $HUGE_PAGE, i64 4096
  %spare = sub i64 0, %needed
  %within = sub i64 %page, 1
  %padding = and i64 %spare, %within
  %size = add i64 %needed, %padding
  %memory = call ptr @allocate_pages(i64 %size, i64 %page)
  if icmp eq ptr %memory, null {
    ret i1 false
  }
  %old = load ptr, ptr %scratch->memory
  call void @free_pages(ptr %old)
  store ptr %memory, ptr %scratch->memory
  store i64 %size, ptr %scratch->bytes
  ret i1 true
}

; Null if there is no room.
define internal ptr @borrow_scratch(ptr %kernel) nounwind {
  %scratch = call ptr @take_spare()
  if icmp ne ptr %scratch, null {
    if call i1 @reserve(ptr %scratch, ptr %kernel) {
      ret ptr %scratch
    }
    call void @return_scratch(ptr %scratch)
  }
  ret ptr null
}

define internal ptr @take_spare() nounwind {
  call void @lock_spares()
  %scratch = load ptr, ptr @spare_scratch
  if icmp eq ptr %scratch, null {
    store atomic i64 0, ptr @spares_locked release, align 8
    %new = call ptr @calloc(i64 1, i64 $SCRATCH_BYTES)
    ret ptr %new
  }
  %rest = load ptr, ptr %scratch->next
  store ptr %rest, ptr @spare_scratch
  store atomic i64 0, ptr @spares_locked release, align 8
  ret ptr %scratch
}

define internal void @return_scratch(ptr %scratch) nounwind {
  call void @lock_spares()
  %rest = load ptr, ptr @spare_scratch
  store ptr %rest, ptr %scratch->next
  store ptr %scratch, ptr @spare_scratch
  store atomic i64 0, ptr @spares_locked release, align 8
  ret void
}

define internal void @lock_spares() nounwind {
  loop {
    %was_locked = atomicrmw xchg ptr @spares_locked, i64 1 acquire
    if icmp eq i64 %was_locked, 0 {
      break
    }
    call void @offer_core()
  }
  ret void
}
"""
