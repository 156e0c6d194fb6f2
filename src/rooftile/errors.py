"""The errors that Rooftile raises. A bug in Rooftile itself is an `InternalError` instead."""


class Error(Exception):
    """The base of every error that a user's program or machine can cause."""


class CompileError(Error):
    """Python that a kernel cannot run with its usual meaning."""


class LaunchError(Error, ValueError):
    """A bad argument or launch geometry. Nothing has run."""


class KernelError(Error):
    """A fault while a kernel ran."""


class KernelIndexError(KernelError, IndexError):
    """An out-of-range access, which touched nothing."""


class KernelAssertionError(KernelError, AssertionError):
    """A failed `assert` in a kernel."""


class DeviceError(Error):
    """A device is missing, unusable or out of memory."""


class TuneError(Error):
    """Tuning has no winner to give."""


class InvalidConfig(Error, ValueError):
    """A config cannot run on this problem or device. The tuner skips it."""


class InternalError(Exception):
    """Rooftile broke one of its own rules."""
