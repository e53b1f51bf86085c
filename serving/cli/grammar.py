"""The `strictserve grammar` command."""

import sys
from typing import Annotated

import typer

from serving.cli.options import SCHEMA_HELP, print_note, print_warnings


def print_grammar(schema: Annotated[str, typer.Argument(metavar="SCHEMA", help=SCHEMA_HELP)]) -> None:
    """Print the GBNF grammar of SCHEMA."""
    from serving.config.schemas import load_schema
    from serving.pipeline.contracts.schema_cache import compile_eagerly

    contract = compile_eagerly(load_schema(schema), schema)
    sys.stdout.buffer.write(contract.gbnf.rstrip("\n").encode() + b"\n")
    print_warnings(contract.warnings)
    for pointer, keyword in contract.deferred:
        print_note(f"{keyword} at {pointer or 'the root'} is left to validation")
