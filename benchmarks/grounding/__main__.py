"""`run` saves a server's responses to one split, `score` reports on saved responses, and `check` needs no model."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from threading import Lock
from typing import Annotated, Any, Literal

import httpx2
import psutil
import typer

import grammars
from benchmarks import servers
from benchmarks.grounding.scoring import Document, Split, format_report, read_documents, score_response
from benchmarks.llama_server import build_llama_server
from benchmarks.workloads import Case
from serving.config import load_config
from serving.config.llamacpp import Quantization
from serving.decoding.grounding.checker import GroundingChecker
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.lexicon import load_lexicon
from serving.models import prepare_model

# The schema is in the system message, because llama-server does not show `response_format` to the model.
_INSTRUCTION = "Extract the document's details, with null for any not stated. Reply with JSON that follows this schema:"
_TIMEOUT_SECONDS = 600

app = typer.Typer(help=__doc__, add_completion=False)


def read_responses(path: Path) -> dict[str, dict[str, Any]]:
    return {row["id"]: row for row in map(json.loads, path.read_bytes().splitlines())}


def send_documents(documents: list[Document], url: str, model: str, clients: int, output: Path) -> None:
    lock = Lock()

    def send_document(document: Document) -> None:
        instruction = f"{_INSTRUCTION}\n{json.dumps(document.json_schema)}"
        messages = [{"role": "system", "content": instruction}, {"role": "user", "content": document.input}]
        case = Case(id=document.id, messages=messages, schema=document.json_schema)
        response = client.post("/v1/chat/completions", json=case.build_request(model))
        is_json = "json" in response.headers.get("content-type", "")
        row = {"id": document.id, "status": response.status_code, "body": response.json() if is_json else response.text}
        with lock, output.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, ensure_ascii=False) + "\n")

    with (
        httpx2.Client(base_url=url, timeout=_TIMEOUT_SECONDS, trust_env=False) as client,
        ThreadPoolExecutor(clients) as pool,
    ):
        list(pool.map(send_document, documents))


@app.command("run")
def run_split(
    split: Split,
    output: Annotated[Path, typer.Argument(help="JSON Lines; documents that it already holds are skipped")],
    server: Literal["strictserve", "llama-server"] = "strictserve",
    url: Annotated[str | None, typer.Option(help="A running server, without /v1, instead of starting one")] = None,
    model: Annotated[str, typer.Option(help="With --url, the name that the server gives it")] = "smollm2-1.7b",
    quantization: Quantization = "q4_k_m",
    peer: Annotated[Path | None, typer.Option(help="A llama-server binary, instead of building one")] = None,
    clients: Annotated[int, typer.Option(min=1)] = 1,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first N documents, which are shuffled")] = None,
) -> None:
    """Send the documents of `split` to `server`, and save each response to `output`."""
    output.parent.mkdir(parents=True, exist_ok=True)
    output.touch()
    saved_responses = read_responses(output)
    pending = [document for document in read_documents(split)[:limit] if document.id not in saved_responses]
    if not pending:
        return
    if url:
        context = nullcontext(servers.Server(url))
    else:
        (config,) = load_config().with_single_model(model).models.values()
        thread_count = psutil.cpu_count(logical=False) or 1
        setting = servers.ServerSettings(prepare_model(config.source, quantization), thread_count, 8192, clients)
        start_server = (
            servers.run_cpu_server
            if server == "strictserve"
            else servers.BaselineServer.from_program(peer or build_llama_server()).serve
        )
        context = start_server(setting)
    with context as running:
        send_documents(pending, running.url, model if url else servers.MODEL, clients, output)


@app.command("score")
def score_files(
    paths: list[Path],
    list_faults: Annotated[bool, typer.Option("--list", help="Print each faulty reply, with its document")] = False,
) -> None:
    """Print the scores of the response files in `paths`, which `run` saved."""
    documents = {document.id: document for document in read_documents("development") + read_documents("held-out")}
    for path in paths:
        totals = Counter[str]()
        for document_id, row in sorted(read_responses(path).items()):
            document = documents[document_id]
            counts, faults = score_response(document, row["status"], row["body"])
            totals += counts
            if list_faults and faults:
                print(f"{document_id} {document.locale} {document.input!r}", *faults, sep="\n    ")
        print(f"{path}: {totals['replies']} replies\n{format_report(totals)}\n")


@app.command("check")
def check_labels(split: Split) -> None:
    """Ground each label of `split` as a reply, without a model, and report the mark count and CPU time."""
    documents = read_documents(split)
    load_lexicon()
    results = [(document, *check_label_grounding(document, document.input)) for document in documents]
    marked_count = sum(is_marked and not document.ambiguous for document, is_marked, _ in results)
    print(f"Marked, apart from ambiguity: {marked_count} of {sum(not document.ambiguous for document in documents)}")
    print(f"Mean time: {1000 * sum(seconds for *_, seconds in results) / len(results):.2f} ms")
    corpus = "\n\n".join(document.input for document in documents)
    for length in (10_000, 100_000, 1_000_000):
        _, seconds = check_label_grounding(documents[0], (corpus * (length // len(corpus) + 1))[:length])
        print(f"Input of {length:,} characters: {1000 * seconds:.0f} ms")


def check_label_grounding(document: Document, text: str) -> tuple[bool, float]:
    """Return whether the label of `document` is marked or corrected against `text`, and the CPU seconds."""
    contract, start = grammars.compile(document.json_schema), time.process_time()
    result = GroundingChecker(contract, InputIndex(text)).check_reply(json.dumps(document.expected), document.expected)
    return bool(result.interventions or result.conflict), time.process_time() - start


if __name__ == "__main__":
    app()
