"""Locates and parses `models.yaml`."""

import re
from collections.abc import Hashable, Mapping, Sequence
from decimal import Context, Decimal
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from grammars import lossless_json
from serving.config.root import Config, ModelConfig
from serving.errors import ConfigError

_FILE_NAME = "models.yaml"
_PACKAGE_DIRECTORY = Path(__file__).parent
# Cwd, wheel, source checkout.
_SEARCH_PATHS = (Path(_FILE_NAME), _PACKAGE_DIRECTORY / _FILE_NAME, _PACKAGE_DIRECTORY.parents[1] / _FILE_NAME)


def load_config(path: str | Path | None = None) -> Config:
    """Load `path`, or by default ./models.yaml, falling back to the packaged file."""
    file = Path(path) if path else next(candidate for candidate in _SEARCH_PATHS if candidate.is_file())
    document = read_yaml(file)
    if not isinstance(document, dict):
        raise ConfigError(f"{file}: expected a mapping with the key `models`, got {type(document).__name__}")
    if document.get("version", 1) != 1:
        raise ConfigError(f"{file}: version: expected 1, got {document['version']!r}")
    try:
        config = Config.model_validate(document)
    except ValidationError as error:
        raise ConfigError(f"{file}: {format_validation_errors(error.errors())}") from error
    directory = (file.parent / config.directory).resolve()
    models = {name: _resolve_sources(model, directory) for name, model in config.models.items()}
    return config.model_copy(update={"directory": directory, "models": models})


def read_yaml(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            return yaml.load(stream, _Loader)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise ConfigError(f"{file}: {' '.join(str(error).split())}") from error


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Format the first five Pydantic `errors` on one line, each prefixed with its key."""
    lines = []
    for error in errors[:5]:
        key, message = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            message = "unknown or unsupported field"
        lines.append(f"{key}: {message}" if key else message)
    return "; ".join(lines)


def _resolve_sources(model: ModelConfig, directory: Path) -> ModelConfig:
    """Resolve local sources against `directory`, so that they do not depend on the working directory."""

    def resolve_source(source: str) -> str:
        path = directory / Path(source).expanduser()
        return str(path) if path.exists() else source

    backends = tuple(
        backend.model_copy(update={"source": resolve_source(source)})
        if (source := getattr(backend, "source", None))
        else backend
        for backend in model.backends
    )
    return model.model_copy(update={"source": resolve_source(model.source), "backends": backends})


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> float:
        """Parse a float without losing the digits that binary rounding would drop."""
        if not re.fullmatch(_SCALAR_PATTERNS["float"], node.value):  # it has an explicit tag
            return self.construct_yaml_float(node)
        # `Decimal` normalizes to JSON syntax: no leading `+` and no bare decimal point.
        return lossless_json.parse_float(str(Decimal(node.value, Context(traps=[]))))


# YAML 1.1 parses `no` as false, `2024-01-31` as a date and `12:30` as 750. These files contain JSON values, so plain
# scalars follow YAML 1.2.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in _SCALAR_PATTERNS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
