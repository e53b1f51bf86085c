"""Prometheus metrics. Every label's values come from `models.yaml` or from a fixed list, never from a request."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from serving.observability.journal import Journal
from serving.pipeline.request import RequestRecord
from serving.router.replica import BackendHealth
from serving.router.router import ModelHealth

_LABEL_NAMES = ("model", "backend", "task")
_LATENCY_BUCKETS_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_TOKEN_HELP = {
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Prompt tokens served from the prefix cache",
    "completion_tokens": "Output tokens, including reasoning",
    "drafted_tokens": "Draft tokens proposed by speculative decoding",
    "accepted_tokens": "Draft tokens accepted by the model",
}
_VALUE_OUTCOMES = ("valid", "validation_failed", "output_limit", "value_conflict")


@dataclass(frozen=True, slots=True)
class _Series:
    """The time series of one model, backend and task that every request updates."""

    seconds: Histogram
    first_output: Histogram
    tokens: dict[str, Counter]


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._http = self._create_counter("http_requests", "Responses, by route and status", "route", "status")
        self._requests = self._create_counter("requests", "Generation requests, by outcome", *_LABEL_NAMES, "outcome")
        self._attempts = self._create_counter("attempts", "Generation attempts", *_LABEL_NAMES, "attempt", "valid")
        self._interventions = self._create_counter("interventions", "Interventions, by kind", *_LABEL_NAMES, "kind")
        review_help = "Valid outputs that are lossy or below min_confidence"
        self._reviews = self._create_counter("needs_review", review_help, *_LABEL_NAMES)
        self._tokens = {name: self._create_counter(name, text, *_LABEL_NAMES) for name, text in _TOKEN_HELP.items()}
        self._seconds = self._create_histogram("request_seconds", "Request latency, including queueing and retries")
        self._first_output = self._create_histogram("first_output_seconds", "Time to a stream's first output")
        self._get_series = cache(self._create_series)

    def count_response(self, route: str, status: int) -> None:
        self._http.labels(route, status).inc()

    def count_generation(self, record: RequestRecord, outcome: str) -> None:
        task = record.request.task or ""
        labels = (record.model, record.backend, task)
        series = self._get_series(labels)
        self._requests.labels(*labels, outcome).inc()
        for name, counter in series.tokens.items():
            if count := getattr(record.usage, name):
                counter.inc(count)
        if record.request.contract:
            # Label each attempt with its own model, so that earlier failures are not attributed to a fallback.
            for index, attempt in enumerate(record.attempts):
                attempt_labels = ("retry" if index else "first", "false" if attempt.problems else "true")
                self._attempts.labels(attempt.model, attempt.backend, task, *attempt_labels).inc()
        if record.first_output_seconds is not None:
            series.first_output.observe(record.first_output_seconds)
        if result := record.result:
            series.seconds.observe(record.seconds)  # successes only: fast errors would lower the latency
            for intervention in result.interventions:
                self._interventions.labels(*labels, intervention.kind).inc()
            if result.needs_review:
                self._reviews.labels(*labels).inc()

    def render_exposition(self, models: Mapping[str, ModelHealth], journal: Journal | None) -> bytes:
        return generate_latest(_ScrapeCollector(self._registry, models, journal))

    def _create_series(self, labels: tuple[str, str, str]) -> _Series:
        # `rate` misses a series' first increment, so initialize each series at zero before the first failure.
        for outcome in _VALUE_OUTCOMES:
            self._requests.labels(*labels, outcome)
        for attempt_labels in (("first", "true"), ("first", "false"), ("retry", "true"), ("retry", "false")):
            self._attempts.labels(*labels, *attempt_labels)
        self._reviews.labels(*labels)
        tokens = {name: counter.labels(*labels) for name, counter in self._tokens.items()}
        return _Series(self._seconds.labels(*labels), self._first_output.labels(*labels), tokens)

    def _create_counter(self, name: str, help_text: str, *labels: str) -> Counter:
        return Counter(f"strictserve_{name}", help_text, labels, registry=self._registry)

    def _create_histogram(self, name: str, help_text: str) -> Histogram:
        return Histogram(
            f"strictserve_{name}", help_text, _LABEL_NAMES, registry=self._registry, buckets=_LATENCY_BUCKETS_SECONDS
        )


@dataclass(frozen=True, slots=True)
class _ScrapeCollector:
    """Collects the registry's metrics, and the backend and journal gauges at scrape time."""

    registry: CollectorRegistry
    models: Mapping[str, ModelHealth]
    journal: Journal | None

    def collect(self) -> Iterator[Metric]:
        for family in self.registry.collect():
            # `_created` samples would nearly double the number of series, and Prometheus does not use them.
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
        yield from self._collect_backend_gauges()
        if journal := self.journal:
            yield GaugeMetricFamily("strictserve_journal_writable", "0 while writes fail", journal.is_writable)
            yield CounterMetricFamily("strictserve_journal_written", "Entries written", journal.written_count)
            yield CounterMetricFamily("strictserve_journal_dropped", "Entries dropped", journal.dropped_count)

    def _collect_backend_gauges(self) -> Iterator[Metric]:
        """Yield gauges summed over each backend's replicas, since replica addresses are ephemeral."""
        gauges: dict[str, tuple[str, Callable[[BackendHealth], int]]] = {
            "replicas": ("Discovered replicas", lambda replica: 1),
            "replicas_ready": ("Ready replicas", lambda replica: replica.ready),
            "in_flight": ("This server's requests that are running or queued", lambda replica: replica.in_flight),
            "queue_depth": ("Requests queued in the backend, from any server", lambda replica: replica.queued),
        }
        for name, (help_text, get_value) in gauges.items():
            family = GaugeMetricFamily(f"strictserve_{name}", help_text, labels=("model", "backend"))
            for model, health in self.models.items():
                for backend in dict.fromkeys(replica.name for replica in health.backends):
                    family.add_metric((model, backend), sum(get_value(r) for r in health.backends if r.name == backend))
            yield family
