"""What this process may use of the machine, and which version of the project it runs."""

import math
import os
import resource
import tomllib
from contextlib import suppress
from functools import cache
from importlib import metadata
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


def _cgroups(root: Path, controller: str) -> list[Path]:
    """The folders of this process's cgroup and of those above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    folders = []
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / f for f in (group, *group.parents)]
    return folders


def usable_threads(root: Path = Path("/")) -> int:
    """The CPUs of the affinity mask, capped by the cgroups' quotas."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min([cpus, *map(_quota, _cgroups(root, "cpu"))]))


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, capped by the cgroups' limits."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # Absent, or "max".
                limits.append(int((folder / name).read_text()))
    return min(limits)


def allow_open_files(count: int) -> None:
    """Raise the soft limit on open files, where `count` more would come near it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and 4 * count > soft:
        with suppress(ValueError, OSError):
            wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def user_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "replay-stream"


@cache
def project_version() -> str:
    """That of the installed project, or of the checkout that is run without installing it."""
    try:
        return metadata.version("replay-stream")
    except metadata.PackageNotFoundError:
        with (Path(__file__).parents[2] / "pyproject.toml").open("rb") as file:
            return str(tomllib.load(file)["project"]["version"])
