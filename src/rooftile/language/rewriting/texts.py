"""The texts that a function may have been compiled from: files, cells, `-c` and standard input."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import linecache
import os
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any, NamedTuple

_IMPORTED_AT = time.time()


class Text(NamedTuple):
    """`certain` says that Python compiled these very lines. Otherwise that is yet to be checked."""

    filename: str
    lines: list[str]
    certain: bool = False

    def shown_name(self) -> str:
        """A file name under which errors and tracebacks find these lines."""
        name = self.filename
        if linecache.getlines(name) == self.lines or os.path.exists(name):
            return name
        # Every `%%time` cell has the same name, and `linecache` drops no entry that has no date.
        name = f"{name} {zlib.crc32(''.join(self.lines).encode(errors='replace')):08x}"
        linecache.cache[name] = (0, None, self.lines, name)
        return name


def at_definition(function: FunctionType) -> list[Text]:
    """The texts that may be gone or changed by the time that a kernel needs the function."""
    filename = function.__code__.co_filename
    found = _file(filename, function)
    if found.lines:
        return [found]
    return [Text(filename, _cell_lines(cell)) for cell in _running_magics()]


def lasting(function: FunctionType) -> Iterator[Text]:
    """The other places to look, likeliest first."""
    filename = function.__code__.co_filename
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        yield Text(filename, sys.orig_argv[-len(sys.argv)].splitlines(keepends=True))
    if filename == "<stdin>":
        yield Text(filename, _standard_input())
    with contextlib.suppress(OSError, TypeError):  # from 3.13, the prompt keeps what was typed
        yield Text(filename, inspect.findsource(function.__code__)[0])
    # `%autoreload` compiles an edited function alone, under whatever name the old one's file had.
    if isinstance(module_file := function.__globals__.get("__file__"), str):
        yield _file(module_file, function)._replace(certain=False)
    if shell := _shell():
        for cell in reversed(getattr(shell.history_manager, "input_hist_raw", ())):
            if cell.lstrip().startswith("%"):
                yield Text(filename, _cell_lines(_without_magics(cell)))


def _file(filename: str, function: FunctionType) -> Text:
    linecache.checkcache(filename)
    # With globals, `linecache` would answer a made-up name with the text of their module.
    made_up = filename.startswith("<")
    lines = linecache.getlines(filename, None if made_up else function.__globals__)
    try:
        return Text(filename, lines, os.stat(filename).st_mtime <= _IMPORTED_AT)
    except (OSError, ValueError):
        return Text(filename, lines, filename not in ("<string>", "<stdin>"))


def _standard_input() -> list[str]:
    """The program of `python - < file`. From a pipe or a terminal it cannot be read again."""
    try:
        status = os.fstat(0)
        if not stat.S_ISREG(status.st_mode):
            return []
        place = os.lseek(0, 0, os.SEEK_CUR)
        os.lseek(0, 0, os.SEEK_SET)
        data = os.read(0, status.st_size)
        os.lseek(0, place, os.SEEK_SET)
        return importlib.util.decode_source(data).splitlines(keepends=True)
    except (OSError, ValueError, SyntaxError):
        return []


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _running_magics() -> Iterator[str]:
    """The code that `%%time` and its like are running, which they give to no `linecache`."""
    frame: FrameType | None = sys._getframe() if _shell() else None
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith("IPython.core.magics"):
            texts = [value for value in frame.f_locals.values() if isinstance(value, str)]
            yield from (text for text in texts if "def " in text or "lambda" in text)
        frame = frame.f_back


def _without_magics(cell: str) -> str:
    cell = cell.lstrip()
    while cell.startswith("%%"):
        cell = cell.partition("\n")[2].lstrip("\n")
    return cell.partition(" ")[2] if cell.startswith("%") and "\n" not in cell.strip() else cell


def _cell_lines(cell: str) -> list[str]:
    try:
        python: str = _shell().transform_cell(cell)
    except Exception:  # it was only a guess that this text is code
        return []
    return python.splitlines(keepends=True)
