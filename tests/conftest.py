import os
import tempfile
from itertools import product
from pathlib import Path

import pytest

from serving.engine.costs import BatchCostModel, get_cost_model_path
from serving.engine.threads import count_usable_cores
from serving.models import get_cache_directory, prepare_model

# Draft lengths depend on the cost model, and llama.cpp's rounding depends on the batch size. A measured cost model
# would make the real model's draft counts, and with `kernels: false` its outputs, vary between runs.
BATCH_COSTS = tuple(5.0 + size + 2 * (size % 4) for size in range(1, 17))
COST_MODEL = BatchCostModel(batches=BATCH_COSTS, token=1, row=0.5, attention=0.002)


def pytest_configure(config):
    # Use a temporary cache directory for that cost model, but share the prepared models.
    directory = tempfile.TemporaryDirectory()
    config.add_cleanup(directory.cleanup)
    (models := get_cache_directory() / "models").mkdir(parents=True, exist_ok=True)
    Path(directory.name, "models").symlink_to(models.resolve())
    Path(directory.name, "costs").mkdir()
    os.environ["STRICTSERVE_CACHE"] = directory.name


@pytest.fixture(scope="session")
def gguf():
    """The path of smollm2-135m in Q8_0, because a model this small loses too much accuracy at 4 bits."""
    path = prepare_model("HuggingFaceTB/SmolLM2-135M-Instruct", "q8_0")
    for threads, kernels in product({1, count_usable_cores()}, (False, True)):
        cost_path = get_cost_model_path(path, threads, get_cache_directory(), kernels=kernels)
        cost_path.write_text(COST_MODEL.model_dump_json())
    return path


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
