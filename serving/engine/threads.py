"""Chooses the number of compute threads."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def count_usable_cores() -> int:
    """Return the number of physical cores, limited by the CPU affinity and the cgroup quota.

    llama.cpp's threads spin-wait for each other, so one excess thread slows it severalfold.
    """
    limits = [_count_performance_cores() or psutil.cpu_count(logical=False) or 1]
    if hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    with suppress(OSError, ValueError):  # no such file, or "max" for no quota
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        limits.append(quota // period)
    return max(min(limits), 1)


def _count_performance_cores() -> int:
    """Return the macOS performance core count, or 0 if unknown. A thread on an efficiency core stalls the rest."""
    cores = ctypes.c_int32()
    if sys.platform == "darwin":
        size = ctypes.byref(ctypes.c_size_t(ctypes.sizeof(cores)))
        ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.physicalcpu", ctypes.byref(cores), size, None, ctypes.c_size_t())
    return cores.value
