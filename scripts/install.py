"""`install.py LOCK VENV [ARGS]` installs requirements/LOCK.txt, using only the standard library.

While llama.cpp builds, it downloads the model that `strictserve ARGS` will load.
"""

import fcntl
import importlib.util
import os
import shutil
import subprocess
import sys
import threading
import venv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from progress import BUILD_STEP, Progress

ROOT = Path(__file__).resolve().parent.parent
MAX_ERROR_LINES = 80  # of pip's output, shown on failure


def main(lock: str, environment: Path, command: list[str]) -> None:
    requirements = ROOT / "requirements" / f"{lock}.txt"
    stamp = environment / f"{lock}.installed"
    expected_stamp = f"{ROOT}\n{requirements.read_text()}"
    environment.mkdir(exist_ok=True)
    with (environment / "install.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not can_run_python(environment, "-m", "pip", "--version"):
            create_environment(environment)
        elif stamp.exists() and stamp.read_text() == expected_stamp:
            return  # another process installed it while this one waited for the lock

        print(f"Installing requirements/{lock}.txt into {environment.name}", flush=True)
        build = announce_build(environment, requirements) if lock == "runtime" else None
        if lock == "slow":
            # The slow suite reuses the packages of .venv, so that llama.cpp is built only once.
            pth_line = f"import site; site.addsitedir({str(find_site_packages(ROOT / '.venv'))!r})\n"
            (find_site_packages(environment) / "project.pth").write_text(pth_line)

        # A killed pip can leave a partial package that looks installed.
        unfinished = environment / f"{lock}.unfinished"
        repair = ["--ignore-installed"] if unfinished.exists() else []
        unfinished.touch()
        prebuilt = environment / f"{lock}.txt"
        prebuilt.write_text("\n".join(pin for pin in requirements.read_text().splitlines() if pin != build))
        with show_progress() as progress:
            run_pip_install(environment, progress, *repair, "--requirement", str(prebuilt))
            if lock == "runtime":
                run_pip_install(environment, progress, *repair, "--no-deps", "--editable", str(ROOT))
            if build:
                with prefetch_model(environment, progress, command):
                    run_pip_install(environment, progress, *repair, "--no-deps", build)
        stamp.write_text(expected_stamp)
        unfinished.unlink()


def can_run_python(environment: Path, *arguments: str) -> bool:
    python = environment / "bin" / "python"
    return python.exists() and subprocess.run([python, *arguments], capture_output=True).returncode == 0


def create_environment(environment: Path) -> None:
    if importlib.util.find_spec("ensurepip") is None:
        sys.exit("strictserve needs Python's venv module: install it, as with `sudo apt install python3-venv`")
    if not can_run_python(environment, "--version"):
        # Creation was interrupted, or the environment's Python interpreter has been removed.
        for stamp in environment.glob("*.installed"):
            stamp.unlink()
        for directory in ("bin", "lib"):
            shutil.rmtree(environment / directory, ignore_errors=True)
        venv.create(environment, symlinks=True)
    subprocess.run(
        [environment / "bin" / "python", "-m", "ensurepip", "--default-pip"], check=True, stdout=subprocess.DEVNULL
    )


def find_site_packages(environment: Path) -> Path:
    return next(environment.glob("lib/python*/site-packages"))


def announce_build(environment: Path, requirements: Path) -> str | None:
    """Return the llama-cpp-python pin and print a notice if it must be built from source, or else return None."""
    pin = next(line for line in requirements.read_text().splitlines() if line.startswith("llama-cpp-python=="))
    build = f"llama_cpp_python-{pin.partition('==')[2]}"
    if (find_site_packages(environment) / f"{build}.dist-info").exists():
        return None
    list_wheels = [environment / "bin" / "python", "-m", "pip", "cache", "list", "--format=abspath", f"{build}-*"]
    if subprocess.run(list_wheels, capture_output=True).stdout:
        return None
    if not (os.environ.get("CXX") or any(map(shutil.which, ["c++", "g++", "clang++"]))):
        install_command = "xcode-select --install" if sys.platform == "darwin" else "sudo apt install g++"
        sys.exit(f"strictserve needs a C++ compiler to build llama.cpp: install one, as with `{install_command}`")
    print("This builds llama.cpp for your processor, which takes about 3 minutes, once", flush=True)
    return pin


@contextmanager
def show_progress() -> Iterator[Progress]:
    progress, stop_event = Progress(), threading.Event()

    def refresh_progress() -> None:
        while not stop_event.wait(0.25):
            progress.print_status()

    (thread := threading.Thread(target=refresh_progress, daemon=True)).start()
    try:
        yield progress
    finally:
        stop_event.set()
        thread.join()
        progress.clear_line()


@contextmanager
def prefetch_model(environment: Path, progress: Progress, command: list[str]) -> Iterator[None]:
    """Run prefetch.py in the background. Downloads cannot resume, so wait for it on exit unless the build fails."""
    program = [environment / "bin" / "python", ROOT / "scripts" / "prefetch.py", *command]
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1"} | os.environ
    prefetch = subprocess.Popen(program, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=variables, text=True)

    def read_status() -> None:
        for line in prefetch.stdout:
            progress.prefetch_status = line.strip()

    threading.Thread(target=read_status, daemon=True).start()
    try:
        yield
        progress.stage, progress.fraction = "Built", None
        prefetch.wait()
    finally:
        prefetch.kill()


def run_pip_install(environment: Path, progress: Progress, *arguments: str) -> None:
    """Run `pip install` with `arguments`. `--verbose` makes pip forward the build output that `progress` parses."""
    command = [environment / "bin" / "python", "-m", "pip", "install", "--verbose", "--disable-pip-version-check"]
    variables = {"SKBUILD_CMAKE_DEFINE": f"CMAKE_PROJECT_INCLUDE={ROOT / 'scripts' / 'llama.cmake'}"} | os.environ
    log, lines = environment / "install.log", []
    with subprocess.Popen(
        [*command, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=variables, errors="replace"
    ) as pip:
        for line in pip.stdout:
            progress.parse_line(line)
            lines.append(line)
    if pip.returncode != 0:
        log.write_text("".join(lines), errors="replace")
        tail = "".join([line for line in lines if not BUILD_STEP.match(line)][-MAX_ERROR_LINES:])
        sys.exit(
            f"{tail}pip exited with code {pip.returncode}: fix the error above, then rerun the command. "
            f"The full output is in {log}"
        )


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
    except KeyboardInterrupt:
        sys.exit("Interrupted: rerun the command to finish the installation")
