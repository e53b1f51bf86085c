"""The `strictserve models` and `strictserve pull` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from serving.cli.options import MODEL_HELP, ConfigOption, load_command_config
from serving.errors import NotFound

if TYPE_CHECKING:
    from serving.config import ModelConfig

app = typer.Typer(help="List the models in the cache, with their sizes, or remove one.")


@app.callback(invoke_without_command=True)
def list_models(context: typer.Context, config: ConfigOption = None) -> None:
    context.obj = config
    if context.invoked_subcommand:
        return
    from serving.models import cache_entries, get_cache_directory
    from serving.models.memory import format_size

    models = {name: _list_cache_directories(model) for name, model in load_command_config(config, None).models.items()}
    sizes = cache_entries.compute_entry_sizes()
    for entry, size in sizes.items():
        names = ", ".join(name for name, directories in models.items() if entry.path in directories)
        print(f"{format_size(size):>9}  {entry.path.name}" + (f"  ({names})" if names else ""))
    print(f"{format_size(sum(sizes.values())):>9}  in all, under {get_cache_directory()}")


@app.command("remove")
def remove_model(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="M", help="A name from the list or models.yaml, or a repository.")],
    config: ConfigOption = None,
) -> None:
    """Remove a model from the cache. It is downloaded and prepared again on its next use."""
    from serving.models import cache_entries

    entries = cache_entries.list_entries()
    if not (matches := [entry for entry in entries if entry.path.name == name]):
        (model,) = load_command_config(config or context.obj, name).models.values()
        directories = _list_cache_directories(model)
        matches = [entry for entry in entries if entry.path in directories]
    if not matches:
        raise NotFound(f"model {name} is not in the cache: run `strictserve models` to list cached models")
    for entry in matches:
        cache_entries.remove_entry(entry)
        print(f"Removed {entry.path.name}")


def _list_cache_directories(model: "ModelConfig") -> set[Path | None]:
    from serving.models.sources import find_entry_directory

    return {find_entry_directory(source, quantization) for source, quantization in model.gguf_sources}


def pull_model(
    model: Annotated[str | None, typer.Argument(metavar="[M]", help=f"{MODEL_HELP} By default, the default.")] = None,
    config: ConfigOption = None,
) -> None:
    """Fetch and prepare a model, and print the path of its GGUF file."""
    from serving.models.sources import prepare_model

    settings = load_command_config(config, model)
    print(prepare_model(*settings.models[settings.default_model].gguf_sources[0]))
