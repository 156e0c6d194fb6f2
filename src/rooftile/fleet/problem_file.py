"""Reads a CSV of problems, as a spreadsheet saves it."""

from __future__ import annotations

import csv
import difflib
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import charset_normalizer

from rooftile.errors import Error
from rooftile.fleet.catalogue import OPS
from rooftile.fleet.problems import Problem
from rooftile.ir.types import DType, find_dtype

MAX_FILE_BYTES = 2**24
MAX_PROBLEM_BYTES = 2**36
_MOST_ERRORS = 20

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_COMMON = {"op", "dtype", "sizes", "batch"}
_COLUMNS = _COMMON.union(*(op.columns for op in OPS.values()))
_COLUMN_ALIASES = {
    "pad": "padding",
    "batch_size": "batch",
    "is_causal": "causal",
    "kernel_size": "taps",
    "nhwc": "channels_last",
}
_DTYPE_ALIASES = {"fp16": "f16", "half": "f16", "fp32": "f32", "fp64": "f64", "double": "f64"}
_YES, _NO = ("true", "yes", "y", "1", "x"), ("false", "no", "n", "0", "")
# No leading zero: that is what an unquoted 1,024 leaves in the next cell.
_WHOLE = re.compile(r"\+?(?=[1-9])(?P<digits>\d{1,3}([,. '’])\d{3}(\2\d{3})*|\d+)([.,]0+)?")


Row = tuple[int, list[str]]  # the line that it starts on, and its cells


class _BadCell(Exception):
    pass


