from datetime import UTC, datetime

from serving.observability.journal import Entry, StoredAttempt


def make_entry(text="text", *, has_output=True):
    attempt = StoredAttempt(model="m", backend="b", raw="[1, 1]", cleaned=None, problems=("not unique",))
    return Entry(
        time=datetime.now(UTC),
        request_id="id",
        tenant="",
        reason="validation_failed" if has_output else "backend_unavailable",
        message="it failed",
        task=None,
        model="m",
        input=text,
        prompt=(),
        source="",
        json_schema={"type": "array"},
        grammar=None,
        settings={},
        stop=(),
        attempts=(attempt,) if has_output else (),
        value=None,
        confidence=None,
        interventions=(),
    )


def list_inputs(store, **filters):
    """Return the inputs of the entries in `store` that match `filters`, oldest first."""
    return [stored.entry.input for stored in store.iter_entries(**filters)][::-1]
