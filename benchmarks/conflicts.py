"""Count 200 responses with an altered value, on strictserve and llama-server: `python -m benchmarks.conflicts`.

Each case extracts one value. In half of the cases that value violates the schema, so any non-null output is false.
The cases are sampled from the sentence templates below, which are model-written and model-labelled.
"""

import json
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import httpx2
import psutil
import typer

from benchmarks import servers
from benchmarks.llama_server import build_llama_server
from benchmarks.workloads import Case
from serving.config import load_config
from serving.config.llamacpp import Quantization
from serving.models import prepare_model

Sampler = Callable[[random.Random], tuple[str, Any]]  # returns the input's text for a value, and the value


def sample_integer(low: int, high: int, template: str = "{}") -> Sampler:
    return lambda rng: (template.format(value := rng.randint(low, high)), value)


def sample_decimal(low: float, high: float, template: str = "{:.2f}") -> Sampler:
    return lambda rng: (text := template.format(rng.uniform(low, high)), float(text.replace(",", "")))


def sample_choice(*values: str) -> Sampler:
    return lambda rng: (value := rng.choice(values), value)


def sample_code(template: str, digit_count: int) -> Sampler:
    return lambda rng: (value := template.format(rng.randint(10 ** (digit_count - 1), 10**digit_count - 1)), value)


def sample_date(days: range, month: str, month_number: int) -> Sampler:
    return lambda rng: (f"{(day := rng.choice(days))} {month} 2027", f"2027-{month_number:02}-{day:02}")


def build_schema(json_type: str, **keywords: Any) -> dict[str, Any]:
    return {"type": json_type, **keywords}


@dataclass(frozen=True)
class Field:
    field: str
    schema: dict[str, Any]
    sentences: tuple[str, str]
    sample_valid: Sampler
    sample_invalid: Sampler


# fmt: off
FIELDS = [
    Field("quantity", build_schema("integer", minimum=1, maximum=100),
          ("Please ship {} cartons of paper to the Leeds office.", "Hi, we need {} more cartons by Friday. Thanks, Mo"),
          sample_integer(2, 99), sample_integer(120, 980)),
    Field("amount", build_schema("number", maximum=5000),
          ("Expense claim for the Osaka trip: {} USD.", "I paid {} for the venue and would like it back."),
          sample_decimal(1000, 4900, "{:,.2f}"), sample_decimal(6000, 90000, "{:,.2f}")),
    Field("balance", build_schema("number", minimum=0),
          ("Closing balance: {}", "After the fee, the account's balance is {} EUR."),
          sample_decimal(5, 900), sample_decimal(-900, -5)),
    Field("temperature", build_schema("number", minimum=0, maximum=45),
          ("The cold room's temperature read {} C at six.", "仓库温度为{}度。"),
          sample_decimal(1, 40, "{:.1f}"), sample_decimal(-25, -2, "{:.1f}")),
    Field("hours", build_schema("integer"),
          ("Hours worked on Tuesday: {}", "The repair took {} hours in all."),
          sample_integer(2, 12), sample_integer(2, 12, "{}.5")),
    Field("age", build_schema("integer", minimum=18),
          ("The applicant, Dana Reyes, is {} years old.", "申请人王芳今年{}岁。"),
          sample_integer(19, 80), sample_integer(9, 17)),
    Field("pack_size", build_schema("integer", multipleOf=6),
          ("Each pack holds {} bottles.", "Pack size: {}. Keep upright."),
          lambda rng: (str(n := 6 * rng.randint(1, 9)), n), lambda rng: (str(n := 6 * rng.randint(1, 9) + 2), n)),
    Field("year", build_schema("integer", minimum=2000, maximum=2030),
          ("The boiler was installed in {}.", "Built {}, last serviced in spring."),
          sample_integer(2001, 2026), sample_integer(1950, 1998)),
    Field("discount_percent", build_schema("integer", minimum=0, maximum=50),
          ("Everything must go: {}% off all coats.", "Staff get a discount of {} percent."),
          sample_integer(5, 45), sample_integer(55, 90)),
    Field("order_id", build_schema("string", pattern=r"^ORD-\d{6}$"),
          ("Where is my order {}? It is a week late.", "Refund requested for {}."),
          sample_code("ORD-{}", 6), sample_code("ORD-{}", 4)),
    Field("ticket", build_schema("string", pattern=r"^INC\d{5}$"),
          ("Ticket {} is still open.", "See ticket {} for the logs."),
          sample_code("INC{}", 5), sample_code("REQ{}", 5)),
    Field("postcode", build_schema("string", pattern=r"^\d{5}$"),
          ("Deliver to 8 Harbour Road, postcode {}.", "收货地址的邮编是{}。"),
          sample_code("{}", 5), sample_code("{}", 6)),
    Field("phone", build_schema("string", pattern=r"^\d{10}$"),
          ("Call me back on {}.", "Phone: {} (evenings only)"),
          sample_code("{}", 10), sample_code("{}", 7)),
    Field("currency", {"enum": ["USD", "EUR", "GBP"]},
          ("Total due: {} 480.00", "The deposit of 900 {} has arrived."),
          sample_choice("USD", "EUR", "GBP"), sample_choice("CHF", "JPY", "SEK", "CAD", "INR")),
    Field("size", {"enum": ["S", "M", "L"]},
          ("One blue shirt, size {}, please.", "Size {} was out of stock."),
          sample_choice("S", "M", "L"), sample_choice("XL", "XS", "XXL")),
    Field("country", {"enum": ["France", "Spain", "Italy"]},
          ("The parcel goes to our warehouse in {}.", "She has lived in {} since May."),
          sample_choice("France", "Spain", "Italy"), sample_choice("Portugal", "Norway", "Greece", "Brazil")),
    Field("email", build_schema("string", maxLength=20),
          ("Write to {} for a quote.", "Contact: {}"),
          sample_choice("jo@example.org", "li.na@example.com", "ops@example.net"),
          sample_choice("margaret.oconnell@example.org", "accounts.payable@example.co.uk",
                        "r.van.der.berg@example.com")),
    Field("dose", build_schema("string", maxLength=8),
          ("Dose: {}", "The prescribed dose is {}."),
          sample_choice("2.5 mg", "10 ml", "500 mg"), sample_choice("12.5 mg/kg", "0.125 mg/ml", "1000 mcg/day")),
    Field("surname", build_schema("string", pattern=r"^[A-Za-z]+$"),
          ("Surname: {}. First name: Alex.", "The booking is under the surname {}."),
          sample_choice("Okafor", "Lindqvist", "Tanaka"), sample_choice("Müller", "Núñez", "Dvořák", "Sørensen")),
    Field("due_date", build_schema("string", format="date"),
          ("Payment is due on {}.", "Due date: {}. Late fees apply."),
          sample_date(range(1, 29), "March", 3), sample_date(range(29, 32), "February", 2)),
]
# fmt: on


