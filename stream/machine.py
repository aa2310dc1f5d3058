"""What this process may use of the machine."""

import math
import os
import resource
from contextlib import suppress
from pathlib import Path


def _quota(folder: Path) -> float:
    """CPUs allowed by one cgroup folder, of version 2 or 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
        except (OSError, ValueError):  # Absent, or "max".
            continue
        if quota > 0:
            return quota / period
    return math.inf


def usable_threads(root: Path = Path("/")) -> int:
    """The CPUs of the affinity mask, capped by the quotas of this cgroup and those above it."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return cpus
    limit = float(cpus)
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            mount = root / "sys/fs/cgroup" / controllers
            limit = min(limit, *(_quota(mount / folder) for folder in (group, *group.parents)))
    return math.ceil(limit)


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files, where `count` more would come near it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and 4 * count > soft:
        with suppress(ValueError, OSError):
            wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "replay-stream"
