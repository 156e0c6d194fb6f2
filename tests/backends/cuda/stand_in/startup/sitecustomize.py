"""With this folder on its path, a Python process starts with the stand-in in the driver's place."""

import tests.backends.cuda.stand_in.installed  # noqa: F401
