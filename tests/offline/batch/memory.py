"""Measures the peak RSS of `strictserve batch` by row count: `python -m tests.batch.memory 10000 1000000`."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.api.support import NOTE_SCHEMA
from tests.offline.batch.echo import COMMAND


def measure_peak_megabytes(row_count, directory, characters=100):
    source, output, schema = (directory / name for name in (f"{row_count}.csv", f"{row_count}.out.csv", "schema.json"))
    schema.write_text(json.dumps(NOTE_SCHEMA))
    with source.open("w") as file:
        file.write("id,input\n")
        file.writelines(f"{row},{row:x>{characters}}\n" for row in range(row_count))
    with subprocess.Popen([*COMMAND, "batch", source, "-o", output, "--schema", schema]) as process:
        # Poll the RSS, because the peak that the OS reports for a child starts at the parent's RSS.
        child, peak = psutil.Process(process.pid), 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, child.memory_info().rss)
            time.sleep(0.02)
    assert process.returncode == 0
    with output.open(encoding="utf-8-sig") as file:
        next(file)
        for row, line in zip(range(row_count), file, strict=True):
            assert line.startswith(f'"{row}","{row:x>{characters}}","{row:x>{characters}}"')
    return peak / 2**20


if __name__ == "__main__":
    for row_count in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as directory:
            print(f"{row_count:,} rows: {measure_peak_megabytes(row_count, Path(directory)):.1f} MiB")
