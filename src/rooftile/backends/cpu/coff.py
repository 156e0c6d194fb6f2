"""Links the objects of Windows on x86-64.

llvmlite has no JITLink there. Its other linker scatters an object's sections over the address
space, where the small code model's 32-bit offsets may not reach. This one lays them side by side.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from rooftile.errors import DeviceError, InternalError

_HEADER = struct.Struct("<HH4xII4x")
_SECTION = struct.Struct("<16xIII4xH2xI")
_SYMBOL = struct.Struct("<8sIh2xBB")
_RELOCATION = struct.Struct("<IIH")

_X86_64 = 0x8664
# A section's flags.
_WRITABLE, _NOT_LOADED, _COUNT_OVERFLOWS = 0x80000000, 0x02000800, 0x01000000
_EXTERNAL = 2  # a symbol's class
_ADDRESS, _FROM_IMAGE, _RELATIVE = 1, 3, 4  # kinds of relocation

_PAGE_BYTES = 4096
_JUMP = struct.Struct("<6sQ2x")  # to a function that lies too far for a call
_JUMP_CODE = b"\xff\x25\0\0\0\0"  # jmp [rip]
# The probe that lets a frame of over a page grow the stack. Windows has it under Microsoft's name.
_OTHER_NAMES = {"___chkstk_ms": "__chkstk"}


class _CoffSection(NamedTuple):
    size: int
    start: int  # in the object, or 0 if it holds only zeros
    relocations_start: int
    relocation_count: int
    flags: int


class _CoffSymbol(NamedTuple):
    name: str
    offset: int
    section: int  # counted from 1. With 0, it is defined elsewhere
    is_external: bool


class _CoffObject:
    def __init__(self, data: bytes) -> None:
        processor, section_count, symbols_start, symbol_count = _HEADER.unpack_from(data)
        if processor != _X86_64:
            raise InternalError("generated code did not link: it is not for Windows on x86-64")
        self.data = data
        table = data[_HEADER.size : _HEADER.size + section_count * _SECTION.size]
        sections = enumerate(map(_CoffSection._make, _SECTION.iter_unpack(table)), 1)
        self.sections = {number: each for number, each in sections if not each.flags & _NOT_LOADED}
        self.places: dict[int, int] = {}  # where each section lies in the image
        self.symbols: dict[int, _CoffSymbol] = {}
        names_start, index = symbols_start + symbol_count * _SYMBOL.size, 0
        while index < symbol_count:
            at = symbols_start + index * _SYMBOL.size
            name, offset, section, kind, more = _SYMBOL.unpack_from(data, at)
            if not any(name[:4]):
                start = names_start + int.from_bytes(name[4:], "little")
                name = data[start : data.index(0, start)]
            text = name.rstrip(b"\0").decode()
            self.symbols[index] = _CoffSymbol(text, offset, section, kind == _EXTERNAL)
            index += 1 + more

    def relocations(self, section: _CoffSection) -> Iterator[tuple[int, int, int]]:
        start, count = section.relocations_start, section.relocation_count
        if section.flags & _COUNT_OVERFLOWS:  # the first holds the count, which includes it
            start, count = (
                start + _RELOCATION.size,
                _RELOCATION.unpack_from(self.data, start)[0] - 1,
            )
        return _RELOCATION.iter_unpack(self.data[start : start + count * _RELOCATION.size])


class CoffImage:
    """Objects as one stretch of memory: jumps, code and constants, and then pages of variables."""

    def __init__(self, objects: Sequence[bytes]) -> None:
        self._objects = [_CoffObject(data) for data in objects]
        symbols = [(each, s) for each in self._objects for s in each.symbols.values()]
        defined = [(each, s) for each, s in symbols if s.is_external and s.section in each.sections]
        missing = {s.name for _, s in symbols if not s.section} - {s.name for _, s in defined}
        self._jumps = {name: at * _JUMP.size for at, name in enumerate(sorted(missing))}
        end = self._lay_out(len(missing) * _JUMP.size, writable=False)
        self.code_bytes = end + -end % _PAGE_BYTES
        self.size = self._lay_out(self.code_bytes, writable=True)
        self.offsets = {s.name: each.places[s.section] + s.offset for each, s in defined}

    def _lay_out(self, end: int, *, writable: bool) -> int:
        for each in self._objects:
            for number, section in each.sections.items():
                if bool(section.flags & _WRITABLE) == writable:
                    alignment = 1 << ((section.flags >> 20 & 15) or 5) - 1
                    each.places[number] = start = end + -end % alignment
                    end = start + section.size
        return end

    def write(self, base: int, find: Callable[[str], int | None]) -> None:
        """To memory that holds zeros. `find` gives the address of what no object defines."""
        memory = memoryview((ctypes.c_char * self.size).from_address(base)).cast("B")
        outside = {}
        for name, at in self._jumps.items():
            if (address := find(_OTHER_NAMES.get(name, name))) is None:
                raise InternalError(f"generated code did not link: nothing defines {name}")
            outside[name] = address
            _JUMP.pack_into(memory, at, _JUMP_CODE, address)
        for each in self._objects:
            for number, section in each.sections.items():
                place = each.places[number]
                if start := section.start:
                    memory[place : place + section.size] = each.data[start : start + section.size]
                for offset, index, kind in each.relocations(section):
                    symbol = each.symbols[index]
                    target = self._offset_of(each, symbol)
                    if kind == _ADDRESS:
                        far = None if symbol.section else outside.get(symbol.name)
                        _add(memory, place + offset, "<q", base + target if far is None else far)
                    elif kind == _RELATIVE:
                        _add(memory, place + offset, "<i", target - (place + offset + 4))
                    elif kind == _FROM_IMAGE:
                        _add(memory, place + offset, "<i", target)
                    else:
                        raise InternalError(f"generated code has a relocation of kind {kind}")

    def _offset_of(self, owner: _CoffObject, symbol: _CoffSymbol) -> int:
        """For a function outside, that of its jump."""
        if symbol.section:
            return owner.places[symbol.section] + symbol.offset
        return (self._jumps if symbol.name in self._jumps else self.offsets)[symbol.name]


def _add(memory: memoryview, at: int, form: str, value: int) -> None:
    struct.pack_into(form, memory, at, struct.unpack_from(form, memory, at)[0] + value)


if sys.platform == "win32":
    from rooftile.runtime.system import windows

    def load(
        objects: Sequence[bytes], exports: Sequence[str], imports: Mapping[str, int]
    ) -> tuple[dict[str, int], Callable[[], None]]:
        """The addresses of `exports`, and a function that unloads them."""
        image = CoffImage(objects)
        base = windows.allocate(image.size)
        try:
            image.write(base, lambda name: imports.get(name) or windows.find_symbol(name))
            windows.make_executable(base, image.code_bytes)
        except BaseException as error:
            windows.release(base)
            if isinstance(error, OSError):
                raise DeviceError(
                    f"Windows forbids this process to run generated code: {error}"
                ) from None
            raise
        return {name: base + image.offsets[name] for name in exports}, partial(
            windows.release, base
        )
