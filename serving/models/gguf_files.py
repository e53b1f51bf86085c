"""Selection and validation of prebuilt GGUF files and their shards."""

import re
from collections.abc import Sequence
from pathlib import Path

from serving.errors import ConfigError

_SHARD_NAME = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")
# Vision projectors, importance matrices and draft models. Uppercase `MTP` occurs in the names of full models.
_AUXILIARY_FILE = re.compile(r"(?i:mmproj|imatrix\.gguf)|(?<![a-zA-Z0-9])(mtp|eagle3|dflash|dspark)-[^/]*$")
# Used if a source lacks the default, q4_k_m: quantizations of similar size first, then higher precisions.
_FALLBACK_QUANTIZATIONS = (
    *("q4_k_s", "q4_k_xl", "q4_k", "iq4_nl", "iq4_xs", "mxfp4", "q4_0", "q4_1"),
    *("q5_k_m", "q5_k_s", "q5_0", "q6_k", "q8_0", "f16", "bf16"),
)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def list_shards(name: str) -> list[str]:
    """Return all shard names of the model that `name` belongs to. llama.cpp opens the first."""
    if not (shard_match := _SHARD_NAME.fullmatch(name)):
        return [name]
    count = shard_match["count"]
    return [f"{shard_match['stem']}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)] or [name]


def select_gguf(source: str, names: Sequence[str], quantization: str, *, tagged: bool = False) -> str | None:
    """Return the GGUF file in `names` for `quantization`, or None if safetensors must be converted.

    If `tagged`, the source's name specifies the quantization, and there is no fallback.
    """
    models = _list_models(names)
    if len(matches := _filter_by_label(models, quantization)) == 1:
        return matches[0]
    if any(name.endswith(".safetensors") for name in names):
        return None
    if len(models) == 1 and not tagged:
        return models[0]
    if not (matches or tagged) and quantization == "q4_k_m":
        fallbacks = next(filter(None, (_filter_by_label(models, label) for label in _FALLBACK_QUANTIZATIONS)), [])
        if len(fallbacks) == 1:
            return fallbacks[0]
    if not models:
        raise ConfigError(f"{source} contains no .gguf or .safetensors file: use a GGUF build of this model")
    problem = f"several {quantization} files" if matches else f"no {quantization} file"
    choices = ", ".join(matches or models)
    raise ConfigError(f"{source} has {problem}: name one, as in owner/name:file.gguf or by its path, from {choices}")


def _filter_by_label(names: Sequence[str], quantization: str) -> list[str]:
    label = "fp?16" if quantization == "f16" else re.escape(quantization)
    # Match complete labels only: q4_0 must not match q4_0_4_8, nor f16 match bf16.
    return [name for name in names if re.search(rf"(?<![a-z0-9]){label}(?!\w)", name, re.IGNORECASE)]


def _list_models(names: Sequence[str]) -> list[str]:
    """Return one name per model, omitting auxiliary files, later shards and sharded copies of an unsharded file."""
    models = [name for name in sorted(names) if is_gguf(name) and not _AUXILIARY_FILE.search(name)]
    copies = {name for name in models if (shard := _SHARD_NAME.fullmatch(name)) and f"{shard['stem']}.gguf" in names}
    return [name for name in models if name == list_shards(name)[0] and name not in copies]


def validate_gguf(path: Path) -> Path:
    """Check that every shard exists and has the GGUF magic number, and return the first shard."""
    files = [path.with_name(name) for name in list_shards(path.name)]
    for file in files:
        if not file.is_file():
            raise ConfigError(f"{file} is missing: put all shards of a split GGUF in one directory")
        with file.open("rb") as handle:
            if handle.read(4) != b"GGUF":
                raise ConfigError(f"{file} is not a GGUF file: download it again, or pass a safetensors directory")
    return files[0]
