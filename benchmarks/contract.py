"""Extract all person names from a long PDF contract: `python -m benchmarks.contract --pages 25 250`.

The PDF is generated from the model-written sentences below, so the labels are model-labelled. At any length it mentions
the same 20 people one to three times each, with companies, locations and roles as distractors.
"""

import argparse
import json
import tempfile
import time
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from fpdf import FPDF

import serving
from serving.config.loader import read_yaml

_SETTINGS = ("part_size", "max_tokens", "on_limit")
_PAGE_CHARACTERS = 2800
_GIVEN_NAMES = """Amara Boris Chen Dolores Emeka Fiona Gustavo Hana Ivan Jamila Kwame Leila Marek Nadia Oliver Priya
Rosa Sam Teresa Yusuf"""
_FAMILY_NAMES = """Okafor Lindqvist Wei Ibarra Nwosu MacLeod Pereira Sato Petrenko Haddad Boateng Farahani Nowak Rahman
Hale Rao Delgado Obi Vogel Demir"""
_PEOPLE = [
    f"{given_name} {family}" for given_name, family in zip(_GIVEN_NAMES.split(), _FAMILY_NAMES.split(), strict=True)
]
_MENTIONS = (
    "Notices under this clause go to {person}, {role} of {firm}.",
    "{party} appoints {person} as its {role} for the {thing}.",
    "Any change to the {thing} needs the written approval of {person}.",
    "The {thing} was inspected at {place} by {person}, who found no defect.",
    "If the parties cannot agree, {person} shall decide the matter as an expert.",
    "This schedule was signed for {firm} by {person}.",
)
_SENTENCES = (
    "{party} shall keep the {thing} in good order, and shall replace it within {days} days if it fails.",
    "Nothing in this clause limits the liability of {firm} for fraud or for wilful default.",
    "The {role} may inspect the {thing} at {place} after giving {days} days of notice in writing.",
    "{party} shall pay each undisputed invoice within {days} days of the date on which it is received.",
    "Risk in the {thing} passes on delivery to {place}, and title passes when the price is paid in full.",
    "{party} may not assign its rights in the {thing} without consent, which shall not be unreasonably withheld.",
    "Records of the {thing} shall be kept for six years, and shown to the {role} on request.",
    "A delay of more than {days} days entitles the other party to end this agreement by notice.",
    "{firm} shall hold insurance for the {thing} with an insurer of good standing.",
    "Confidential information may be disclosed only as the law or a court at {place} requires.",
    "No waiver of a right under this clause is effective unless it is in writing.",
    "{party} shall comply with the Data Protection Act and with every other law that applies to the {thing}.",
)
_SLOTS = {
    "party": ("The Supplier", "The Customer", "The Guarantor", "Each party"),
    "firm": ("Harbour Freight Lines Ltd", "Northgate Holdings plc", "Morgan Tooling GmbH"),
    "role": ("Project Manager", "Finance Director", "Compliance Officer", "Site Engineer"),
    "thing": ("equipment", "software", "warehouse", "delivery plan", "test rig", "service report"),
    "place": ("Leeds", "Rotterdam", "Victoria Dock", "St Albans"),
    "days": ("7", "14", "30", "60"),
}
SCHEMA = {
    "type": "object",
    "properties": {
        "people": {
            "description": "The full name of every person who is named in the text",
            "type": "array",
            "items": {"type": "string", "x-verbatim": True},
            "uniqueItems": True,
        }
    },
    "required": ["people"],
}
# Shares no wording with the contract, like a task that a user would write.
_TASK = {
    "schema": SCHEMA,
    "system": "List the people who are named in the text. Firms, places and job titles are not people.",
    "prompt": "{{ input }}\n\nWhich people are named in this text? If there are none, write an empty list.",
    "examples": [
        {
            "input": "The Tenant pays rent to Elm Estates Ltd. Keys are held by Joan Pike, the Caretaker, in York.",
            "output": {"people": ["Joan Pike"]},
        },
        {
            "input": "The Landlord and the Managing Agent may enter the flat in Bath. Acme Bank plc holds the deposit.",
            "output": {"people": []},
        },
        {
            "input": "Repairs are approved by Tom Reyes. The Surveyor reports yearly. Witnessed by Mina Kapoor.",
            "output": {"people": ["Tom Reyes", "Mina Kapoor"]},
        },
    ],
}


