"""Run all steps of docs/guide.md in order. The small model's outputs differ from those on the page."""

import csv
import json
import shlex
import sys
from contextlib import ExitStack

import pytest

from tests.docs.pages import (
    BASH,
    DOCUMENTED_URL,
    GUIDE,
    ROOT,
    iter_code_blocks,
    iter_guide_steps,
    run_example,
    run_server,
)

INVOICES = ROOT / "examples/invoices"
EXIT_ROWS_FAILED = 3


def test_guide_blocks_match_example_files():
    guide_blocks = [block for page, _, _, block in iter_code_blocks() if page == GUIDE]
    assert (INVOICES / "inbox/alder.txt").read_text() in guide_blocks
    assert any("class Invoice" in block and block in (INVOICES / "schema.py").read_text() for block in guide_blocks)


@pytest.mark.slow
def test_guide_steps_run_end_to_end(clone, environment):
    url, replies = DOCUMENTED_URL, []
    with ExitStack() as servers:
        for language, code in iter_guide_steps():
            match shlex.split(code, comments=True) if language == "sh" else None:
                case None:
                    run_example([sys.executable], code, clone, environment, url)
                case ["strictserve", "serve", *_] as command:
                    url = servers.enter_context(run_server(command, clone, environment))
                case ["strictserve", "batch", *_]:
                    run_example(BASH, code, clone, environment, url, exit_codes=(0, EXIT_ROWS_FAILED))
                case ["curl", *_]:
                    replies.append(json.loads(run_example(BASH, code, clone, environment, url)))
                case _:
                    run_example(BASH, code, clone, environment, url)

    with (clone / "invoices.csv").open(encoding="utf-8-sig", newline="") as output:
        rows = list(csv.DictReader(output))
    assert [row["file"] for row in rows] == sorted(file.name for file in (INVOICES / "inbox").iterdir())
    assert all(bool(row["data.date"]) != bool(row["error"]) for row in rows)
    assert sum(bool(row["error"]) for row in rows) < len(rows) / 2
    assert [list(reply.get("data", reply)) for reply in replies] == [["vendor", "date", "order", "total", "currency"]]
