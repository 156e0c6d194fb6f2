"""Runs Python on the stand-in, and so too every process that it starts:

python -m tests.backends.cuda.stand_in -m pytest tests/conformance -k cuda:0
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PATH = HERE / "startup", HERE.parents[3], os.environ.get("PYTHONPATH")

with tempfile.TemporaryDirectory(prefix="rooftile-stand-in-") as folder:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, PATH))),
        "PYTEST_PLUGINS": "tests.backends.cuda.stand_in.plugin",
        "STAND_IN_FOLDER": folder,
    }
    sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], env=environment))
