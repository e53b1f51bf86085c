"""Time each feature and interface on a real model, with a small job and with one ten times larger.

    python -m benchmarks.wide                                  # each feature, and each interface, once
    python -m benchmarks.wide --features enum verbatim         # through /v1/generate
    python -m benchmarks.wide --features enum --interfaces all # any subset of the matrix

Every row has a unique synthetic schema and text, so all caches are cold. "Outside" is wall time minus forward passes.
It includes the client and, for a command, Python's startup and the model load.
"""

import argparse
import asyncio
import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from random import Random
from typing import Any

import httpx2
import uvicorn

import serving
from benchmarks.pass_timer import get_timed_command, read_passes, record_passes
from serving.api.app import create_app
from serving.api.server import create_listener
from serving.client.blocking import BlockingClient
from serving.config import load_config
from serving.pipeline.contracts.schema_sandbox import SandboxedSchemaCache
from serving.pipeline.pipeline import Pipeline

_PRODUCTS = ["kettle", "lamp", "rope", "ladder", "basket", "candle", "hammer", "blanket", "mirror", "teapot", "saddle"]
_ADJECTIVES = ["red", "old", "small", "heavy", "green", "spare", "wooden", "plain", "round", "black", "cheap", "long"]
_TOWNS = ["Lisbon", "Oslo", "Quito", "Hanoi", "Accra", "Perth", "Turin", "Kyoto", "Leeds"]
_STRING = {"type": "string", "maxLength": 40}


@dataclass(frozen=True)
class Job:
    size: str
    schema: dict[str, Any]
    texts: list[str]  # one concurrent request per text
    options: dict[str, Any] = field(default_factory=dict)


def _build_object(rng: Random, **properties: Any) -> dict[str, Any]:
    title = f"Order {rng.randrange(10**6)}"  # makes the schema unique
    return {"description": title, "type": "object", "properties": properties, "required": list(properties)}


def _sample_product(rng: Random) -> str:
    return f"{rng.choice(_ADJECTIVES)} {rng.choice(_PRODUCTS)}"


def _generate_orders(rng: Random, count: int) -> str:
    """Generate `count` order lines of about 15 tokens each."""
    orders = ((rng.randrange(10, 100), _sample_product(rng), rng.choice(_TOWNS)) for _ in range(count))
    return "\n".join(f"Send {quantity} of the {product} to {town} by air." for quantity, product, town in orders)


def build_prompt_job(rng: Random, scale: int) -> Job:
    schema = _build_object(rng, good=_STRING, town=_STRING)
    return Job(f"{600 * scale:,} tokens", schema, [_generate_orders(rng, 40 * scale)])


def build_array_job(rng: Random, scale: int, **options: Any) -> Job:
    count, item = 5 * scale, _build_object(rng, count={"type": "integer"}, town=_STRING)
    orders = {"type": "array", "items": item, "minItems": count, "maxItems": count}
    return Job(f"{count} records", _build_object(rng, orders=orders), [_generate_orders(rng, count)], options)


def build_prose_job(rng: Random, scale: int) -> Job:
    """Build a job whose output reaches `max_tokens` and is truncated by `on_limit: close`."""
    schema = _build_object(rng, story={"type": "string", "minLength": 100 * scale}, title=_STRING)
    options = {"max_tokens": 60 * scale, "on_limit": "close"}
    text = f"Retell this as a long story.\n{_generate_orders(rng, 4 * scale)}"
    return Job(f"{60 * scale} tokens", schema, [text], options)


def build_fields_job(rng: Random, scale: int) -> Job:
    names = rng.sample([f"{kind}_{noun}" for kind in _ADJECTIVES for noun in _PRODUCTS + _TOWNS], 20 * scale)
    schema = _build_object(rng, **{name: {"type": "boolean"} for name in names})
    return Job(f"{len(names)} fields", schema, [f"We have only {', '.join(rng.sample(names, 5))}."])


def build_enum_job(rng: Random, scale: int) -> Job:
    product_names = [f"{_sample_product(rng)} {number}" for number in range(1000 * scale)]
    schema = _build_object(rng, goods={"type": "array", "items": {"enum": product_names}, "minItems": 5, "maxItems": 5})
    return Job(f"{len(product_names):,} values", schema, [f"Send the {', '.join(rng.sample(product_names, 5))}."])


