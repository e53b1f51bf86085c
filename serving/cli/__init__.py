"""The `strictserve` CLI. Each subcommand module imports its dependencies lazily, to keep startup fast."""

import sys
from typing import Annotated

import typer

from serving.cli import models, review
from serving.cli.batch import run_batch_command
from serving.cli.evaluate import evaluate_cases
from serving.cli.extract import extract_value
from serving.cli.grammar import print_grammar
from serving.cli.serve import run_server
from serving.cli.tune import tune_task
from serving.errors import ServingError

app = typer.Typer(
    name="strictserve",
    help="Generate schema-valid values from text.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("extract")(extract_value)
app.command("serve")(run_server)
app.command("pull")(models.pull_model)
app.command("grammar")(print_grammar)
app.command("batch")(run_batch_command)
app.command("tune")(tune_task)
app.command("eval")(evaluate_cases)
app.add_typer(review.app, name="review")
app.add_typer(models.app, name="models")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"strictserve {version('strictserve')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="strictserve")
    except ServingError as error:
        sys.exit(f"error: {error}")
