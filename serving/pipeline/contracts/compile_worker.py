"""The schema sandbox's worker: `python -m serving.pipeline.contracts.compile_worker SECONDS MEGABYTES`.

It compiles each `(compiler, definition)` in a forked child, and returns "ok" or the name of the exceeded limit. A
thread could be neither killed nor measured, and native code may hold the GIL.
"""

import multiprocessing
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

import grammars
from serving.worker_process import serve_call

_POLL_SECONDS = 0.02
_WARMUP_SCHEMA = {"properties": {"text": {"type": "string", "pattern": r"^\w+$"}, "list": {"items": {"minimum": 0}}}}


def main(max_cpu_seconds: float, max_megabytes: float) -> None:
    _compile_definition(grammars.json_schema, _WARMUP_SCHEMA)  # so that each child inherits the compiler's tables
    _compile_definition(grammars.regex, "a+")
    max_rss_bytes = psutil.Process().memory_info().rss + max_megabytes * 2**20
    with suppress(EOFError, BrokenPipeError):  # the server has exited
        while True:
            serve_call(partial(_compile_in_fork, max_cpu_seconds, max_rss_bytes))


def _compile_in_fork(max_cpu_seconds: float, max_rss_bytes: float, *arguments: object) -> str:
    child = multiprocessing.get_context("fork").Process(target=_compile_definition, args=arguments)
    child.start()
    try:
        while True:
            child.join(_POLL_SECONDS)
            if child.exitcode is not None:  # native code aborts when allocation fails
                return "ok" if child.exitcode == 0 else "compile_megabytes"
            with suppress(psutil.ZombieProcess):
                process = psutil.Process(child.pid)
                if process.memory_info().rss > max_rss_bytes:
                    return "compile_megabytes"
                if sum(process.cpu_times()[:2]) > max_cpu_seconds:  # CPU time, so that load does not matter
                    return "compile_seconds"
    finally:
        child.kill()
        child.join()
        child.close()


def _compile_definition(compiler: Callable[[Any], grammars.Contract], definition: Any) -> None:
    """Run every compilation step that the server may run. Importing them from the pipeline would cost 20 MiB."""
    try:
        contract = compiler(definition)
        _ = contract.gbnf, contract.lark, contract.outline
        if contract.schema is None:
            contract.byte_matcher()
    except MemoryError:
        sys.exit(1)
    except Exception:
        return  # the server will raise and report the same error


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
