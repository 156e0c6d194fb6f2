"""Reads a CSV of problems, as a spreadsheet saves it."""

from __future__ import annotations

import csv
import difflib
import io
import re
from collections.abc import Iterator
from pathlib import Path

from rooftile.errors import Error
from rooftile.fleet.catalogue import OPS
from rooftile.fleet.problems import Problem
from rooftile.ir.types import find_dtype

MAX_FILE_BYTES = 2**24
MAX_PROBLEM_BYTES = 2**36
_MOST_ERRORS = 20

_COMMON = {"op", "dtype", "sizes", "batch"}
_COLUMNS = _COMMON.union(*(op.columns for op in OPS.values()))
_DTYPE_ALIASES = {"fp16": "f16", "half": "f16", "fp32": "f32", "fp64": "f64", "double": "f64"}
_YES, _NO = ("true", "yes", "y", "1", "x"), ("false", "no", "n", "0", "")
# No leading zero: that is what an unquoted 1,024 leaves in the next cell.
_WHOLE = re.compile(r"\+?(?=[1-9])(?P<digits>\d{1,3}([,. '’])\d{3}(\2\d{3})*|\d+)([.,]0+)?")


class _BadCell(Exception):
    pass


def read_problems(path: Path) -> list[Problem]:
    """The file's distinct problems, or an `Error` that names every bad row."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as problem:
        raise Error(f"can't read {path}: {problem.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Error(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    # Every cell that matters is ASCII, so another encoding can only garble titles and notes.
    delimiter, header, rows = _find_table(path, data.decode("utf-8-sig", errors="replace"))
    problems, errors = [], []
    for line, cells in rows:
        if any(cells) and not cells[0].startswith("#") and _names(cells) != header:
            try:
                problems.append(_problem(line, header, cells, delimiter))
            except _BadCell as bad:
                errors.append(f"{path}, line {line}: {bad}")
    if len(errors) > _MOST_ERRORS:
        errors[_MOST_ERRORS:] = [f"and {len(errors) - _MOST_ERRORS} more bad rows"]
    if errors:
        raise Error("\n".join(errors))
    if not problems:
        raise Error(f"{path} has a header, but no problems")
    return list(dict.fromkeys(problems))


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            # An unclosed quote swallows the rows after it, which must not vanish in silence.
            if any(re.search(rf"[\r\n]\W*({'|'.join(OPS)})\W*[,;\t|]", c, re.I) for c in cells):
                raise csv.Error("a quote is not closed")
            yield line, [" ".join(cell.split()) for cell in cells]
            line = reader.line_num + 1
    except csv.Error as problem:
        raise Error(f"{path}, line {line}: {problem}") from None


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[ -]", "_", cell.lower()) for cell in cells]


def _find_table(path: Path, text: str) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The header is the first row that names `op` and `dtype`, which also settles the delimiter."""
    for delimiter in ",;\t|":
        rows = _rows(path, text, delimiter)
        for line, cells in rows:
            if {"op", "dtype"} <= set(header := _names(cells)):
                body, at = list(rows), header.index("op")
                named = {name for _, row in body for name in _names(row[at : at + 1])}
                wanted = _COMMON.union(*(OPS[name].columns for name in named & OPS.keys()))
                _check_header(f"{path}, line {line}", header, wanted)
                return delimiter, header, body
    raise Error(f"{path} has no header row such as op,dtype,m,n,k. Save it as CSV (UTF-8)")


def _check_header(where: str, header: list[str], wanted: set[str]) -> None:
    """Other columns are notes, but ignoring a misspelt one would tune another problem."""
    for name in header:
        if name in _COLUMNS and header.count(name) > 1:
            raise Error(f"{where}: there are two columns named {name}")
        absent = sorted(wanted - set(header))
        if name not in _COLUMNS and (near := difflib.get_close_matches(name, absent, 1, 0.65)):
            raise Error(f"{where}: unknown column {name!r}. Name it {near[0]}, or something unlike")


