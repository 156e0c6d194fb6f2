"""The simulator: runs the IR as it is, by a GPU's rules, and reports what a GPU would get wrong.

`launch` deals cubes into batches, `control` flattens the program into steps, `groups` schedules the
planes that run them, and `handlers` is the table of what each op does.
"""

from rooftile.backends.sim.device import find_devices, open_device, open_target

__all__ = ["find_devices", "open_device", "open_target"]