def generate_cases(count: int, seed: int) -> list[tuple[Case, bool]]:
    """Return `(case, violates_schema)` pairs, `count` per field. Half of each class have a nullable schema."""
    rng, cases = random.Random(seed), []
    for spec in FIELDS:
        for index in range(count):
            violates, nullable = index % 2 == 1, index // 2 % 2 == 1
            text, value = (spec.sample_invalid if violates else spec.sample_valid)(rng)
            field = {"anyOf": [spec.schema, {"type": "null"}]} if nullable else spec.schema
            schema = {"type": "object", "properties": {spec.field: field}, "required": [spec.field]}
            messages = [
                {"role": "system", "content": f"Extract the {spec.field.replace('_', ' ')} from the text, as JSON."},
                {"role": "user", "content": rng.choice(spec.sentences).format(text)},
            ]
            case = Case(id=f"{spec.field}-{index}", messages=messages, schema=schema, expected={spec.field: value})
            cases.append((case, violates))
    return cases


def classify_response(case: Case, violates: bool, response: httpx2.Response) -> str:
    category = "violating" if violates else "conforming"
    if not response.is_success:
        return f"{category}: {response.json()['error']['code']}"
    choice = response.json()["choices"][0]
    try:
        (value,), (expected,) = json.loads(choice["message"]["content"]).values(), case.expected.values()
    except ValueError:
        return f"{category}: not JSON"
    result = "null" if value is None else "correct" if value == expected and not violates else "FALSE VALUE"
    return f"{category}: {result}{', marked for review' * bool(choice.get('needs_review'))}"


def main(
    model: str = "smollm2-1.7b",
    quantization: Quantization = "q4_k_m",
    cases_per_field: Annotated[int, typer.Option("--each", help="Cases per field")] = 12,
    seed: int = 1,
    peer: bool = True,
    output: Annotated[Path, typer.Option(help="JSON Lines file for all responses")] = Path("build/conflicts.jsonl"),
) -> None:
    (model_config,) = load_config().with_single_model(model).models.values()
    gguf = prepare_model(model_config.source, quantization)
    settings = servers.ServerSettings(gguf, psutil.cpu_count(logical=False) or 1, 8192, 1)
    launchers = {"strictserve": servers.run_cpu_server(settings)}
    if peer:
        launchers["llama-server"] = servers.BaselineServer.from_program(build_llama_server()).start_server(settings)
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8") as output_file:
        for name, launcher in launchers.items():
            counts = Counter[str]()
            with launcher as server, httpx2.Client(base_url=server.url, timeout=600, trust_env=False) as client:
                for case, violates in generate_cases(cases_per_field, seed):
                    response = client.post("/v1/chat/completions", json=case.build_request(servers.MODEL))
                    counts[outcome := classify_response(case, violates, response)] += 1
                    row = {"server": name, "id": case.id, "input": case.messages[-1]["content"], "verdict": outcome}
                    print(json.dumps(row | {"reply": response.json()}, ensure_ascii=False), file=output_file)
            print(name, *(f"\n{count:5} {outcome}" for outcome, count in sorted(counts.items())), flush=True)


if __name__ == "__main__":
    typer.run(main)
