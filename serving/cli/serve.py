"""The `strictserve serve` command."""

import os
from typing import Annotated

import typer

from serving.cli.options import ConfigOption, ModelOption, load_command_config


def run_server(
    config: ConfigOption = None,
    model: ModelOption = None,
    host: Annotated[str, typer.Option(metavar="H", help="Non-loopback hosts require API keys.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="P", min=0, max=65535, help="0 selects a free port.")] = 8000,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Allow unauthenticated access.")] = False,
) -> None:
    """Run the server. API keys come from STRICTSERVE_API_KEY, separated by commas."""
    from serving.api import server
    from serving.pipeline.contracts.schema_sandbox import SandboxedSchemaCache
    from serving.pipeline.pipeline import Pipeline

    keys = [key for part in os.environ.get("STRICTSERVE_API_KEY", "").split(",") if (key := part.strip())]
    settings = load_command_config(config, model)
    pipeline = Pipeline(settings, contracts=SandboxedSchemaCache(settings.limits))
    server.run_server(pipeline, host, port, keys, no_auth=no_auth)
