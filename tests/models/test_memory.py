import sys

import pytest

from serving.engine.footprint import require_model_memory
from serving.errors import ConfigError
from serving.models import memory, prepare_model


def create_sparse_gguf(path, size):
    with path.open("wb") as file:
        file.write(b"GGUF")
        file.truncate(size)
    return str(path)


def test_oversized_model_is_prepared_but_fails_memory_check(tmp_path, monkeypatch):
    create_sparse_gguf(tmp_path / "huge-00002-of-00002.gguf", 4 * 10**12)
    first = prepare_model(create_sparse_gguf(tmp_path / "huge-00001-of-00002.gguf", 4 * 10**12), "q4_0")
    with pytest.raises(ConfigError, match=r"needs 8000\.0 GB of memory, and .*B is free.*STRICTSERVE_FREE_GB"):
        require_model_memory(first, 256)
    monkeypatch.setenv("STRICTSERVE_FREE_GB", "8001")
    require_model_memory(first, 256)
    monkeypatch.setenv("STRICTSERVE_FREE_GB", "lots")
    with pytest.raises(ConfigError, match="a number of gigabytes"):
        require_model_memory(first, 256)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")
def test_cgroup_memory_limit_is_respected(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 3000000\nfile 2000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    model = prepare_model(create_sparse_gguf(tmp_path / "small.gguf", 3 * 10**6), "q4_0")
    require_model_memory(model, 256)
    (tmp_path / "memory.max").write_text("5000000\n")
    with pytest.raises(ConfigError, match=r"needs 3\.0 MB of memory, and 2\.0 MB is free"):
        require_model_memory(model, 256)