def read_problems(path: Path, note: Callable[[str], None] = lambda text: None) -> list[Problem]:
    """The file's distinct problems, or an `Error` that names every bad row.

    `note` is told of each row and column that holds something and is not used.
    """
    delimiter, above, (at, headings), body = _find_table(path, _text(path))
    header = _names(headings)
    for line, cells in above:
        if not cells[0].startswith("#") and _names_a_problem(cells):
            raise Error(f"{path}, line {line}: this row is above the header. Move it below")
        note(f"{path}, line {line}: skipped, as it is above the header")
    rows = []
    for line, cells in body:
        if _is_comment(header, cells):
            note(f"{path}, line {line}: skipped, as it starts with #")
        elif _names(cells) != header:
            rows.append((line, cells))
    _check_header(f"{path}, line {at}", headings, [cells for _, cells in rows], note)

    problems: dict[Problem, int] = {}
    errors = []
    for line, cells in rows:
        try:
            first = problems.setdefault(_problem(line, header, cells, delimiter), line)
        except _BadCell as bad:
            errors.append(f"{path}, line {line}: {bad}")
        else:
            if first != line:
                note(f"{path}, line {line}: skipped, as it repeats line {first}")
    if len(errors) > _MOST_ERRORS:
        errors[_MOST_ERRORS:] = [f"and {len(errors) - _MOST_ERRORS} more bad rows"]
    if errors:
        raise Error("\n".join(errors))
    if not problems:
        raise Error(f"{path} has a header, but no problems")
    return list(problems)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as problem:
        raise Error(f"can't read {path}: {problem.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Error(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it")
    if not data:
        return ""
    # Readings are judged as prose, which a table is not: keep them all, and prefer a valid UTF-8.
    found = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0)
    text = max(found, key=lambda x: x.encoding == "utf_8" and x.multi_byte_usage > 0, default=None)
    if text is None:
        raise Error(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save it as CSV (UTF-8)")
    return str(text)


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Each row that is not empty."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            # An unclosed quote swallows the rows after it, which must not vanish in silence.
            if any(re.search(rf"[\r\n]\W*({'|'.join(OPS)})\W*[,;\t|]", c, re.I) for c in cells):
                raise csv.Error("a quote is not closed")
            if any(cells := [" ".join(cell.split()) for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as problem:
        raise Error(f"{path}, line {line}: {problem}") from None


def _names(cells: list[str]) -> list[str]:
    names = (re.sub(r"[ -]", "_", cell.lower()) for cell in cells)
    return [_COLUMN_ALIASES.get(name, name) for name in names]


def _dtype(cell: str) -> DType | None:
    spelt = cell.lower().rpartition(".")[2]  # torch.float32
    return find_dtype(_DTYPE_ALIASES.get(spelt, spelt))


def _names_a_problem(cells: list[str]) -> bool:
    return any(name in OPS for name in _names(cells)) and any(map(_dtype, cells))


def _is_comment(header: list[str], cells: list[str]) -> bool:
    """A # in a column of notes, as in a row numbered #1, does not hide a problem."""
    if not cells[0].startswith("#"):
        return False
    row = dict(zip(header, cells, strict=False))
    meant = _names([row.get("op", "")])[0] in OPS or _dtype(row.get("dtype", ""))
    return header[0] in _COLUMNS or not meant


def _find_table(path: Path, text: str) -> tuple[str, list[Row], Row, list[Row]]:
    """The delimiter, the rows above the header, the header, and the rows below it.

    The header is the first row that names `op` and `dtype`, which also settles the delimiter.
    """
    for delimiter in ",;\t|":
        rows, above = _rows(path, text, delimiter), list[Row]()
        for line, cells in rows:
            if {"op", "dtype"} <= set(_names(cells)):
                return delimiter, above, (line, cells), list(rows)
            if not cells[0].lower().startswith("sep="):  # Excel's own hint
                above.append((line, cells))
    raise Error(f"{path} has no header row such as op,dtype,m,n,k. Add one, and save it as CSV")


def _check_header(
    where: str, headings: list[str], rows: list[list[str]], note: Callable[[str], None]
) -> None:
    """Other columns are notes, but ignoring a misspelt one would tune another problem."""
    header = _names(headings)
    columns = [[row[at] for row in rows if row[at : at + 1] > [""]] for at in range(len(header))]
    named = set(_names(columns[header.index("op")])) & OPS.keys()
    absent = sorted(_COMMON.union(*(OPS[name].columns for name in named)) - set(header))
    for place, (heading, name, cells) in enumerate(zip(headings, header, columns, strict=True), 1):
        if name in _COLUMNS:
            if header.count(name) > 1:
                raise Error(f"{where}: there are two columns named {name}. Remove one")
        elif meant := _resembled(name, cells, absent):
            raise Error(
                f"{where}: unknown column {heading!r}. Name it {' or '.join(meant)}, or else notes"
            )
        elif cells:
            note(f"{where}: column {repr(heading) if heading else place} is not used")


def _resembled(name: str, cells: list[str], absent: list[str]) -> list[str]:
    """The columns that `name` misspells or, over numbers or yes and no, shortens or spells out."""
    if near := difflib.get_close_matches(name, absent, 1, 0.65):
        return near
    letters, words = re.sub(r"[\W_]", "", name), re.split(r"[\W_]+", name)
    if not letters or not any(cell[0].isdigit() or cell.lower() in _YES for cell in cells):
        return []
    return [
        column
        for column in absent
        if _shortens(letters, column)
        or (len(column) > 1 and any(word.removesuffix("s") in column.split("_") for word in words))
    ]


def _shortens(letters: str, column: str) -> bool:
    """As `dil` does `dilation`, and `tb` does `transpose_b`."""
    first, _, second = column.partition("_")
    cuts = range(1, len(first) + 1)
    return any(first.startswith(letters[:n]) and second.startswith(letters[n:]) for n in cuts)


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
    dtype = _dtype(row["dtype"])
    if dtype is None or dtype not in op.dtypes:
        known = ", ".join(each.name for each in op.dtypes)
        raise _BadCell(f"dtype is {row['dtype']!r}, but {name} takes {known}")

    if row["sizes"]:
        parts = re.split(r" ?[x×*] ?", row["sizes"].lower())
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
