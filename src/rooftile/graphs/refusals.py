"""The errors for what a graph cannot repeat."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType
from typing import NoReturn

from rooftile.errors import CompileError
from rooftile.ir.messages import Site
from rooftile.language.rewriting.origins import in_library
from rooftile.runtime.settings import current

RETURN_IT = "Return it, or assign it to a slice of an array that the graph was given"


def _is_users(frame: FrameType) -> bool:
    return (
        not in_library(frame.f_globals.get("__name__")) and frame.f_code.co_filename != "<string>"
    )


def here() -> Site:
    """The user's calls that are under way, from the graph's function on."""
    frames, frame = [], sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") != "rooftile.graphs.recording":
        if _is_users(frame):
            frames.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return Site(tuple(frames[::-1] if frame.f_back else frames[:1]))


def raised_at(traceback: TracebackType | None) -> Site:
    frames = []
    while traceback:
        if _is_users(traceback.tb_frame):
            frames.append((traceback.tb_frame.f_code, traceback.tb_lasti))
        traceback = traceback.tb_next
    return Site(tuple(frames))


@contextmanager
def unwatched() -> Iterator[None]:
    """Python code that runs within it is not refused for not having been rewritten."""
    watcher = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watcher)


def refuse_change(container: object) -> NoReturn:
    kind = type(container).__name__
    refuse(f"this changes a {kind} that the body did not make. Return a new one")


class GraphRefusal(CompileError):
    """Its message has the user's lines."""


def refusal(problem: str, site: Site) -> GraphRefusal:
    return GraphRefusal(f"in a graph: {problem}\n{site}".rstrip())


def refuse(problem: str) -> NoReturn:
    """The recording fails even if the function, or NumPy, catches the error."""
    error = refusal(problem, here())
    if recorder := current.recorder:
        recorder.refusal = recorder.refusal or error
    raise error


def refuse_reading(action: str, remedy: str = "") -> NoReturn:
    refuse(
        f"{action} would need an array's elements on the host, and a graph's body does not run at "
        f"each call. {remedy or 'Use a kernel or an op, or do it outside the graph'}"
    )
