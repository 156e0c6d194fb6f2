import sys

import pytest

from rooftile.runtime.free_memory import free_memory

MIB = 1 << 20
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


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
    for name, text in (machine | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert free_memory(tmp_path) == expected * MIB


def test_this_machine_has_some_memory_free():
    assert MIB < free_memory() < sys.maxsize
