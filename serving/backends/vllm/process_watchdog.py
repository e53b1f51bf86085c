"""`process_watchdog.py COMMAND...` runs a command, and kills it and its descendants when stdin closes.

The parent holds the write end of that pipe, which the kernel closes however the parent exits. Without this, a `kill -9`
would leave vLLM's workers holding the GPU. This process must be a process group leader.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_GRACE_SECONDS = 10


def main(command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited by the command
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    threading.Thread(target=_terminate_on_stdin_eof, args=(child,), daemon=True).start()
    child.wait()
    os.killpg(0, signal.SIGKILL)


def _terminate_on_stdin_eof(child: subprocess.Popen[bytes]) -> None:
    os.read(sys.stdin.fileno(), 1)
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    child.kill()


if __name__ == "__main__":
    main(sys.argv[1:])
