"""How much memory this process may have. In a container, that is not the host's."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of Linux's control groups: the folder, limit, usage, and prefix of statistics.
VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
VERSION_2 = "", "memory.max", "memory.current", ""


class Memory(NamedTuple):
    total: int  # bytes
    free: int

    def within(self, budget: int | None) -> "Memory":
        return Memory(*(min(size, budget or size) for size in self))


def host_memory() -> Memory:
    host = psutil.virtual_memory()
    limits = [Memory(host.total, host.available), *_group_limits()]
    return Memory(min(each.total for each in limits), min(each.free for each in limits))


def _group_limits() -> Iterator[Memory]:
    """Of this process's control group and all above it. A container sees its own at the top."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.is_file() else ():
        _, controllers, own = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, limit, usage, prefix = VERSION_1 if controllers else VERSION_2
        path = PurePosixPath(own.lstrip("/"))
        for group in (GROUPS / top / each for each in (path, *path.parents)):
            with suppress(OSError, ValueError):  # it is not visible, or its limit is "max"
                total, used = (int((group / name).read_text()) for name in (limit, usage))
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # Cached files, such as the weights just read, make way when memory is wanted.
                cached = (stats.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield Memory(total, max(0, total - used + sum(map(int, cached))))
