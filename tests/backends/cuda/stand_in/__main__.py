"""Runs Python on the stand-in, and so too every process that it starts:

python -m tests.backends.cuda.stand_in -m pytest tests/conformance -k cuda:0

After `--idle`, the driver calls that launch lists make do nothing. That leaves the host's time:

python -m tests.backends.cuda.stand_in --idle -m rooftile bench gpu --only host
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PATH = HERE / "startup", HERE.parents[3], os.environ.get("PYTHONPATH")

idle = sys.argv[1:2] == ["--idle"]

with tempfile.TemporaryDirectory(prefix="rooftile-stand-in-") as folder:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, PATH))),
        "PYTEST_PLUGINS": "tests.backends.cuda.stand_in.plugin",
        "STAND_IN_FOLDER": folder,
        "STAND_IN_IDLE": "1" * idle,
    }
    sys.exit(subprocess.call([sys.executable, *sys.argv[1 + idle :]], env=environment))
