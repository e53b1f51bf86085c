"""Detection of vLLM and a GPU without importing vLLM, which takes seconds and a gigabyte of memory."""

import ctypes
import shutil
import sysconfig
from functools import cache


@cache
def find_vllm_command() -> tuple[str, ...]:
    """Return the `vllm serve` command from this environment or PATH, or `()` if vLLM or a GPU is missing."""
    program = shutil.which("vllm", path=sysconfig.get_path("scripts")) or shutil.which("vllm")
    return (program, "serve") if program and _has_nvidia_gpu() else ()


def _has_nvidia_gpu() -> bool:
    # Unlike a scan of /dev, the driver respects CUDA_VISIBLE_DEVICES and a container's device allocation.
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return bool(driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value)
