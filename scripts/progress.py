"""Show pip's progress as a bar on a terminal, or as periodic log lines elsewhere. Standard library only."""

import re
import shutil
import sys
import time

_LOG_INTERVAL_SECONDS = 15
_BAR_WIDTH = 20  # characters
BUILD_STEP = re.compile(r"\s*\[ *(\d+)(?:/(\d+)|%)\] ")  # the progress prefixes of Ninja and Make
_STAGES = {
    r"Collecting ([\w.-]+)": r"Fetching \1",
    r".*Configuring CMake": "Configuring the build",
    r"Installing collected packages": "Unpacking",
}


class Progress:
    def __init__(self) -> None:
        self.stage = "Starting"
        self.fraction: float | None = None
        self.prefetch_status = ""  # from the concurrent model download
        self._start_time = self._last_print_time = time.monotonic()
        self._is_terminal = sys.stdout.isatty()

    def parse_line(self, line: str) -> None:
        """Update the stage and the completed fraction from one `line` of `pip install --verbose`."""
        if step := BUILD_STEP.match(line):
            self.stage, self.fraction = "Compiling", int(step[1]) / max(int(step[2] or 100), 1)
        for pattern, stage in _STAGES.items():
            if match := re.match(pattern, line):
                self.stage, self.fraction = match.expand(stage), None

    def print_status(self) -> None:
        now = time.monotonic()
        minutes, seconds = divmod(int(now - self._start_time), 60)
        fields = [f"{minutes}:{seconds:02}", self.stage]
        if self.fraction is not None:
            bar = f"[{'#' * int(self.fraction * _BAR_WIDTH):-<{_BAR_WIDTH}}] " if self._is_terminal else ""
            fields.append(f"{bar}{self.fraction:.0%}")
        line = "  " + " ".join(fields) + (f"; {self.prefetch_status}" if self.prefetch_status else "")
        if self._is_terminal:
            print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\033[K", end="", flush=True)
        elif now - self._last_print_time >= _LOG_INTERVAL_SECONDS:
            self._last_print_time = now
            print(line, flush=True)

    def clear_line(self) -> None:
        if self._is_terminal:
            print("\r\033[K", end="", flush=True)