def generate_pages(pages: int, people: list[str], rng: Random) -> list[str]:
    def generate_sentence(templates: tuple[str, ...], **overrides: str) -> str:
        return rng.choice(templates).format(**{name: rng.choice(words) for name, words in _SLOTS.items()}, **overrides)

    clauses: list[list[list[str]]] = [[] for _ in range(pages)]
    for page in clauses:
        while sum(len(text) for clause in page for text in clause) < _PAGE_CHARACTERS:
            page.append([generate_sentence(_SENTENCES) for _ in range(rng.randint(3, 5))])
    for person in people:
        for _ in range(rng.randint(1, 3)):
            clause = rng.choice(rng.choice(clauses))
            clause.insert(rng.randint(0, len(clause)), generate_sentence(_MENTIONS, person=person))
    return [
        "\n\n".join(f"{number}.{index} {' '.join(clause)}" for index, clause in enumerate(page, 1))
        for number, page in enumerate(clauses, 1)
    ]


def write_pdf(path: Path, pages: list[str]) -> None:
    document = FPDF()
    document.set_font("times", size=10)
    for page in pages:
        document.add_page()
        document.multi_cell(0, 4, page)
    document.output(str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, nargs="+", default=[25, 250])
    parser.add_argument("--people", type=int, default=len(_PEOPLE))
    parser.add_argument("--model")
    parser.add_argument("--config", type=Path, default=Path(__file__).parents[1] / "models.yaml")
    parser.add_argument("--asking", nargs="+", choices=["schema", "task"], default=["schema", "task"])
    parser.add_argument("--part-size", type=int, help="by default, a text that fits the context is not chunked")
    parser.add_argument("--max-tokens", type=int, help="per chunk")
    parser.add_argument("--on-limit", choices=["error", "close"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    people = _PEOPLE[: arguments.people]
    options: Any = {name: value for name in _SETTINGS if (value := getattr(arguments, name))}

    print("| mode | pages | precision | recall | F1 | seconds | per page | uncached tokens | false positives |")
    print("| --- " * 9 + "|")
    with tempfile.TemporaryDirectory() as directory:
        file, config = Path(directory, "contract.pdf"), Path(directory, "models.yaml")
        config.write_text(json.dumps(read_yaml(arguments.config) | {"tasks": {"people": _TASK}}))
        with serving.load(arguments.model, config=config) as model:
            for pages, mode in product(arguments.pages, arguments.asking):
                write_pdf(file, generate_pages(pages, people, Random(arguments.seed)))
                started = time.perf_counter()
                try:
                    reply = model.reply("people" if mode == "task" else SCHEMA, file, **options)
                except serving.ServingError as error:
                    print(f"| {mode} | {pages} | 0 | 0 | 0 | | | | failed: {str(error)[:200]} |", flush=True)
                    continue
                seconds, extracted, usage = time.perf_counter() - started, reply.data["people"], reply.usage
                correct_count = len(set(extracted) & set(people))
                precision, recall = correct_count / max(len(extracted), 1), correct_count / len(people)
                scores = precision, recall, 2 * correct_count / (len(extracted) + len(people))
                cells = " | ".join(f"{value:.2f}" for value in (*scores, seconds, seconds / pages))
                false_positives = [person[:40] for person in extracted if person not in people][:8]
                tokens = usage.total_tokens - usage.cached_tokens
                print(f"| {mode} | {pages} | {cells} | {tokens} | {false_positives} |", flush=True)


if __name__ == "__main__":
    main()