def _problem(line: int, header: list[str], cells: list[str], delimiter: str) -> Problem:
    if any(cells[len(header) :]):
        raise _BadCell(f"{len(cells)} cells under {len(header)} headings. Is a comma unquoted?")
    row = dict.fromkeys(_COLUMNS, "") | dict(zip(header, cells, strict=False))
    (name,) = _names([row["op"]])
    if (op := OPS.get(name)) is None:
        raise _BadCell(f"op is {row['op']!r}, but must be one of {', '.join(OPS)}")
    for column in sorted(_COLUMNS - _COMMON - op.columns):
        if row[column].lower() not in _NO:
            raise _BadCell(f"{column} is {row[column]!r}, but {name} has none: leave it empty")
    spelt = row["dtype"].lower().rpartition(".")[2]  # torch.float32
    dtype = find_dtype(_DTYPE_ALIASES.get(spelt, spelt))
    if dtype is None or dtype not in op.dtypes:
        known = ", ".join(each.name for each in op.dtypes)
        raise _BadCell(f"dtype is {row['dtype']!r}, but {name} takes {known}")

    if row["sizes"]:
        parts = re.split(r" ?[x×*\ufffd] ?", row["sizes"].lower())  # or × in another encoding
        if len(parts) != len(op.sizes) or any(row[size] for size in op.sizes):
            form, columns = "x".join(op.sizes).upper(), ", ".join(op.sizes)
            raise _BadCell(f"sizes is {row['sizes']!r}: give either {form} there, or {columns}")
        row.update(zip(op.sizes, parts, strict=True))
    sizes = tuple(_size(size, row[size], delimiter) for size in op.sizes)
    batch = _size("batch", row["batch"], delimiter) if row["batch"] else None
    flags = frozenset(flag for flag in op.flags if _flag(flag, row[flag]))
    options = {
        option: _size(option, row[option], delimiter)
        for option, least in op.options.items()
        if row[option] and (least or row[option] != "0")
    }
    numbers = dict(zip(op.sizes, sizes, strict=True)) | options
    for part, whole in op.divides:
        if numbers[whole] % numbers.get(part, 1):
            raise _BadCell(f"{part} is {numbers[part]}, but must divide {whole}, {numbers[whole]}")
    for part, whole in op.at_most:
        if numbers[part] > numbers[whole]:
            raise _BadCell(f"{part} is {numbers[part]}, but {whole} is only {numbers[whole]}")
    problem = Problem(name, dtype, sizes, batch, flags, tuple(options.items()), line)
    if problem.nbytes > MAX_PROBLEM_BYTES:
        raise _BadCell(f"its arrays are over the limit of {MAX_PROBLEM_BYTES >> 30} GiB")
    return problem


def _size(column: str, text: str, delimiter: str) -> int:
    if not text:
        raise _BadCell(f"{column} is missing")
    # Where commas part the cells, a comma within a number can't be a decimal mark.
    if re.fullmatch(r"\d{1,3}[.,]000", text) and not (delimiter == "," and "," in text):
        raise _BadCell(f"{column} is {text!r}, which could be decimals or thousands. Drop the mark")
    if scientific := re.fullmatch(r"(\d)[.,]?(\d*)[eE]\+?(\d\d?)", text):
        lead, rest, power = scientific[1], scientific[2], int(scientific[3])
        # Only where no digit was rounded away: a spreadsheet saves 1024 as 1.02E+03.
        if len(rest) >= power and not rest[power:].strip("0"):
            text = lead + rest[:power]
    match = _WHOLE.fullmatch(text) if len(text) < 30 else None
    if not match:
        raise _BadCell(f"{column} is {text!r}, but must be a whole number from 1 up, in digits")
    return int(re.sub(r"\D", "", match["digits"]))


def _flag(column: str, text: str) -> bool:
    if text.lower() not in (*_YES, *_NO):
        raise _BadCell(f"{column} is {text!r}, but must be yes or no")
    return text.lower() in _YES