def build_verbatim_job(rng: Random, scale: int) -> Job:
    span = {"type": ["string", "null"], "x-verbatim": True}
    schema = _build_object(rng, first_good=span, first_town=span, first_count=span, sender=span)
    options = {"max_tokens": 80, "on_limit": "close"}
    return Job(f"{300 * scale:,} tokens", schema, [_generate_orders(rng, 20 * scale)], options)


def build_chinese_job(rng: Random, scale: int) -> Job:
    lines = [
        f'第{rng.randrange(100)}号仓库的"{"".join(rng.sample("红木海明山水金花", 3))}"已发货。'
        for _ in range(3 * scale)
    ]
    names = {"type": "array", "items": _STRING, "minItems": len(lines), "maxItems": len(lines)}
    return Job(f"{len(lines)} quotations", _build_object(rng, sentences=names), ["\n".join(lines)])


def build_clients_job(rng: Random, scale: int) -> Job:
    schema = _build_object(rng, count={"type": "integer"}, good=_STRING, town=_STRING)
    return Job(f"{4 * scale} at once", schema, [_generate_orders(rng, 1) for _ in range(4 * scale)])


FEATURES: dict[str, Callable[[Random, int], Job]] = {
    "array": build_array_job,
    "sampling": partial(build_array_job, temperature=0.8, top_p=0.9, seed=1),
    "confidence": partial(build_array_job, confidence=True),
    "prompt": build_prompt_job,
    "prose": build_prose_job,
    "fields": build_fields_job,
    "enum": build_enum_job,
    "verbatim": build_verbatim_job,
    "chinese": build_chinese_job,
    "clients": build_clients_job,
}


class JobRunner:
    """Run a job through each interface, raising if any text fails. The server and the local client start lazily."""

    def __init__(self, model: str, stack: ExitStack) -> None:
        self.passes = record_passes()
        self._model = model
        self._stack = stack

    @cached_property
    def _http(self) -> httpx2.Client:
        url = self._stack.enter_context(_run_server(self._model))
        return self._stack.enter_context(httpx2.Client(base_url=url, timeout=None, trust_env=False))

    @cached_property
    def _local_client(self) -> BlockingClient:
        return self._stack.enter_context(serving.load(self._model))

    def run_generate(self, job: Job, *, stream: bool = False) -> None:
        self._post_texts("generate", job, lambda text: {"schema": job.schema, "input": text, "stream": stream})

    def run_batch(self, job: Job) -> None:
        body = {"schema": job.schema, "inputs": job.texts}
        self._post_texts("generate/batch", replace(job, texts=[""]), lambda _: body)

    def run_chat(self, job: Job, *, stream: bool = False) -> None:
        format = {"type": "json_schema", "json_schema": {"name": "order", "schema": job.schema}}
        self._post_chat(job, response_format=format, stream=stream)

    def run_tools(self, job: Job, *, stream: bool = False) -> None:
        tools = [{"type": "function", "function": {"name": "file_order", "parameters": job.schema}}]
        self._post_chat(job, tools=tools, tool_choice="required", stream=stream)

    def run_responses(self, job: Job, *, stream: bool = False) -> None:
        body = {"text": {"format": {"type": "json_schema", "name": "order", "schema": job.schema}}, "stream": stream}
        names = {"max_tokens": "max_output_tokens"}
        options = {names.get(name, name): value for name, value in job.options.items() if name != "seed"}
        self._post_texts("responses", replace(job, options=options), lambda text: body | {"input": text})

    def run_load(self, job: Job, *, stream: bool = False) -> None:
        run = self._local_client.stream if stream else self._local_client.reply
        _map_texts_concurrently(lambda text: list(run(job.schema, text, **job.options)), job.texts)

    def run_command(self, job: Job) -> None:
        """Run `extract` for one text or `batch` for several. `job.options` go in a task, which supports them all."""
        with tempfile.TemporaryDirectory() as directory:
            config, inputs, output = (Path(directory, name) for name in ("models.yaml", "inputs.jsonl", "out.jsonl"))
            models = load_config().with_single_model(self._model).model_dump(mode="json", include={"models"})
            config.write_text(json.dumps(models | {"tasks": {"order": {"schema": job.schema, **job.options}}}))
            inputs.write_text("".join(json.dumps({"input": text}) + "\n" for text in job.texts))
            arguments = ["extract", *job.texts] if len(job.texts) == 1 else ["batch", str(inputs), "-o", str(output)]
            passes = Path(directory, "passes.json")
            command = [*get_timed_command(passes), *arguments, "--config", str(config), "--task", "order"]
            process = subprocess.run(command, capture_output=True, text=True, check=False)
            if process.returncode:
                raise serving.ServingError(f"`{arguments[0]}` exited with code {process.returncode}: {process.stderr}")
            self.passes += read_passes(passes)

    def _post_chat(self, job: Job, **body: Any) -> None:
        self._post_texts("chat/completions", job, lambda text: body | {"messages": [{"role": "user", "content": text}]})

    def _post_texts(self, route: str, job: Job, body: Callable[[str], dict[str, Any]]) -> None:
        http = self._http

        def post_text(text: str) -> None:
            response = http.post(f"/v1/{route}", json={"model": self._model, **job.options, **body(text)})
            if (offset := response.text.replace(": ", ":").find('"error":{')) >= 0 or response.is_error:
                raise serving.ServingError(response.text[max(offset, 0) :])

        _map_texts_concurrently(post_text, job.texts)


