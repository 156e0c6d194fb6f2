"""Runs the command as a user does: a new process has compiled nothing."""

import json
import os
import shutil
import subprocess
import sys

COMMAND = (sys.executable, "-m", "rooftile")
# Other tests' load comes and goes, and a key that was tuned under it is tuned again when it goes.
STEADY_LOAD = (
    "import rooftile.tune.search.load; rooftile.tune.search.load.is_quiet = lambda: False\n"
)
UNDER_STEADY_LOAD = (
    *(sys.executable, "-c"),
    STEADY_LOAD + "import runpy; runpy.run_module('rooftile', run_name='__main__')",
)
PROBLEMS = (
    "op,dtype,m,n,k,batch,transpose_b\n"
    "matmul,f32,24,32,16,,\n"
    "matmul,f32,23,31,15,,\n"
    "matmul,f64,1,40,8,2,yes\n"
)
_SERVE = """
import json, numpy as np
from rooftile import ops
from rooftile.runtime.observe import counters
for a, b in [
    (np.ones((24, 16), "f4"), np.ones((16, 32), "f4")),
    (np.ones((23, 15), "f4"), np.ones((15, 31), "f4")),
    (np.ones((2, 1, 8)), np.ones((2, 40, 8)).mT),
]:
    assert (ops.matmul(a, b) == a.shape[-1]).all()
print(json.dumps([counters["compiled"], counters["measured"]]))
"""


def rooftile(*args, command=COMMAND):
    return subprocess.run([*command, *map(str, args)], capture_output=True, text=True, timeout=600)


def serve_frozen(store, folder, **env):
    """Run PROBLEMS from a read-only copy of `store`, where any warning is an error."""
    shutil.copytree(store, folder)
    (folder / "store.sqlite").chmod(0o444)
    folder.chmod(0o555)
    env |= {"ROOFTILE_CACHE_DIR": str(folder), "ROOFTILE_TUNE_EFFORT": "frozen"}
    command = [sys.executable, "-W", "error", "-c", _SERVE]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


def assert_serves_with_no_work(store, folder):
    served = serve_frozen(store, folder)
    assert served.returncode == 0, served.stderr
    assert json.loads(served.stdout) == [0, 0]
