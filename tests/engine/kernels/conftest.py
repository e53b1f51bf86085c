from contextlib import closing

import numpy as np
import pytest

from serving.engine.kernels.compiler import CompiledKernels
from serving.engine.kernels.formats import FORMATS
from serving.engine.kernels.isa import INSTRUCTION_SETS, get_supported_isas
from serving.engine.kernels.runtime import Runtime
from serving.models import get_cache_directory
from tests.engine.kernels.graphs import Graph

# Each instruction set takes seconds to compile, so all but the host's fastest are marked slow.
_ISA_PARAMS = [
    pytest.param(isa, marks=() if isa in get_supported_isas()[:1] else pytest.mark.slow) for isa in INSTRUCTION_SETS
]


@pytest.fixture(scope="session", params=_ISA_PARAMS, ids=lambda isa: isa.name)
def isa(request):
    if request.param not in get_supported_isas():
        pytest.skip(f"the host CPU does not support {request.param.name}")
    return request.param


@pytest.fixture(scope="session")
def runtime(isa):
    code = CompiledKernels(isa, list(FORMATS.values()), get_cache_directory() / "kernels")
    return Runtime(code, thread_count=16, max_cells=2048)


@pytest.fixture
def graph(runtime):
    with closing(Graph(runtime)) as graph:
        yield graph


@pytest.fixture
def rng(request):
    return np.random.default_rng(list(request.node.name.encode()))
