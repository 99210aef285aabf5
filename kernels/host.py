"""How much of this machine the process may use, within its container's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

HUGE_PAGE = 2 << 20

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """The number of threads that the affinity mask and the CPU quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _control_groups(root, "cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:  # an unlimited quota reads "max" or "-1"
            limits.append(max(1, math.floor(quota[0] / quota[1] + 0.5)))
    return min(limits)


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be allocated. Cached files do not count as used."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available_kb = _table(root / "proc/meminfo").get("MemAvailable:")
    limits = [physical // 2 if available_kb is None else available_kb * 1024]
    for group in _control_groups(root, "memory"):
        for limit in _numbers(group, "memory.max", "memory.limit_in_bytes"):
            usage = _table(group / "memory.stat")
            used = ("anon", "shmem") if "anon" in usage else ("total_rss", "total_shmem")
            limits.append(max(0, limit - sum(usage.get(name, 0) for name in used)))
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The process's group and those above it, under cgroup v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    return [int(word) for file in files for word in _read(group / file).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
