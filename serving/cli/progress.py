"""Progress reporting on stderr: a progress bar on a TTY, otherwise periodic log lines."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LOG_INTERVAL_SECONDS = 15


class ProgressReporter:
    def __init__(self) -> None:
        description = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), description)
        console = Console(stderr=True)
        self._bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, speed_estimate_period=300)
        self._last_log_time = time.monotonic()

    def update(self, completed: int, total: int, description: str) -> None:
        if not self._bar.console.is_interactive:
            if time.monotonic() - self._last_log_time >= _LOG_INTERVAL_SECONDS:
                self._last_log_time = time.monotonic()
                print(f"{completed:,} of {total:,}, {description}", file=sys.stderr)
        elif self._bar.task_ids:
            self._bar.update(self._bar.task_ids[0], completed=completed, description=description)
        else:  # start lazily, because a model download displays its own progress bar
            self._bar.add_task(description, total=total, completed=completed)
            self._bar.start()

    def close(self) -> None:
        if self._bar.task_ids:
            self._bar.stop()
