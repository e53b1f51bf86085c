"""If each chunk's reply is correct, the merged value equals the value of the whole input."""

import json
import random
import re
from datetime import datetime
from pathlib import Path

import pytest

from serving.errors import ContextLengthExceeded
from serving.types.generation import Delta, FinishEvent, Usage
from tests.api.support import ScriptedBackend, create_pipeline, run_test_server

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())
STRING, NUMBER = {"type": "string"}, {"type": "number"}
ROW = {"type": "object", "properties": {"item": STRING, "amount": NUMBER}, "required": ["item", "amount"]}
NAMES = ["Tea", "Tea", "Tea", "tea", "Green Tea", "Tea cake", "Steak"]
AMOUNTS = {"5": 5, "1": 1, "12": 12, "1,000.50": 1000.5, "(3,750.00)": -3750, "76.40-": -76.4}
AMOUNT = r"(\(3,750\.00\)|1,000\.50|76\.40-|\d+)"


class ExactBackend(ScriptedBackend):
    """Replies with `extract_value(source)`, and classifies every item as positive."""

    extract_value = max_length = None

    async def generate(self, generation):
        if generation.contract.schema is None:
            yield Delta("It is a thing.\nYes")
        elif self.max_length and len(generation.input_text) > self.max_length:
            raise ContextLengthExceeded("The prompt is too long.")
        else:
            self.requests.append(generation)
            yield Delta(json.dumps(self.extract_value(generation.input_text)))
        yield FinishEvent("stop", Usage(10, 1), self.name)


@pytest.fixture(scope="module")
def backend():
    return ExactBackend()


