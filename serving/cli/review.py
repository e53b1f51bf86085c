"""The `strictserve review` commands."""

import sys
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from serving.cli import options
from serving.cli.options import ConfigOption, load_command_config, read_text_argument
from serving.errors import ConfigError, InvalidRequest

if TYPE_CHECKING:
    from serving.config import Config
    from serving.observability.journal import Store

app = typer.Typer(
    name="review", help="Read, replay and correct the journal's requests.", no_args_is_help=True, rich_markup_mode=None
)

_ID_RANGE: dict[str, Any] = {"min": 1, "max": 2**63 - 1}
Id = Annotated[int, typer.Argument(metavar="ID", **_ID_RANGE)]
TaskOption = Annotated[str | None, typer.Option("--task", metavar="NAME", help="Filter by task.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print all fields as JSON Lines.")]


@app.command("list")
def list_entries(
    status: Annotated[Literal["open", "corrected", "dismissed", "all"], typer.Option()] = "open",
    task: TaskOption = None,
    reason: Annotated[
        str | None, typer.Option(metavar="CODE", help="An error's code, a kind of loss, or low_confidence.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, max=sys.maxsize)] = 50,
    as_json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """List entries, newest first."""
    from serving.observability.journal import display

    store = _open_store(load_command_config(config, None))
    entries = store.iter_entries(status=None if status == "all" else status, task=task, reason=reason)
    if as_json:
        for stored in islice(entries, limit):
            _print_json(display.serialize_entry(stored))
        return
    if not display.print_table(islice(entries, limit)):
        print("No entries match." if task or reason or status != "open" else "Nothing to review.", file=sys.stderr)
    elif next(entries, None):
        print("More entries match: raise --limit.", file=sys.stderr)


@app.command("show")
def show_entry(id: Id, as_json: JsonOption = False, config: ConfigOption = None) -> None:
    """Show an entry's input, attempts and errors."""
    from serving.observability.journal import display

    stored = _open_store(load_command_config(config, None)).get_entry(id)
    if as_json:
        _print_json(display.serialize_entry(stored))
    else:
        display.print_entry(stored)


@app.command("replay")
def replay_entry(
    id: Id,
    model: options.ModelOption = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Override the stored value.")] = None,
    on_limit: options.OnLimitOption = None,
    on_conflict: options.OnConflictOption = None,
    config: ConfigOption = None,
) -> None:
    """Rerun an entry with the current models.yaml and print the reply. The journal is not modified."""
    import asyncio

    from serving.pipeline.jobs import replay
    from serving.pipeline.jobs.replies import build_reply

    settings = load_command_config(config, model)
    entry = _open_store(settings).get_entry(id).entry
    changes = {"model": model and settings.default_model, "max_tokens": max_tokens}
    changes |= {"on_limit": on_limit, "on_conflict": on_conflict}
    result = asyncio.run(replay.replay_entry(settings, entry, {key: value for key, value in changes.items() if value}))
    if entry.json_schema is None:
        sys.stdout.buffer.write(result.text.encode() + b"\n")
    else:
        options.print_reply_notes(reply := build_reply(result, entry.request_id))
        _print_json(reply.data)


@app.command("resolve")
def resolve_entry(
    id: Id,
    expected: Annotated[
        str | None, typer.Option(metavar="JSON", help="The correct value; - reads standard input.")
    ] = None,
    fixes: Annotated[
        list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="Correct one field; may be repeated.")
    ] = None,
    accept: Annotated[bool, typer.Option("--accept", help="Accept the generated value as correct.")] = False,
    dismiss: Annotated[bool, typer.Option("--dismiss", help="Close the entry without a correction.")] = False,
    note: Annotated[str | None, typer.Option(metavar="TEXT")] = None,
    config: ConfigOption = None,
) -> None:
    """Resolve an entry. A corrected value must match the schema, and makes the entry an evaluation case."""
    from serving.observability.journal.corrections import apply_corrections
    from serving.pipeline.jobs import replay

    if [expected is not None, bool(fixes), accept, dismiss].count(True) != 1:
        raise typer.BadParameter("pass exactly one of --expected, --set, --accept and --dismiss")
    settings = load_command_config(config, None)
    store = _open_store(settings)
    stored = store.get_entry(id)
    if accept and (expected := stored.entry.value) is None:
        raise InvalidRequest(f"entry {id} has no valid value to accept: pass the correct value with --expected")
    if not dismiss:
        contract = replay.get_entry_contract(settings, stored.entry)
        if fixes:
            expected = apply_corrections(stored, contract.schema, [*map(read_text_argument, fixes)])
        else:
            expected = read_text_argument(expected or "").strip()
        replay.validate_output(contract, expected)
    status: Literal["dismissed", "corrected"] = "dismissed" if dismiss else "corrected"
    store.resolve_entry(id, status, expected, stored.note if note is None else read_text_argument(note))
    print(f"Entry {id} is {status}.", file=sys.stderr)


@app.command("export")
def export_cases(task: TaskOption = None, config: ConfigOption = None) -> None:
    """Print the corrected entries as JSON Lines, for `strictserve eval`."""
    from serving.observability.journal.corrections import build_case

    corrected = list(_open_store(load_command_config(config, None)).iter_entries(status="corrected", task=task))
    tasks = {stored.entry.task for stored in corrected}
    has_multiple_tasks = len(tasks) > 1  # if so, each case must include its schema
    for stored in reversed(corrected):
        _print_json(build_case(stored, with_schema=has_multiple_tasks or stored.entry.task is None))
    print(f"Exported {len(corrected)} case{'s' * (len(corrected) != 1)}.", file=sys.stderr)


@app.command("delete")
def delete_entries(
    ids: Annotated[list[int], typer.Argument(metavar="ID...", **_ID_RANGE)], config: ConfigOption = None
) -> None:
    """Delete entries from the journal."""
    _open_store(load_command_config(config, None)).delete_entries(ids)


def _open_store(config: "Config") -> "Store":
    from serving.observability.journal import Store

    if config.journal is None:
        raise ConfigError("`journal` is not configured: add `journal: journal.db` to models.yaml")
    path = config.journal.resolve_path(config.directory)
    if not path.exists():
        raise ConfigError(f"no journal at {path}: the file is created when a server or command first runs")
    return Store(path)


def _print_json(value: Any) -> None:
    from grammars import lossless_json

    sys.stdout.buffer.write(lossless_json.dumps(value).encode() + b"\n")
