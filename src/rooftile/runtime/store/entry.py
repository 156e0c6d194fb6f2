"""A row of the store."""

from __future__ import annotations

import hashlib
import json
from typing import NamedTuple

COLUMNS = "kind, key, device, family, label, used, checksum, value"
INSERT = f"INSERT OR REPLACE INTO entries ({COLUMNS}) VALUES (?,?,?,?,?,?,?,?)"


class Entry(NamedTuple):
    kind: str
    key: str
    device: str
    group: str
    label: str
    used: int  # Unix time
    checksum: bytes
    value: bytes

    def digest(self) -> bytes:
        """Covers where the value is filed too, so that damage can't serve it for another key."""
        place = json.dumps([self.kind, self.key, self.device, self.group], default=repr)
        return hashlib.sha256(place.encode() + self.value).digest()

    def signed(self) -> Entry:
        return self._replace(checksum=self.digest())

    def is_intact(self) -> bool:
        typed = isinstance(self.value, bytes) and isinstance(self.used, int)
        return typed and self.checksum == self.digest()
