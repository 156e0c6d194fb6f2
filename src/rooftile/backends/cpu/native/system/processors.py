"""A processor's own state. The float mode is the rounding, and what happens to denormal numbers."""

X86_CONSTANTS = {
    "PAUSE": "call void @llvm.x86.sse2.pause()",
    "SEE_NEW_CODE": "",
    "LINUX_STATX": 332,
}
X86 = r"""
define internal i64 @float_mode() nounwind {
  %register = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %register)
  %bits = load i32, ptr %register
  %mode = zext i32 %bits to i64
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) nounwind {
  %register = alloca i64
  store i64 %mode, ptr %register
  call void @llvm.x86.sse.ldmxcsr(ptr %register)
  ret void
}
"""

# A core may have fetched instructions from before another one loaded a kernel at their address. No
# barrier for data discards those.
_ISB = "call void @llvm.aarch64.isb(i32 15)"
ARM_CONSTANTS = {"PAUSE": _ISB, "SEE_NEW_CODE": _ISB, "LINUX_STATX": 291}
ARM = r"""
define internal i64 @float_mode() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}
"""