INTERFACES: dict[str, Callable[..., None]] = {"batch": JobRunner.run_batch, "command": JobRunner.run_command}
for _name in ("generate", "chat", "responses", "tools", "load"):
    _method = getattr(JobRunner, f"run_{_name}")
    INTERFACES |= {_name: _method, f"{_name}-stream": partial(_method, stream=True)}

_DEFAULT_ROWS = [
    *((feature, "generate") for feature in FEATURES),
    *(("array", interface) for interface in INTERFACES if interface not in ("generate", "batch")),
    ("clients", "batch"),
    ("clients", "command"),
]


def _map_texts_concurrently(function: Callable[[str], object], texts: list[str]) -> None:
    with ThreadPoolExecutor(len(texts)) as executor:
        list(executor.map(function, texts))


@contextmanager
def _run_server(model: str) -> Iterator[str]:
    """Run the real application in a thread of this process, so that `record_passes` sees its model."""
    model_config = load_config().with_single_model(model)
    pipeline = Pipeline(model_config, contracts=SandboxedSchemaCache(model_config.limits))
    config = uvicorn.Config(create_app(pipeline), lifespan="off", log_config=None, access_log=False)
    server = uvicorn.Server(config)
    with create_listener("127.0.0.1", 0) as listener, asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(pipeline.start())
        thread = threading.Thread(target=runner.run, args=[server.serve([listener])])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
            runner.run(pipeline.aclose())


def _measure_job(job_runner: JobRunner, run: Callable[[JobRunner, Job], None], job: Job) -> str:
    job_runner.passes.clear()
    start = time.perf_counter()
    try:
        run(job_runner, job)
    except serving.ServingError as error:
        return f"{job.size} | failed | {' '.join(str(error).split())[:200]}"
    wall_seconds = time.perf_counter() - start
    overhead_seconds = wall_seconds - sum(step.seconds for step in job_runner.passes)
    return (
        f"{job.size} | {wall_seconds:.2f} s | {overhead_seconds * 1000:,.0f} ms, {overhead_seconds / wall_seconds:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--features", nargs="+", choices=[*FEATURES, "all"])
    parser.add_argument("--interfaces", nargs="+", choices=[*INTERFACES, "all"])
    parser.add_argument("--seed", default="0", help="seed for the synthetic inputs")
    options = parser.parse_args()
    rows = _DEFAULT_ROWS
    if options.features or options.interfaces:
        features, interfaces = options.features or ["array"], options.interfaces or ["generate"]
        features = FEATURES if "all" in features else features
        rows = [(f, i) for f in features for i in (INTERFACES if "all" in interfaces else interfaces)]

    print("| feature | interface | small | wall | outside | large | wall | outside |\n" + "| --- " * 8 + "|")
    with ExitStack() as stack:
        job_runner = JobRunner(options.model, stack)
        warm_up = replace(build_prompt_job(Random(0), 1), texts=["Send the lamp to Oslo."])
        for interface in dict.fromkeys(interface for _, interface in rows):
            INTERFACES[interface](job_runner, warm_up)
        for feature, interface in rows:
            jobs = (FEATURES[feature](Random(f"{options.seed} {feature} {interface} {n}"), n) for n in (1, 10))
            cells = " | ".join(_measure_job(job_runner, INTERFACES[interface], job) for job in jobs)
            print(f"| {feature} | {interface} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
