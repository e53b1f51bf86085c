"""Compiles the generated IR to a cached object file, and loads it into this process."""

import hashlib
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import llvmlite
import llvmlite.binding as llvm

from serving.engine.kernels import hook, store
from serving.engine.kernels.formats import Format
from serving.engine.kernels.isa import InstructionSet

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CompiledKernels:
    """Machine code for `formats`. It uses only the features of `isa`, so it runs on any CPU that has them."""

    def __init__(self, isa: InstructionSet, formats: Sequence[Format], cache_directory: Path) -> None:
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        version = store.compute_digest(sources, llvmlite.__version__, llama_cpp.__version__)
        self.name = f"{'-'.join([isa.name, *(fmt.name for fmt in formats)])}.{version}"
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        mapping = store.map_cached_file(cache_directory / self.name, lambda: _compile_object(isa, formats), _is_intact)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_target_machine(isa))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(mapping[:-_CHECKSUM_BYTES]))
        self._engine.finalize_object()
        self.hook_address: int = self._engine.get_function_address(hook.SYMBOL_NAME)


def _create_target_machine(isa: InstructionSet) -> Any:
    features = ",".join(f"+{feature}" for feature in isa.features)
    return llvm.Target.from_default_triple().create_target_machine("x86-64", features, opt=2, jit=True)


def _compile_object(isa: InstructionSet, formats: Sequence[Format]) -> Iterator[bytes]:
    machine = _create_target_machine(isa)
    module = llvm.parse_assembly(hook.generate_ir(isa, formats), llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.PipelineTuningOptions(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    yield (object_code := machine.emit_object(module))
    yield hashlib.sha256(object_code).digest()


def _is_intact(mapping: mmap.mmap) -> bool:
    return hashlib.sha256(mapping[:-_CHECKSUM_BYTES]).digest() == mapping[-_CHECKSUM_BYTES:]
