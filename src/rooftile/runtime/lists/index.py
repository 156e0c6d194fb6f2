"""A hash table of launch lists, which the interpreter reads while Python adds to it.

A list pins some words of a call's description, such as types and exact sizes, and only bounds the
others. The lists that pin the same words are a family, in which the values of those are the key.
"""

from __future__ import annotations

import operator
import random
from array import array
from collections.abc import Callable, Iterable

from rooftile.runtime.lists.assembly import LaunchList
from rooftile.runtime.symbolic.numbers import signed

_chance = random.Random(0)


class _Family:
    def __init__(self, pins: Iterable[bool]) -> None:
        self.weights = array("Q", [pin * (_chance.getrandbits(64) | 1) for pin in pins])
        self.places: dict[int, tuple[int, ...]] = {}  # the newest list comes first

    def key(self, words: Iterable[int]) -> int:
        """As the interpreter's `key_in`."""
        return signed(sum(map(operator.mul, self.weights, words)) % (1 << 64))


class ListIndex:
    def __init__(self, lists: Iterable[LaunchList] = ()) -> None:
        self.lists: list[LaunchList] = []  # never shrinks, so a place that was read stays valid
        self._families: dict[bytes, _Family] = {}
        for each in lists:
            self.add(each)

    def families(self) -> tuple[tuple[int, bytes, Callable[[int], object]], ...]:
        """Each as a `layouts.FAMILY`, from the newest on."""
        newest_first = reversed(self._families.values())
        return tuple([(len(x.weights), x.weights.tobytes(), x.places.get) for x in newest_first])

    def add(self, new: LaunchList) -> bool:
        """Says whether the families have changed."""
        self.lists.append(new)
        return self._enter(len(self.lists) - 1)

    def displace(self, new: LaunchList) -> bool:
        """The same, in place of a list at random: a cycle of shapes defeats any order."""
        place = _chance.randrange(len(self.lists))
        pins, words = _pinned(self.lists[place])
        family = self._families[pins]
        key = family.key(words)
        if rest := tuple([other for other in family.places[key] if other != place]):
            family.places[key] = rest
        else:
            del family.places[key]
        if emptied := not family.places:
            del self._families[pins]
        self.lists[place] = new
        return self._enter(place) or emptied

    def _enter(self, place: int) -> bool:
        pins, words = _pinned(self.lists[place])
        if is_new := pins not in self._families:
            self._families[pins] = _Family(map(bool, pins))
        family = self._families[pins]
        key = family.key(words)
        family.places[key] = place, *family.places.get(key, ())
        return is_new


def _pinned(each: LaunchList) -> tuple[bytes, list[int]]:
    """Whether it pins each word of the description, and if so to what."""
    least, greatest = each.described_bounds()
    return bytes(map(operator.eq, least, greatest)), least
