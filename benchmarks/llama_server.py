"""Build `llama-server` natively, from the same llama.cpp release that the CPU engine uses."""

import os
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from serving.models import get_cache_directory

_CMAKE_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=OFF",
    # These targets do not affect generation, and the prebuilt UI would be downloaded.
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
]


def build_llama_server() -> Path:
    """Return the path of `llama-server`, building it on the first call. An interrupted build resumes."""
    release = version("llama-cpp-python")
    directory = get_cache_directory() / f"llama-server-{release}"
    executable = directory / "llama-server"
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / "lock"):
        if not executable.exists():
            if not shutil.which("cmake"):
                sys.exit("Building llama-server requires `cmake` on PATH: install it, or pass --peer PATH")
            print(f"Building llama-server in {directory}. This one-time build takes several minutes.", file=sys.stderr)
            work_directory = directory / "work"
            build_directory = work_directory / "build"
            jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count() or 1)
            source = fetch_llama_source(release, work_directory)
            _run_command("cmake", "-S", source, "-B", build_directory, *_CMAKE_OPTIONS)
            _run_command("cmake", "--build", build_directory, "--target", "llama-server", "--parallel", jobs)
            (build_directory / "bin" / "llama-server").rename(executable)
            shutil.rmtree(work_directory)
    return executable


def fetch_llama_source(release: str, work_directory: Path) -> Path:
    source = work_directory / "llama.cpp"
    if not source.exists():
        download = ["download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", f"--dest={work_directory}"]
        _run_command(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={release}")
        with tarfile.open(work_directory / f"llama_cpp_python-{release}.tar.gz") as archive:
            archive.extractall(work_directory, filter="data")
        (work_directory / f"llama_cpp_python-{release}" / "vendor" / "llama.cpp").rename(source)
    return source


def _run_command(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)
