"""What Python asks the operating system, with one module for each system.

Each has the names below. Any other Unix takes Linux's, which make do without `/proc`. The calls
of native code are in `backends/cpu/native/system`.

| Name | Gives |
|---|---|
| `processor()` | The instruction set that this Python runs on, as the system spells it |
| `model()` | The processor's name |
| `cores()` | How many cores a launch should use, before any `quota()` |
| `quota()` | The cores' worth of time that a container allows, or infinity |
| `cache_bytes()` | The sizes of the data caches, nearest first. One may be 0, if unknown |
| `scheduled()` | The seconds that each of our threads has run and waited for a core, or none |
| `free_memory()` | The bytes that this process can still take. Not for a warm call |
| `change_times(paths)` | When each of these files was last written |
| `exit_last(status)` | Makes this the exit status once Python has shut down. False if it cannot |
| `TICK_SECONDS` | The step of `time.process_time` and `time.thread_time` |
"""

import sys

if sys.platform == "win32":
    from rooftile.runtime.system import windows as _this
elif sys.platform == "darwin":
    from rooftile.runtime.system import macos as _this
else:
    from rooftile.runtime.system import linux as _this

processor, model, cache_bytes = _this.processor, _this.model, _this.cache_bytes
cores, quota, free_memory = _this.cores, _this.quota, _this.free_memory
scheduled, change_times, exit_last = _this.scheduled, _this.change_times, _this.exit_last
TICK_SECONDS = _this.TICK_SECONDS
