import multiprocessing
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
import warnings
from contextlib import closing
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import pytest

from rooftile import Error, settings
from rooftile.runtime import store
from rooftile.runtime.observe import counters
from rooftile.runtime.store import file as store_file
from rooftile.runtime.store import upkeep as store_upkeep
from tests.systems import WINDOWS, needs_fork

pytestmark = [
    pytest.mark.usefixtures("empty_store"),
    pytest.mark.filterwarnings("error", "ignore:.*fork.*:DeprecationWarning"),
]
PROCESSES = multiprocessing.get_context("spawn" if WINDOWS else "fork")


def code_of(key, size=3000):
    return random.Random(key).randbytes(size)


def builds(key, size=3000):
    """Whether asking for `key` had to build it. The answer must be right either way."""
    built = []

    def build():
        built.append(key)
        return code_of(key, size)

    assert store.cached_code(key, build) == code_of(key, size)
    return bool(built)


def in_child(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def succeeded(pid):
    return os.waitpid(pid, 0)[1] == 0


def sql(statement, *values):
    with closing(sqlite3.connect(store.file_path())) as db, db:
        return db.execute(statement, values).fetchall()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_code_is_built_once_and_counted_once():
    before = counters["compiled"]
    assert [builds("a"), builds("a"), builds("b"), builds("a")] == [True, False, True, False]
    assert counters["compiled"] == before + 2


def test_code_of_another_version_is_a_miss(monkeypatch):
    assert builds("a")
    monkeypatch.setattr(store.sources, "digest", lambda _: b"another version")
    assert builds("a")


def test_results_are_found_by_key_by_prefix_and_by_neighbour():
    odd = "f'); DROP TABLE entries; --\udcff"
    for n, key in enumerate(["b 2", "a 1", "b 1", "c 1", "d 1"]):
        store.put("tuning", key, {"n": n}, device="d", group=odd, label=odd)
    store.put("ceiling", "b 1", {"n": 9}, device="d", group=odd)
    assert store.get("ceiling", "b 1") == {"n": 9}
    assert list(store.starting_with("tuning", "b ", 5).values()) == [{"n": 2}, {"n": 0}]
    assert set(store.around("tuning", "b 9", 1, ending="")) == {"b 2", "c 1"}
    assert set(store.around("tuning", "b 9", 2, ending="1")) == {"b 1", "c 1", "d 1"}


def test_reading_creates_nothing(empty_store):
    assert store.get("tuning", "k") is None
    assert store_upkeep.entries() == []
    assert not empty_store.exists()


def test_a_folder_may_have_any_name(tmp_path):
    folder = tmp_path / f"50% a{'' if WINDOWS else '?'}mode=ro#b ü字"
    with settings(cache_dir=folder):
        assert [builds("a"), builds("a")] == [True, False]
    assert (folder / store.FILE_NAME).exists()


def fill(index):
    for n in range(10):
        builds(f"shared {n}")
        builds(f"own {index} {n}")


def test_eight_processes_fill_one_empty_store():
    children = [PROCESSES.Process(target=fill, args=[index]) for index in range(8)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 8
    assert len(store_upkeep.entries()) == 10 + 8 * 10


@needs_fork
def test_a_child_forked_while_a_thread_writes_can_use_the_store():
    stop = threading.Event()

    def write():
        while not stop.wait(0.001):
            store.put("tuning", "k", {}, device="d")

    writer = threading.Thread(target=write)
    writer.start()
    try:
        assert all(succeeded(in_child(lambda n=n: builds(f"child {n}"))) for n in range(10))
    finally:
        stop.set()
        writer.join()
    assert not any(builds(f"child {n}") for n in range(10))


def die_writing():
    def write(db):
        db.execute("PRAGMA cache_size = 1")  # so that the changes reach the file
        db.execute("UPDATE entries SET value = randomblob(500000)")
        os.kill(os.getpid(), 9)

    store_file.transact(store.file_path(), write, write=True)


def test_a_kill_in_mid_write_loses_only_that_write(empty_store):
    builds("a")
    child = PROCESSES.Process(target=die_writing)
    child.start()
    child.join()
    assert abs(child.exitcode) == 9
    assert (empty_store / "store.sqlite-journal").exists()
    assert not builds("a")


def test_a_store_that_another_process_has_only_begun_is_taken_up(empty_store):
    empty_store.mkdir()
    sql("PRAGMA auto_vacuum = FULL")
    assert store.file_path().stat().st_size > 0
    assert [builds("a"), builds("a")] == [True, False]


@pytest.mark.parametrize("kept", [0, 50, 100, 4096, 20000])
def test_a_truncated_store_starts_afresh(kept):
    keys = [str(n) for n in range(20)]
    for key in keys:
        builds(key)
    os.truncate(store.file_path(), kept)
    with warnings.catch_warnings(record=True, action="always") as seen:
        for key in keys:
            builds(key)
    assert len(seen) <= 1
    assert not any(builds(key) for key in keys)


def test_scrambled_bytes_never_give_a_wrong_answer(tmp_path):
    keys = [str(n) for n in range(4)]
    for key in keys:
        builds(key, 40)
        store.put("tuning", key, {"key": key}, device="d", group="g")
    sound = store.file_path().read_bytes()
    filled = [index for index, byte in enumerate(sound) if byte]
    chance = random.Random(0)
    for trial in range(150):
        damaged = bytearray(sound)
        for index in chance.sample(filled, 3):
            damaged[index] = chance.randrange(256)
        (folder := tmp_path / str(trial)).mkdir()
        (folder / store.FILE_NAME).write_bytes(damaged)
        with settings(cache_dir=folder), warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for key in keys:
                builds(key, 40)
                assert store.get("tuning", key) in (None, {"key": key})
            assert all(
                v == {"key": k} for k, v in store.around("tuning", "2", 4, ending="").items()
            )
        assert len(seen) <= 1


def test_altered_code_is_never_served():
    builds("a")
    sql("UPDATE entries SET value = ?", b"\xcc" * 3000)
    with pytest.warns(RuntimeWarning, match="damaged entry"):
        assert builds("a")
    assert not builds("a")


def test_the_folder_may_be_deleted_in_mid_run(empty_store):
    builds("a")
    shutil.rmtree(empty_store)
    assert [builds("a"), builds("a")] == [True, False]


def test_a_full_disk_costs_one_warning_and_keeps_what_was_stored():
    resource = pytest.importorskip("resource")

    def write_past_the_limit():
        limit = store.file_path().stat().st_size + 8192
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.warns(RuntimeWarning, match="can't be used") as seen:
            assert builds("big", 10**6) and builds("big", 10**6)
        assert len(seen) == 1

    builds("a")
    assert succeeded(in_child(write_past_the_limit))
    assert not builds("a")


def test_no_writable_home_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    with settings(cache_dir=tmp_path / "file" / "cache"), pytest.warns(RuntimeWarning) as seen:
        assert builds("a") and builds("a")
        store.put("tuning", "k", {}, device="d")
        assert store.get("tuning", "k") is None
    assert len(seen) == 1


def test_a_read_only_store_serves_hits_in_silence_and_never_changes(empty_store):
    builds("a")
    store.put("tuning", "k", {"n": 1}, device="d")
    sql("UPDATE entries SET used = 0")
    store.file_path().chmod(0o444)
    empty_store.chmod(0o555)
    before = contents(empty_store)
    assert list(before) == [store.FILE_NAME]
    assert not builds("a")
    assert store.get("tuning", "k") == {"n": 1}
    with pytest.warns(RuntimeWarning, match="read-only") as seen:
        assert builds("b") and builds("c")
    assert len(seen) == 1
    assert contents(empty_store) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [("user_version = 3", "newer Rooftile"), ("application_id = 0", "another program")],
)
def test_a_store_that_is_not_ours_to_change_is_left_untouched(empty_store, change, cause):
    builds("a")
    sql(f"PRAGMA {change}")
    sql("PRAGMA journal_mode = WAL")
    before = contents(empty_store)
    with pytest.warns(RuntimeWarning, match=cause) as seen:
        assert builds("a") and builds("a")
        store.put("tuning", "k", {}, device="d")
    assert len(seen) == 1
    for upkeep in (store_upkeep.clear, store_upkeep.prune, store_upkeep.entries):
        with pytest.raises(Error, match=cause):
            upkeep()
    assert contents(empty_store) == before


def test_a_full_store_drops_the_least_recently_used_code_first(monkeypatch):
    monkeypatch.setattr(store, "SIZE_LIMIT", 500_000)
    store.put("tuning", "oldest", {}, device="d")
    for key in "abcd":
        builds(key, 100_000)
    sql("UPDATE entries SET used = rowid")
    assert not builds("a", 100_000)
    builds("e", 100_000)
    assert store.file_path().stat().st_size <= 500_000
    kept = {entry.value for entry in store_upkeep.entries()}
    assert kept == {b"{}", *(code_of(key, 100_000) for key in "acde")}


def test_pruning_drops_what_went_unused_and_clearing_drops_all():
    for key in "ab":
        store.put("tuning", key, {}, device="d")
    sql("UPDATE entries SET used = ? WHERE key = 'a'", int(time.time()) - 1000)
    assert store_upkeep.prune(unused_seconds=500) == 1
    assert [entry.key for entry in store_upkeep.entries()] == ["b"]
    store_upkeep.clear()
    assert store_upkeep.entries() == []


def test_merging_takes_only_intact_entries(tmp_path):
    builds("a")
    store.put("tuning", "k", {"n": 1}, device="d")
    code, result = store_upkeep.entries()
    with settings(cache_dir=tmp_path / "other"):
        store_upkeep.merge([code, result._replace(device="another")])
        assert store_upkeep.entries() == [code]
        assert not builds("a")


@pytest.mark.skipif(os.name != "posix", reason="needs mode bits")
@pytest.mark.parametrize("part", ["store/store.sqlite", "store", "."])
def test_code_is_a_miss_where_every_user_could_have_written_it(tmp_path, part):
    assert builds("a")
    store.put("tuning", "key", {"n": 1}, device="cpu")
    (tmp_path / part).chmod(0o777)
    with pytest.warns(RuntimeWarning, match="every user can write"):
        assert builds("a") and builds("a")
    assert store.get("tuning", "key") == {"n": 1}


@pytest.mark.parametrize("content", [b"notes", bytes(4096), code_of("encrypted", 8192)], ids=len)
def test_a_file_that_was_never_a_store_is_set_aside(empty_store, content):
    empty_store.mkdir()
    (empty_store / "store.sqlite").write_bytes(content)
    with pytest.warns(RuntimeWarning, match="The old file is now"):
        assert builds("a")
    assert not builds("a") and content in contents(empty_store).values()


@pytest.mark.parametrize("lock", ["BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "BEGIN"])
def test_a_lock_costs_one_short_wait_and_loses_nothing(lock, monkeypatch):
    assert builds("before")
    slept = []
    clock = SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append)
    monkeypatch.setattr(store_file, "time", clock)
    with closing(sqlite3.connect(store.file_path(), isolation_level=None)) as holder:
        holder.execute(lock)
        holder.execute("SELECT * FROM entries").fetchone()
        assert all(builds(f"during {n}") and not builds("before") for n in range(20))
    assert 0 < sum(slept) < 0.2
    assert builds("after") and not builds("during 0")


@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_a_worker_makes_the_writes_that_met_a_lock_when_it_ends(method):
    assert builds("before")
    worker = multiprocessing.get_context(method).Process(target=write_under_a_lock)
    worker.start()
    worker.join()
    assert worker.exitcode == 0 and not builds("late")


def write_under_a_lock():
    with closing(sqlite3.connect(store.file_path(), isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert builds("late") and builds("late")


@pytest.mark.parametrize(
    ("path", "uri"),
    [
        (PurePosixPath("/a b/c"), "file:///a%20b/c"),
        (PureWindowsPath(r"C:\a\b"), "file:///C:/a/b"),
        (PureWindowsPath(r"\\server\share\b"), "file:////server/share/b"),
    ],
)
def test_sqlite_gets_a_name_with_no_authority(path, uri):
    assert store_file.uri(path) == uri


@pytest.mark.skipif(not WINDOWS, reason="only Windows keeps an open file from being removed")
def test_a_damaged_store_that_is_open_elsewhere_costs_one_warning(empty_store):
    empty_store.mkdir()
    store.file_path().write_bytes(b"notes")
    with store.file_path().open():
        with pytest.warns(RuntimeWarning, match="can't be removed") as seen:
            assert builds("a") and builds("a")
        with pytest.raises(Error, match="can't be cleared"):
            store_upkeep.clear()
    assert len(seen) == 1 and contents(empty_store) == {store.FILE_NAME: b"notes"}
    assert builds("a") and not builds("a")


WITHOUT_SQLITE = """
import sys
sys.modules["_sqlite3"] = None
import numpy as np, rooftile as rt
from rooftile import cli
from rooftile.runtime import store
print(rt.ops.sum(np.ones(100, np.float32)))
with rt.settings(cache_dir=sys.argv[1]):
    print(store.get("tuning", "key"))
cli.main(["cache", "list"])
"""


def test_a_python_without_sqlite_runs_with_no_store_and_one_warning(empty_store, tmp_path):
    command = [sys.executable, "-Walways::RuntimeWarning", "-c", WITHOUT_SQLITE, tmp_path / "other"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == ["100.0", "None"], done.stderr
    assert done.stderr.count("RuntimeWarning:") == 1 and "Traceback" not in done.stderr
    assert done.stderr.rstrip().endswith("this Python was built without sqlite3")
    assert not list(tmp_path.iterdir())
