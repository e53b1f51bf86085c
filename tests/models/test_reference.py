"""Compares converted GGUF files under llama.cpp with the original models under transformers."""

import copy
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFWriter
from huggingface_hub import snapshot_download
from llama_cpp import Llama

from serving.models import prepare_model
from serving.models.architecture import _ARCHITECTURES, read_architecture
from serving.models.hub import _METADATA_FILES
from serving.models.vocabulary import _PRE_TOKENIZERS, read_vocabulary

pytestmark = pytest.mark.torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGLISH = "The steel flask holds 500 ml, and it's hot for 24 hours. Buyers say that they would buy it again."
CHINESE = "这颗宝石被称为“海上明珠”，产自南海，售价为1999元。顾客都说质量很好。"
TEXTS = [
    ENGLISH,
    CHINESE,
    '{\n  "price":   [12345.6, -7],\r\n\t"ok": true}\n\n',
    "  naïve CamelCase HE'S 🙂 ／全角１２ ",
]
GRANITE = {
    "model_type": "granite",
    "attention_multiplier": 0.125,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
SMOLLM3 = {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": None, "bos_token_id": None}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "tied": ("bfloat16", {"tie_word_embeddings": True}),
    "biases": ("float32", {"head_dim": 32, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("float16", {"model_type": "mistral"}),
    "linear": ("bfloat16", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("bfloat16", {"rope_parameters": YARN_ROPE}),
    "llama3": ("bfloat16", {"rope_parameters": LLAMA3_ROPE}),
    "granite-tied": ("bfloat16", GRANITE | {"tie_word_embeddings": True}),
    "granite-biases": ("float32", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-llama3": ("bfloat16", GRANITE | {"rope_parameters": LLAMA3_ROPE}),
    "smollm3-tied": ("bfloat16", SMOLLM3 | {"tie_word_embeddings": True}),
    "smollm3-yarn": ("bfloat16", SMOLLM3 | {"rope_parameters": YARN_ROPE}),
    "qwen2-tied": ("bfloat16", {"model_type": "qwen2", "tie_word_embeddings": True}),
    "qwen2-yarn": ("float16", {"model_type": "qwen2", "rope_parameters": YARN_ROPE}),
    "qwen3-tied": ("bfloat16", {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-yarn": ("bfloat16", {"model_type": "qwen3", "head_dim": 32, "rope_parameters": YARN_ROPE}),
}


def load_model(path):
    return Llama(str(path), n_ctx=256, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)


def compute_llama_logits(model, tokens):
    model.eval(tokens)
    return model.scores[: len(tokens)]


def compute_reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model.float().eval()(torch.tensor([tokens])).logits[0].numpy()


def test_smollm_tokenization_matches_reference(gguf):
    from transformers import AutoTokenizer

    reference, converted = AutoTokenizer.from_pretrained(SMOLLM), Llama(str(gguf), vocab_only=True, verbose=False)
    chat = reference.apply_chat_template([{"role": "user", "content": CHINESE}], tokenize=False)
    for text in [*TEXTS, chat]:
        assert converted.tokenize(text.encode(), special=True) == reference.encode(text)
    assert converted.metadata["tokenizer.chat_template"] == reference.chat_template
    assert converted.token_eos() == reference.eos_token_id


@pytest.mark.parametrize("text", [ENGLISH, CHINESE], ids=["English", "Chinese"])
def test_smollm_logits_match_reference(text):
    from transformers import AutoModelForCausalLM

    converted = load_model(prepare_model(SMOLLM, "f16"))
    tokens = converted.tokenize(text.encode())
    expected = compute_reference_logits(AutoModelForCausalLM.from_pretrained(SMOLLM), tokens)
    actual = compute_llama_logits(converted, tokens)

    # The argmax tokens match, except for ties within half precision.
    argmax_logits = expected[np.arange(len(tokens)), actual.argmax(axis=1)]
    np.testing.assert_allclose(argmax_logits, expected.max(axis=1), atol=0.02)
    top_token_ids = np.argsort(expected)[:, -5:]
    np.testing.assert_allclose(
        np.take_along_axis(actual, top_token_ids, 1), np.take_along_axis(expected, top_token_ids, 1), atol=0.2
    )


@pytest.mark.parametrize(("precision", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_sharded_variant_logits_match_reference(model_directory, precision, changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = json.loads((model_directory / "config.json").read_text())
    settings |= {"num_hidden_layers": 2, "max_position_embeddings": 256, "tie_word_embeddings": False} | changes
    config = AutoConfig.for_model(**copy.deepcopy(settings))  # transformers mutates `rope_parameters`
    reference = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, precision))
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.1)
    (model_directory / "model.safetensors").unlink()
    reference.save_pretrained(model_directory, max_shard_size="40KB")
    assert len(list(model_directory.glob("*.safetensors"))) > 1

    tokens = list(range(30, 230))
    actual = compute_llama_logits(load_model(prepare_model(str(model_directory), "f16")), tokens)
    np.testing.assert_allclose(actual, compute_reference_logits(reference, tokens), atol=0.03)


@pytest.mark.parametrize("model_type", ["granite", "qwen2", "qwen3", "smollm3"])
def test_config_defaults_match_reference(model_type):
    from transformers import AutoConfig

    reference = AutoConfig.for_model(model_type, use_sliding_window=True).to_dict()
    reference["rope_theta"] = reference.pop("rope_parameters")["rope_theta"]
    fields = _ARCHITECTURES[model_type].model_fields
    # A default of None is derived from other keys.
    defaults = {key: field.default for key, field in fields.items() if not field.is_required()}
    keys = {key for key in defaults.keys() & reference.keys() if defaults[key] is not None} - {"use_sliding_window"}
    assert {key: defaults[key] for key in keys} == {key: reference[key] for key in keys}


@pytest.mark.parametrize("repository", ["ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_published_config_and_tokenizer_match_reference(repository, tmp_path):
    from transformers import AutoTokenizer

    directory = Path(snapshot_download(repository, allow_patterns=_METADATA_FILES))
    architecture = read_architecture(repository, directory)
    with closing(GGUFWriter(tmp_path / "vocabulary.gguf", architecture.gguf_name)) as writer:
        architecture.write_metadata(writer)
        read_vocabulary(repository, directory, architecture.vocab_size).write_metadata(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
    converted = Llama(str(tmp_path / "vocabulary.gguf"), vocab_only=True, verbose=False)

    reference = AutoTokenizer.from_pretrained(directory)
    chat = reference.apply_chat_template([{"role": "user", "content": CHINESE}], tokenize=False)
    for text in [*TEXTS, chat, " a".join(reference.get_added_vocab())]:
        assert converted.tokenize(text.encode(), special=True) == reference.encode(text)
    assert converted.metadata["tokenizer.chat_template"] == reference.chat_template
    assert converted.token_eos() == reference.eos_token_id


def convert_tokenizer(model_directory, tokenizer):
    """Convert `tokenizer` with a randomly initialized model, and load it in llama.cpp."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = json.loads((model_directory / "config.json").read_text()) | {"vocab_size": tokenizer.get_vocab_size()}
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings)).save_pretrained(model_directory)
    tokenizer.save(str(model_directory / "tokenizer.json"))
    return Llama(str(prepare_model(str(model_directory), "f16")), vocab_only=True, verbose=False)


@pytest.mark.parametrize("steps", _PRE_TOKENIZERS, ids=_PRE_TOKENIZERS.values())
def test_pre_tokenizer_matches_reference(model_directory, steps):
    from tokenizers import Regex, Tokenizer, models, trainers
    from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

    pre_tokenizers = {
        "digits": Digits(individual_digits=True),
        "bytes": ByteLevel(add_prefix_space=False, use_regex=False),
        "bytes and words": ByteLevel(add_prefix_space=False),
    }
    reference = Tokenizer(models.BPE())
    reference.pre_tokenizer = Sequence([pre_tokenizers.get(step) or Split(Regex(step), "isolated") for step in steps])
    reference.train_from_iterator(TEXTS, trainers.BpeTrainer(initial_alphabet=ByteLevel.alphabet()))

    converted = convert_tokenizer(model_directory, reference)
    for text in TEXTS:
        assert converted.tokenize(text.encode()) == reference.encode(text).ids


def test_sentencepiece_tokenization_matches_reference(model_directory):
    from tokenizers import Tokenizer, models, normalizers, processors, trainers

    trained_tokenizer = Tokenizer(models.BPE())
    trained_tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained_tokenizer.train_from_iterator([*ENGLISH.split(), CHINESE[:9]], trainers.BpeTrainer(special_tokens=reserved))
    model = json.loads(trained_tokenizer.to_str())["model"]
    reference = Tokenizer(models.BPE(model["vocab"], list(map(tuple, model["merges"])), byte_fallback=True))
    reference.normalizer = trained_tokenizer.normalizer
    reference.add_special_tokens(reserved[:3])
    reference.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    (model_directory / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')

    converted = convert_tokenizer(model_directory, reference)
    for text in TEXTS:
        assert converted.tokenize(text.encode()) == reference.encode(text).ids
