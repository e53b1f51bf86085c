"""Checks that a model fits in memory. Otherwise the server would be OOM-killed or would thrash."""

import os
from contextlib import suppress
from pathlib import Path

from serving.errors import ConfigError

_FREE_MEMORY_VARIABLE = "STRICTSERVE_FREE_GB"
_CGROUP = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the limit file, the statistics file, and the key for memory excluding the page cache.
_CONTAINER_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def require_memory(subject: str, required_bytes: int) -> None:
    if required_bytes > (free_bytes := _get_free_bytes()):
        raise ConfigError(
            f"{subject} needs {format_size(required_bytes)} of memory, and {format_size(max(free_bytes, 0))} is free: "
            f"choose a smaller model or quantization, free memory, or override the limit with {_FREE_MEMORY_VARIABLE}"
        )


def format_size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"


def _get_free_bytes() -> float:
    if override := os.environ.get(_FREE_MEMORY_VARIABLE):
        try:
            return float(override) * 1e9
        except ValueError:
            raise ConfigError(f"{_FREE_MEMORY_VARIABLE} must be a number of gigabytes, got {override!r}") from None
    try:
        kilobytes = _read_counters(Path("/proc/meminfo"))
        return min(1024 * (kilobytes["MemAvailable:"] + kilobytes["SwapFree:"]), _get_cgroup_free_bytes())
    except (OSError, KeyError):  # macOS compresses memory and grows its swap, so nearly all of it can be freed
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _get_cgroup_free_bytes() -> float:
    for limit_file, stat_file, usage_key in _CONTAINER_FILES:
        with suppress(OSError, ValueError, KeyError):  # the other cgroups version, or no limit
            return int((_CGROUP / limit_file).read_text()) - _read_counters(_CGROUP / stat_file)[usage_key]
    return float("inf")


def _read_counters(file: Path) -> dict[str, int]:
    """Parse `name value` lines. psutil does not support cgroups, and importing it would slow every start."""
    return {name: int(value) for name, value, *_ in map(str.split, file.read_text().splitlines())}
