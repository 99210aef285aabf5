import os

import pytest

from batchmill.kernels.host import free_memory, usable_cores

MB = 1 << 20


def machine(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": groups, "proc/meminfo": "MemAvailable:  4096000 kB\n"}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, 16),
        ("0::/\n", {"cpu.max": "400000 100000"}, 4),
        ("0::/pod/box\n", {"pod/cpu.max": "20000 100000", "pod/box/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/x\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, 16),
        ("3:cpu,cpuacct:/x\n", {"cpu/cpu.cfs_quota_us": "30", "cpu/cpu.cfs_period_us": "10"}, 3),
    ],
)
def test_a_cpu_quota_limits_the_threads(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert usable_cores(machine(tmp_path, groups, files)) == cores


@pytest.mark.parametrize(
    ("groups", "files", "megabytes"),
    [
        ("0::/\n", {"memory.max": "max"}, 4000),
        ("0::/\n", {"memory.max": f"{900 * MB}", "memory.stat": f"anon {MB}\nfile {MB}"}, 899),
        (
            "4:memory:/job\n",
            {
                "memory/job/memory.limit_in_bytes": f"{500 * MB}",
                "memory/job/memory.stat": f"total_rss {100 * MB}\ntotal_cache {300 * MB}",
            },
            400,
        ),
    ],
)
def test_a_memory_limit_counts_but_cached_files_do_not(tmp_path, groups, files, megabytes):
    assert free_memory(machine(tmp_path, groups, files)) == megabytes * MB
