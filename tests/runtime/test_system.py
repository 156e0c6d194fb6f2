import math
import os
import subprocess
import sys

import pytest

from rooftile.runtime import system
from rooftile.runtime.system import linux, macos

MIB = 1 << 20
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"proc/self/cgroup": "0::/", f"{V2}/memory.max": "max"}, 8192),
        (
            {
                "proc/self/cgroup": "0::/pod/job",
                f"{V2}/pod/job/memory.max": 900 * MIB,
                f"{V2}/pod/job/memory.current": 100 * MIB,
                f"{V2}/pod/memory.max": 1000 * MIB,
                f"{V2}/pod/memory.current": 700 * MIB,
                f"{V2}/pod/memory.stat": f"anon 1\ninactive_file {50 * MIB}\nactive_file {MIB}",
            },
            351,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/docker/abc\n1:cpu:/\n0::/",
                f"{V1}/memory.limit_in_bytes": 512 * MIB,
                f"{V1}/memory.usage_in_bytes": 200 * MIB,
                f"{V1}/memory.stat": f"inactive_file 5\ntotal_inactive_file {100 * MIB}",
            },
            412,
        ),
        ({"proc/self/cgroup": "4:memory:/", f"{V1}/memory.limit_in_bytes": 2**63 - 4096}, 8192),
        ({"proc/self/cgroup": "0::/", f"{V2}/memory.max": 1, f"{V2}/memory.current": MIB}, 0),
        (
            {
                "proc/self/limits": f"Max data size unlimited\nMax address space  {300 * MIB}  9",
                "proc/self/status": "VmSize:\t  102400 kB\nVmData:\t 1 kB",
            },
            200,
        ),
    ],
    ids=["bare", "v2 without limit", "v2", "v1", "v1 without limit", "over", "ulimit"],
)
def test_the_tightest_limit_decides(tmp_path, files, expected):
    machine = {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable:    {8192 << 10} kB"}
    write(tmp_path, machine | files)
    assert linux.free_memory(tmp_path) == expected * MIB


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_the_tightest_cpu_quota_counts(tmp_path, membership, files, cores):
    groups = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    write(tmp_path, groups | {"proc/self/cgroup": membership})
    assert linux.quota(tmp_path) == cores


def levels(*kinds):
    answers = {"hw.nperflevels": len(kinds), "hw.l1dcachesize": 64 << 10}  # an efficiency core's
    for level, kind in enumerate(kinds):
        names = "name", "logicalcpu", "l1dcachesize", "l2cachesize", "cpusperl2", "l3cachesize"
        answers |= {f"hw.perflevel{level}.{name}": x for name, x in zip(names, kind, strict=False)}
    return answers


@pytest.mark.parametrize(
    ("answers", "cores", "caches"),
    [
        (
            levels(("Performance", 8, 128 << 10, 12 * MIB, 4), ("Efficiency", 2)),
            8,
            [128 << 10, 3 * MIB, 12 * MIB],
        ),
        (
            levels(("Super", 6, 128 << 10, 18 * MIB, 6), ("Performance", 12)),
            18,
            [128 << 10, 3 * MIB, 18 * MIB],
        ),
        (levels(("Standard", 12, 32 << 10, MIB, 2, 9 * MIB)), 12, [32 << 10, MIB, 9 * MIB]),
        ({"hw.l1dcachesize": 32 << 10, "hw.l2cachesize": MIB}, os.cpu_count(), [32 << 10, MIB, 0]),
    ],
    ids=["two kinds", "two fast kinds", "Intel", "before macOS 12"],
)
def test_a_mac_is_described_by_its_fast_cores(monkeypatch, answers, cores, caches):
    def sysctl(name):
        answer = answers.get(name, "")
        return answer.to_bytes(4, "little") if isinstance(answer, int) else f"{answer}\0".encode()

    monkeypatch.setattr(macos, "_sysctl", sysctl)
    assert (macos.cores(), macos.cache_bytes()) == (cores, caches)


def test_this_machine_is_described():
    assert MIB < system.free_memory() < sys.maxsize
    assert 1 <= system.cores() <= os.cpu_count() and system.quota() > 0 and system.model()


def test_the_last_exit_status_wins_and_files_keep_what_they_buffered(tmp_path):
    code = """import atexit, sys
from rooftile.runtime import system
atexit.register(system.exit_last, 7)
unclosed = open(sys.argv[1], "w")
unclosed.write("kept")"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "file"], timeout=120)
    assert (done.returncode, (tmp_path / "file").read_text()) == (7, "kept")


def test_files_tell_when_they_were_written(tmp_path):
    write(tmp_path, {"a": "", "b/c": "", "b/d": ""})
    paths = [str(tmp_path / name) for name in ("b/d", "a", "b/c")]
    for seconds, path in enumerate(paths, 10**9):
        os.utime(path, (0, seconds))
    assert system.change_times(paths) == [10**9, 10**9 + 1, 10**9 + 2]
    with pytest.raises(FileNotFoundError):
        system.change_times([str(tmp_path / "absent")])
