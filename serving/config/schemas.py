"""Loads schemas referenced in `models.yaml` or on the command line. It must never be called with request data."""

import importlib
import importlib.util
import json
import re
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from grammars import lossless_json
from serving.config.loader import read_yaml
from serving.errors import ConfigError

_CLASS_REFERENCE = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>[\w.]+)")


def is_class_reference(reference: str) -> bool:
    return _CLASS_REFERENCE.fullmatch(reference) is not None


def load_schema(reference: str, directory: Path = Path()) -> Any:
    """Load the JSON Schema in a JSON or YAML file, or the type at `file.py:Class` or `module:Class`."""
    if reference.lstrip().startswith("{"):
        raise ConfigError(f"inline schema {reference[:40]!r} is not supported: pass the path of a JSON or YAML file")
    if match := _CLASS_REFERENCE.fullmatch(reference):
        try:
            return reduce(getattr, match["name"].split("."), _import_module(match["module"], directory))
        except Exception as error:  # the user's module may raise anything
            raise ConfigError(f"cannot load {reference}: {type(error).__name__}: {error}") from error
    file = directory / Path(reference).expanduser()
    if file.suffix == ".py":
        raise ConfigError(f"{reference}: missing class name, expected {reference}:ClassName")
    schema = read_yaml(file) if file.suffix.lower() in (".yaml", ".yml") else _read_json(file)
    if not isinstance(schema, dict | bool):
        raise ConfigError(f"{file}: the schema must be a mapping, got {type(schema).__name__}")
    return schema


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes(), object_pairs_hook=_build_object, parse_float=lossless_json.parse_float)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file}: not valid JSON: {error}") from error


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"duplicate key {key!r}")
        members[key] = value
    return members


def _import_module(location: str, directory: Path) -> ModuleType:
    _add_to_sys_path(directory)
    if not location.endswith(".py"):
        return importlib.import_module(location)
    file = (directory / Path(location).expanduser()).resolve(strict=True)
    name = re.sub(r"\W", "_", str(file))  # not the stem: a user's types.py would shadow the stdlib's
    if name not in sys.modules:
        _add_to_sys_path(file.parent)
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader  # every .py file has both
        # Pydantic looks the module up while it runs, to resolve forward references.
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_sys_path(directory: Path) -> None:
    if (entry := str(directory.resolve())) not in sys.path:
        sys.path.append(entry)
