"""Converts safetensors to a quantized GGUF file, without torch."""

import errno
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from serving.errors import ConfigError
from serving.models.architecture import Architecture, read_architecture
from serving.models.vocabulary import read_vocabulary
from serving.models.weights import Weight, read_weights

_QUANTIZER = Path(__file__).with_name("quantizer.py")


def convert_to_gguf(source: str, directory: Path, quantization: str, target: Path) -> None:
    """Convert the model in `directory` to the file `target`. `source` names the model in messages."""
    file_type = gguf.LlamaFileType.__members__.get(f"MOSTLY_{quantization.upper()}")
    if file_type is None:
        raise ConfigError(f"unknown quantization {quantization!r}: use one such as q4_0 or q8_0")
    architecture = read_architecture(source, directory)
    vocabulary = read_vocabulary(source, directory, architecture.vocab_size)
    weights = read_weights(source, directory, architecture)
    name = Path(source).name
    unquantized = target.with_suffix(".unquantized")
    with Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as progress:
        try:
            task_id = progress.add_task(
                f"Converting {escape(name)}", total=sum(weight.size_bytes for weight in weights)
            )
            with closing(gguf.GGUFWriter(unquantized, architecture.gguf_name)) as writer:
                writer.add_name(name)
                architecture.write_metadata(writer)
                vocabulary.write_metadata(writer)
                _write_tensors(writer, architecture, weights, partial(progress.advance, task_id))
            task_id = progress.add_task(f"Quantizing to {quantization}", total=1)
            _quantize_gguf(unquantized, target, file_type, lambda ratio: progress.update(task_id, completed=ratio))
        except OSError as error:
            # Neither numpy nor llama.cpp reports the errno of a short write.
            if shutil.disk_usage(target.parent).free < 2**20:
                raise OSError(errno.ENOSPC, "No space left on device") from error
            raise
    unquantized.unlink()


def _write_tensors(
    writer: gguf.GGUFWriter, architecture: Architecture, weights: list[Weight], advance: Callable[[int], None]
) -> None:
    for weight in weights:
        # The numpy type is ignored when a GGUF format is given.
        writer.add_tensor_info(weight.name, weight.stored.shape, np.dtype("f4"), weight.size_bytes, weight.format)
    rope_factors = architecture.compute_rope_factors()
    if rope_factors is not None:
        writer.add_tensor_info("rope_freqs.weight", rope_factors.shape, rope_factors.dtype, rope_factors.nbytes)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for weight in weights:
        writer.write_tensor_data(weight.read_data())
        advance(weight.size_bytes)
    if rope_factors is not None:
        writer.write_tensor_data(rope_factors)


def _quantize_gguf(
    unquantized: Path, target: Path, file_type: gguf.LlamaFileType, report_progress: Callable[[float], None]
) -> None:
    command = [sys.executable, "-P", str(_QUANTIZER), str(unquantized), str(target), str(file_type.value)]
    last_line = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as quantizer:
        assert quantizer.stdout is not None
        for line in quantizer.stdout:
            last_line = line.strip() or last_line
            if count := re.match(r"\[ *(\d+)/ *(\d+)\]", line):
                report_progress(int(count[1]) / int(count[2]))
    if quantizer.returncode != 0:
        raise OSError(f"llama.cpp quantization to {file_type.name} failed ({last_line})")
