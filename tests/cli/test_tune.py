import subprocess

from tests.cli.commands import (
    COMMAND,
    PROBLEMS,
    UNDER_STEADY_LOAD,
    assert_serves_with_no_work,
    rooftile,
    serve_frozen,
)


def test_a_killed_run_resumes_and_its_store_serves_frozen_runs(tmp_path):
    (file := tmp_path / "problems.csv").write_text(PROBLEMS)
    args = ("tune", file, "--effort", "minimal", "--cache-dir", tmp_path / "store")
    with subprocess.Popen([*COMMAND, *args], stdout=subprocess.PIPE, text=True) as first:
        assert "tuned in" in next(line for line in first.stdout if "line 2" in line)
        first.kill()

    second = rooftile(*args, command=UNDER_STEADY_LOAD)
    assert second.returncode == 0, second.stderr
    assert "line 2, matmul f32 24x32x16: already stored" in second.stdout
    assert_serves_with_no_work(tmp_path / "store", tmp_path / "shipped")

    unlike = serve_frozen(tmp_path / "store", tmp_path / "elsewhere", ROOFTILE_THREADS="61")
    assert "TuneError" in unlike.stderr
