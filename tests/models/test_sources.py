import shutil

import pytest

from serving.errors import ConfigError
from serving.models import prepare_model
from serving.models.gguf_files import select_gguf
from tests.models.hub import REPOSITORY

SHARDS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


def write_ggufs(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(f"GGUF {name}")


@pytest.mark.parametrize(
    ("names", "quantization", "expected"),
    [
        (["m-Q4_0_4_8.gguf", "m-Q4_0.gguf", "m-IQ4_0.gguf"], "q4_0", "m-Q4_0.gguf"),
        (["m.Q4_K_M.gguf", "m.Q4_K_S.gguf"], "q4_k_m", "m.Q4_K_M.gguf"),
        (["m-bf16.gguf", "m-fp16.gguf", "mmproj-f16.gguf"], "f16", "m-fp16.gguf"),
        (["m-q4_0.gguf", *SHARDS], "q8_0", SHARDS[0]),
        (["m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf", "m-q4_0.gguf"], "q4_0", "m-q4_0.gguf"),
        (["README.md", "only.gguf"], "q4_0", "only.gguf"),
        (["model.safetensors", "m-q8_0.gguf"], "q4_0", None),
        (["mtp-m-Q8_0.gguf", "draft/m-eagle3-Q8_0.gguf", "m-MTP-Q8_0.gguf"], "q8_0", "m-MTP-Q8_0.gguf"),
        (["dflash-m-Q4_K_M.gguf", "dspark-m-Q4_K_M.gguf", "m-mxfp4.gguf"], "q4_k_m", "m-mxfp4.gguf"),
        (["m-Q2_K.gguf", "m-f16.gguf", "m-Q8_0.gguf"], "q4_k_m", "m-Q8_0.gguf"),
    ],
)
def test_gguf_is_selected_by_quantization(names, quantization, expected):
    assert select_gguf("a/b", names, quantization) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["m-q5_0.gguf", "m-q8_0.gguf"], r"no q4_0 file.*m-q5_0.gguf, m-q8_0.gguf"),
        (["a-q4_0.gguf", "b-q4_0.gguf", "a-q8_0.gguf"], r"several q4_0 files.*a-q4_0.gguf, b-q4_0.gguf$"),
        (["pytorch_model.bin"], "use a GGUF"),
    ],
)
def test_ambiguous_or_missing_gguf_raises_config_error(names, message):
    with pytest.raises(ConfigError, match=message):
        select_gguf("a/b", names, "q4_0")


def test_local_gguf_is_validated_and_not_copied(tmp_path):
    write_ggufs(tmp_path, SHARDS)
    assert prepare_model(str(tmp_path / SHARDS[1]), "q4_0") == tmp_path / SHARDS[0]
    assert prepare_model(str(tmp_path / "Q8_0"), "q4_0") == tmp_path / SHARDS[0]

    (tmp_path / SHARDS[1]).write_text("version of a file that Git LFS has not fetched")
    with pytest.raises(ConfigError, match="not a GGUF"):
        prepare_model(str(tmp_path / SHARDS[0]), "q4_0")
    (tmp_path / SHARDS[1]).unlink()
    with pytest.raises(ConfigError, match=r"00002-of-00002.gguf is missing"):
        prepare_model(str(tmp_path / SHARDS[0]), "q4_0")


@pytest.mark.parametrize(
    "source", ["", "smollm", "models/gone.gguf", "./gone", "/no/such/folder", "a/b/c", "~no-such-user/x"]
)
def test_nonexistent_source_raises_config_error(source):
    with pytest.raises(ConfigError, match="no model at"):
        prepare_model(source, "q4_0")


def test_no_code_or_pickle_is_downloaded(hub):
    for name in ["modeling.py", "pytorch_model.bin", "consolidated.safetensors"]:
        (hub.remote / name).touch()
    assert prepare_model(REPOSITORY, "q4_0").name == "tiny-q4_0.gguf"
    assert [name for name in hub.downloaded if not name.endswith(".json")] == ["model.safetensors"]


def test_unsupported_architecture_is_rejected_before_weight_download(hub):
    (hub.remote / "config.json").write_text('{"model_type": "gemma3"}')
    with pytest.raises(ConfigError, match=r"gemma3.*use a GGUF"):
        prepare_model(REPOSITORY, "q4_0")
    assert "model.safetensors" not in hub.downloaded


def test_only_shards_of_selected_gguf_are_downloaded(hub, tmp_path):
    write_ggufs(hub.remote, ["m-Q4_0.gguf", *SHARDS])
    path = prepare_model(REPOSITORY, "q8_0")
    assert sorted(hub.downloaded) == SHARDS
    assert path.read_text() == f"GGUF {SHARDS[0]}"
    assert (path.parent / "m-Q8_0-00002-of-00002.gguf").exists()

    shutil.rmtree(tmp_path / "hub")
    assert prepare_model(REPOSITORY, "q8_0").read_text() == f"GGUF {SHARDS[0]}"


def test_explicit_file_overrides_quantization(hub):
    write_ggufs(hub.remote, ["m-Q4_0.gguf", "m[v2]-IQ3_M.gguf"])
    assert prepare_model(f"{REPOSITORY}:m[v2]-IQ3_M.gguf", "q4_0").read_text() == "GGUF m[v2]-IQ3_M.gguf"
    with pytest.raises(ConfigError, match=r"no file typo.gguf.*m-Q4_0.gguf"):
        prepare_model(f"{REPOSITORY}:typo.gguf", "q4_0")


def test_source_tag_selects_quantization(hub):
    write_ggufs(hub.remote, ["m-Q4_0.gguf", "m-UD-IQ3_M.gguf"])
    for source in (f"{REPOSITORY}:IQ3_M", f"hf.co/{REPOSITORY}:iq3_m", f"https://huggingface.co/{REPOSITORY}:IQ3_M"):
        assert prepare_model(source, "q4_0").name == "m-UD-IQ3_M.gguf"
    assert prepare_model(f"hf.co/{REPOSITORY}:latest", "q4_0").name == "m-Q4_0.gguf"
    assert prepare_model(f"{REPOSITORY}:Q8_0", "q4_0").name == "tiny-q8_0.gguf"


def test_source_tag_disables_quantization_fallback(hub):
    with pytest.raises(ConfigError, match="no q4_k_m file"):
        select_gguf("a/b", ["m-Q8_0.gguf"], "q4_k_m", tagged=True)
    with pytest.raises(ConfigError, match="no iq2_m file, and conversion supports only q4_0"):
        prepare_model(f"{REPOSITORY}:IQ2_M", "q4_0")
    assert not hub.downloaded
