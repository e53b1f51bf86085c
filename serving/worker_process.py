"""Calls into a subprocess, for work that must be interruptible or that may crash or exhaust memory.

The parent pickles a tuple of arguments to the worker's stdin. The worker pickles the result to its stdout.
"""

import pickle
import sys
from collections.abc import Callable
from subprocess import PIPE, Popen
from typing import Any


class WorkerExited(Exception):
    """The worker process exited before it returned a result."""


class WorkerProcess(Popen[bytes]):
    def __init__(self, module: str, *arguments: str, **popen_options: Any) -> None:
        super().__init__([sys.executable, "-P", "-m", module, *arguments], stdin=PIPE, stdout=PIPE, **popen_options)

    def call_handler(self, *arguments: object) -> Any:
        """Return the handler's result, or raise it if it is an exception. Leave stdin open for further calls."""
        assert self.stdin and self.stdout
        try:
            self.stdin.write(pickle.dumps(arguments))
            self.stdin.flush()
            result = pickle.load(self.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            self.communicate()
            raise WorkerExited(f"worker process exited with status {self.returncode}") from None
        if isinstance(result, Exception):
            raise result
        return result


def serve_call(handler: Callable[..., object]) -> None:
    """Serve one `call_handler` in the worker. Raise `EOFError` if the parent has closed stdin."""
    assert sys.__stdout__
    sys.stdout = sys.stderr  # a library's `print` must not corrupt the result
    sys.__stdout__.buffer.write(pickle.dumps(handler(*pickle.load(sys.stdin.buffer))))
    sys.__stdout__.buffer.flush()
