import pytest

from rooftile.cli import main
from rooftile.cli.tune import with_ray_address
from rooftile.runtime import store
from rooftile.runtime.store import upkeep as store_upkeep
from tests.cli.commands import PROBLEMS, rooftile

pytestmark = pytest.mark.usefixtures("empty_store")


@pytest.fixture
def run(capsys):
    def run(*args, status=0):
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        assert stopped.value.code == status, err
        return err if status else out

    return run


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "[bold]problems.csv").write_text(PROBLEMS)
    return path


def test_a_bad_row_stops_everything_before_any_tuning(run, file, empty_store):
    file.write_text(PROBLEMS + "matmul,f32,8,eight,8\n")
    assert run("tune", file, status=1) == (
        f"error: {file}, line 5: n is 'eight', but must be a whole number from 1 up, in digits\n"
    )
    assert not empty_store.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--effort", "max"], "one of minimal, balanced, extensive, full"),
        (["--effort", "frozen"], "one of minimal"),
        (["--device", "tpu"], "unknown device 'tpu'"),
        (["--device", "sim"], "simulator"),
    ],
)
def test_a_bad_option_is_one_message(run, file, options, cause):
    (line,) = run("tune", file, *options, status=1).splitlines()
    assert cause in line


def test_tuning_into_a_store_that_would_drop_the_results_is_refused(run, file):
    store.put("tuning", "k", {}, device="d")
    store.file_path().chmod(0o444)
    assert "read-only" in run("tune", file, status=1)


def test_the_address_after_ray_is_optional():
    assert with_ray_address(["f", "--ray"]) == ["f", "--ray", "local"]
    assert with_ray_address(["--ray", "--effort", "full"]) == ["--ray", "local", "--effort", "full"]
    assert with_ray_address(["f", "--ray", "auto"]) == ["f", "--ray", "auto"]


def test_cache_lists_prunes_and_clears(run, tmp_path):
    assert "is empty" in run("cache", "list")
    store.put("tuning", "k", {}, device="a CPU", group="scale", label="scale [/red]")
    store.cached_code("k", lambda: bytes(2**20))
    listing = run("cache")
    assert all(fact in listing for fact in ("a CPU", "scale [/red]", "1, 1 MiB"))
    assert "is empty" in run("cache", "clear", "--cache-dir", tmp_path / "another")
    assert "0 dropped, 2 kept" in run("cache", "prune")
    assert "1 dropped, 1 kept" in run("cache", "prune", "--max-mb", "0.5")
    assert [entry.kind for entry in store_upkeep.entries()] == ["tuning"]
    run("cache", "clear")
    assert store_upkeep.entries() == []


def test_a_damaged_store_is_reported_and_can_be_cleared(run, empty_store):
    empty_store.mkdir()
    store.file_path().write_bytes(b"rubbish")
    assert "rooftile cache clear" in run("cache", "list", status=1)
    run("cache", "clear")
    assert "is empty" in run("cache", "list")


def test_devices_gives_ceilings_for_the_cpu_and_none_for_a_simulator(run):
    blocks = {block.split(": ")[0]: block for block in run("devices").split("\n\n")}
    assert all(fact in blocks["cpu"] for fact in ("cores", "GFLOP/s", "GB/s"))
    assert "simulator" in blocks["sim"] and "GFLOP/s" not in blocks["sim"]


def test_the_demo_shows_the_winner_the_roofline_the_stop_and_numpy(run, empty_store):
    shown = run("demo", "--size", 48)
    assert all(fact in shown for fact in ("partitioning", "of the roofline", "stopped", "NumPy"))
    assert not empty_store.exists()


def test_a_pipe_that_lacks_a_character_gets_its_escape(monkeypatch):
    store.put("tuning", "k", {}, device="d", label="字")
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252:surrogateescape")  # as on Windows
    done = rooftile("cache", "list")
    assert (done.returncode, done.stderr) == (0, "") and r"\u5b57" in done.stdout
