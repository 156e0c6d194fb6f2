"""A committed store of format 1, which every later version must still open."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rooftile.runtime import store
from rooftile.runtime.store import upkeep as store_upkeep
from rooftile.tune import Record

SAMPLE = Path(__file__).parent / "sample_store"


@pytest.fixture
def rows(empty_store):
    """Read as docs/store.md describes, with none of Rooftile's code."""
    shutil.copytree(SAMPLE, empty_store)
    with closing(sqlite3.connect(empty_store / "store.sqlite")) as db:
        assert db.execute("PRAGMA application_id").fetchone() == (0x526F6F66,)
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
        db.row_factory = sqlite3.Row
        return db.execute("SELECT * FROM entries").fetchall()


def test_the_sample_is_as_the_format_is_documented(rows):
    assert {row["kind"] for row in rows} == {"code", "tuning", "ceiling"}
    for row in rows:
        place = json.dumps([row[name] for name in ("kind", "key", "device", "family")])
        assert row["checksum"] == hashlib.sha256(place.encode() + row["value"]).digest()


@pytest.mark.filterwarnings("error")
def test_every_result_and_ceiling_of_the_sample_opens(rows):
    for row in rows:
        if row["kind"] == "ceiling":
            assert store.get("ceiling", row["key"]) == json.loads(row["value"])
    old = [json.loads(row["value"])["record"] for row in rows if row["kind"] == "tuning"]
    new = [json.loads(entry.value)["record"] for entry in store_upkeep.entries(["tuning"])]
    assert [Record._from_data(record).best for record in new] == [each["best"] for each in old]
