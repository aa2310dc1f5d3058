"""What this process may use of the machine, and which version of the project it runs."""

import os
import resource
import tomllib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from stream.errors import whole_number


def usable_threads() -> int:
    from joblib import cpu_count  # `--help` need not wait for it.

    return int(cpu_count())


def checked_threads(asked: int | None) -> int:
    return usable_threads() if asked is None else whole_number("threads", asked, 1)


def _memory_cgroups(root: Path) -> list[Path]:
    """The folders of this process's cgroup and of those above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    folders = []
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            group = Path(name.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / f for f in (group, *group.parents)]
    return folders


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, capped by the cgroups' limits."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _memory_cgroups(root):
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