@pytest.fixture(scope="module")
def generate_reply(backend):
    def post_request(body, extract_value, max_length=None):
        backend.requests, backend.extract_value, backend.max_length = [], extract_value, max_length
        response = http.post("/v1/generate", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    with run_test_server(create_pipeline({"m": backend})) as http:
        yield post_request


def build_schema(item_schema):
    return {"type": "object", "properties": {"rows": {"type": "array", "items": item_schema}}, "required": ["rows"]}


def build_extractor(pattern, parse_item, key="rows"):
    return lambda text: {key: [parse_item(*match.groups()) for match in re.finditer(pattern, text)]}


def parse_row(item, amount):
    return {"item": item, "amount": AMOUNTS[amount]}


def parse_dated_row(day, amount):
    return {"date": str(datetime.strptime(day, "%d %b %Y").date()), "amount": float(amount.replace(",", ""))}


CASE_EXTRACTORS = {
    "table-header-split-a": build_extractor(
        r"(\w+) \| \d+ \| (\d+)", lambda name, hours: {"name": name, "overtime_hours": int(hours)}, "staff"
    ),
    "split-repeat-across-parts": build_extractor(r"<(\w+)>", str),
    "split-case": build_extractor(r"<(\w+)>", str),
    "split-doubled-12": build_extractor(r"(\d+ Jan 2026)  (\S+)", parse_dated_row),
    "split-doubled-substring": build_extractor(
        r"(\S+) \| (.+) \| (\d+)", lambda day, item, amount: {"date": day, "item": item, "amount": int(amount)}
    ),
    "split-nums-small": build_extractor(r"reading (\d+) units", int),
}


@pytest.mark.parametrize("name", CASE_EXTRACTORS)
def test_regression_case_merges_to_expected_value(generate_reply, name):
    reply = generate_reply(CASES[name], CASE_EXTRACTORS[name])
    assert (reply["data"], reply.get("needs_review")) == (CASE_EXTRACTORS[name](CASES[name]["input"]), None)


def test_each_chunk_has_the_header_and_spans_refer_to_the_input(generate_reply, backend):
    body = CASES["table-header-split-a"]
    reply = generate_reply(body, CASE_EXTRACTORS["table-header-split-a"])
    header, *rows = body["input"].splitlines()
    assert {request.input_text.splitlines()[0] for request in backend.requests} == {header}
    assert sum(len(request.input_text.splitlines()) - 1 for request in backend.requests) == len(rows)
    for index, row in enumerate(rows):
        assert reply["spans"][f"/staff/{index}/overtime_hours"][1] == body["input"].index(row) + len(row)


@pytest.mark.parametrize("wrong_total", [42, 977])
def test_labelled_total_omits_interventions_of_discarded_value(generate_reply, wrong_total):
    def extract_invoice(text):
        rows = re.findall(r"(?m)^(?!Total)(.+) (\d+\.00)$", text)
        return {
            "number": "EX-301" if "EX-301" in text else None,
            "lines": [{"item": item, "amount": float(amount)} for item, amount in rows],
            "total": 1020 if "Total" in text else wrong_total,
        }

    reply = generate_reply(CASES["split"], extract_invoice)
    assert reply["data"] == extract_invoice(CASES["split"]["input"])
    assert (list(reply["disagreements"]), reply["interventions"]) == (["/total"], [])


def test_labelled_total_replaces_a_line_amount_when_its_chunk_returns_null(generate_reply):
    def extract_invoice(text):
        return {"number": "EX-301", "lines": [], "total": None if "Total" in text else 42}

    reply = generate_reply(CASES["split"], extract_invoice)
    assert [candidate["value"] for candidate in reply["disagreements"]["/total"]] == [1020, 42]
    assert (reply["data"]["total"], reply["needs_review"]) == (1020, True)


def test_chunks_use_format_conventions_of_full_input(generate_reply):
    text = "Miete 2.000,00 EUR\n\n" + "Nichts weiter zu berichten. " * 20 + "\n\nKaution <18.500> EUR"
    body = {"schema": build_schema(NUMBER), "input": text, "part_size": 200}
    assert generate_reply(body, build_extractor(r"<(.+)>", float))["data"] == {"rows": [18500]}


# The preamble, the template of one item, the pattern that finds it, the item's schema, and its parser.
LAYOUTS = {
    "table": ("Item | Amount\n", "{0} | {1}\n", rf"(?m)^(.+) \| {AMOUNT}\s", ROW, parse_row),
    "headerless": ("", "{0}  {1}\n", rf"(?m)^(.+)  {AMOUNT}\s", ROW, parse_row),
    "records": (
        "Orders\n",
        "Item: {0}\nNote: none\nAmount: {1}\n",
        rf"Item: (.+?)\s+Note: none\s+Amount: {AMOUNT}",
        ROW,
        parse_row,
    ),
    "paragraphs": ("", "Item: {0}\nAmount: {1}\n\n", rf"Item: (.+?)\s+Amount: {AMOUNT}", ROW, parse_row),
    "double_spaced": ("", "Item {0}\n\nAmount {1}\n\n", rf"Item (.+?)\s+Amount {AMOUNT}", ROW, parse_row),
    "unlabelled": ("", "{0}\n{1}\n", rf"(?m)^([A-Za-z ]+)\s+{AMOUNT}", ROW, parse_row),
    "prose": (
        "",
        "We bought <{0}> today. It cost {1} in all. {2}",
        rf"<([\w ]+)> today\. It cost {AMOUNT} in",
        ROW,
        parse_row,
    ),
    "strings": ("", "We bought <{0}> and no Tea. {2}", r"<([\w ]+)>", STRING, str),
    "lines": ("", "{0}\n", r"([A-Za-z ]+)", STRING, str),
    "numbers": ("", "Meter 12 shows {1} units, ", rf"shows {AMOUNT} units", NUMBER, AMOUNTS.get),
    "chinese": ("", "今天买了「{0}」，花了{1} 元。", rf"「([\w ]+)」，花了{AMOUNT} 元", ROW, parse_row),
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_merged_value_equals_unchunked_value(generate_reply, layout, seed):
    rng = random.Random(f"{layout}{seed}")
    preamble, template, pattern, item_schema, parse_item = LAYOUTS[layout]
    names, amounts = rng.sample(NAMES, rng.choice([1, 3, 7])), rng.sample(list(AMOUNTS), rng.choice([1, 2, 6]))
    item_count = 150 if layout == "lines" else 60
    text = preamble + "".join(
        template.format(rng.choice(names), rng.choice(amounts), "Nothing else happened. " * rng.randrange(3))
        for _ in range(item_count)
    )
    if seed % 3 == 1:
        text = text.replace("\n", "\r\n")
    elif seed % 3 == 2:
        text = re.sub("\n", lambda _: rng.choice(["\n"] * 9 + ["\f", "\n\f"]), text)
    size, max_length = (rng.randint(600, 900), 420) if seed % 2 else (rng.choice([200, 230, 333, 500]), None)
    extract_value = build_extractor(pattern, parse_item)
    expected = extract_value(text.replace("\f", "\n"))
    assert len(expected["rows"]) == item_count
    body = {"schema": build_schema(item_schema), "input": text, "part_size": size}
    reply = generate_reply(body, extract_value, max_length)
    assert reply["data"] == expected
    assert (reply.get("disagreements"), reply["interventions"]) == (None, [])
