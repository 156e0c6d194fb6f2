"""Launch lists: Python decides what a call does once, and native code repeats it.

| Module | Job |
|---|---|
| `description` | a call's arguments as words |
| `reading` | the stand-ins for them |
| `recorder` | runs a function on stand-ins, and notes what it allocates and launches |
| `actions` | those notes |
| `planning` | where each temporary lies |
| `assembly` | a recording as a list |
| `countdown` | makes lists expire for a while, so that the tuner gets a turn |
| `table` | the lists that one function keeps, and its way in |

The interpreter is native code of the CPU's back end. It serves every device: the CPU and CUDA
add native steps of their own, and it calls Python to launch on the others.
"""
