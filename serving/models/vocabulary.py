"""A `tokenizer.json`, and the GGUF metadata that makes llama.cpp tokenize identically."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gguf
from gguf import TokenType
from pydantic import BaseModel, NonNegativeInt

from serving.errors import ConfigError
from serving.models.architecture import UnconvertibleModel, read_json

_Step = dict[str, Any]

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
)
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# llama.cpp identifies pre-tokenizers by name. A wrong name silently corrupts every prompt, so only exact matches count.
_PRE_TOKENIZERS = {
    ("bytes and words",): "gpt-2",
    ("digits", "bytes and words"): "smollm",
    (rf"{_WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}", "bytes"): "llama-bpe",
    (rf"{_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}", "bytes"): "qwen2",
    (rf"{_CASED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}", "bytes"): "tekken",
}


class _AddedToken(BaseModel):
    id: NonNegativeInt
    content: str
    special: bool = False


class _Bpe(BaseModel):
    type: Literal["BPE"] = "BPE"
    vocab: dict[str, NonNegativeInt]
    merges: list[str] | list[tuple[str, str]]
    byte_fallback: bool = False  # true for a SentencePiece vocabulary


class _Tokenizer(BaseModel):
    model: _Bpe
    added_tokens: list[_AddedToken] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None


class _EosConfig(BaseModel):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: _Tokenizer
    pre_tokenizer: str
    special: gguf.SpecialVocab
    vocab_size: int

    def write_metadata(self, writer: gguf.GGUFWriter) -> None:
        texts, types = self._build_token_table()
        sentencepiece = self.tokenizer.model.byte_fallback
        writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(texts)
        writer.add_token_types(types)
        writer.add_add_space_prefix(self._has_space_prefix())
        if sentencepiece:
            writer.add_token_scores(self._compute_scores(texts))
        self.special.add_to_gguf(writer, quiet=True)

    def _build_token_table(self) -> tuple[list[str], list[TokenType]]:
        model = self.tokenizer.model
        # The embedding table is often padded past the tokenizer's last token.
        texts = [f"[PAD{token}]" for token in range(self.vocab_size)]
        types = [TokenType.UNUSED] * self.vocab_size
        for text, token in model.vocab.items():
            is_byte = model.byte_fallback and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
            texts[token], types[token] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
        for added in self.tokenizer.added_tokens:
            if added.id >= self.vocab_size:
                continue  # a padding token that was given no embedding
            # Fine-tunes often omit `special` on turn markers. User text is never tokenized to a control token.
            if added.special or re.fullmatch(r"<\|.+\|>", added.content):
                texts[added.id], types[added.id] = added.content, TokenType.CONTROL
            else:
                text = added.content.replace("▁", " ") if model.byte_fallback else added.content
                texts[added.id], types[added.id] = text, TokenType.USER_DEFINED
        return texts, types

    def _compute_scores(self, texts: list[str]) -> list[float]:
        """Score tokens by negated merge rank, since llama.cpp merges the pair with the highest score first."""
        merges = self.tokenizer.model.merges
        ranks: dict[str, int] = {}
        for rank, merge in enumerate(merges):
            ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
        return [-float(ranks.get(text, len(merges))) for text in texts]

    def _has_space_prefix(self) -> bool:
        steps = [*_flatten_steps(self.tokenizer.normalizer), *_flatten_steps(self.tokenizer.pre_tokenizer)]
        metaspaces = (s for s in steps if s.get("type") == "Metaspace" and s.get("prepend_scheme") != "never")
        has_prepend = any(step.get("type") == "Prepend" for step in steps)
        return has_prepend or any(step.get("add_prefix_space", True) for step in metaspaces)


def read_vocabulary(source: str, directory: Path, vocab_size: int) -> Vocabulary:
    tokenizer = read_json(source, directory / "tokenizer.json", _Tokenizer)
    if (max_id := max(tokenizer.model.vocab.values(), default=vocab_size)) >= vocab_size:
        raise UnconvertibleModel(source, f"tokenizer.json id {max_id} exceeds vocab_size ({vocab_size}) in config.json")
    sentencepiece = tokenizer.model.byte_fallback
    steps = tuple(map(_describe_step, _flatten_steps(tokenizer.pre_tokenizer)))
    pre_tokenizer = "default" if sentencepiece else _PRE_TOKENIZERS.get(steps)
    if pre_tokenizer is None:
        raise UnconvertibleModel(source, f"tokenizer.json has unsupported pre-tokenizer {tokenizer.pre_tokenizer}")
    try:
        special = gguf.SpecialVocab(directory, load_merges=not sentencepiece, n_vocab=vocab_size)
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"the tokenizer files of {source} are corrupt ({error}): download them again") from error
    # If the files do not specify BOS or EOS insertion, transformers adds neither, but llama.cpp may.
    special.add_special_token = {"bos": False, "eos": False} | special.add_special_token
    _add_eos_tokens(special, source, directory, vocab_size)
    return Vocabulary(tokenizer, pre_tokenizer, special, vocab_size)


def _add_eos_tokens(special: gguf.SpecialVocab, source: str, directory: Path, vocab_size: int) -> None:
    """Register the model's EOS tokens. GGUF has fields for at most three."""
    eos_token_ids = [special.special_token_ids.get("eos")]
    for path in (directory / "generation_config.json", directory / "config.json"):
        if path.exists():
            configured = read_json(source, path, _EosConfig).eos_token_id
            eos_token_ids += configured if isinstance(configured, list) else [configured]
    distinct = dict.fromkeys(token for token in eos_token_ids if token is not None and token < vocab_size)
    special.special_token_ids.update(zip(("eos", "eot", "eom"), distinct, strict=False))


def _flatten_steps(step: _Step | None) -> Iterator[_Step]:
    if step and step.get("type") == "Sequence":
        for inner in step.get("pretokenizers") or step.get("normalizers") or []:
            yield from _flatten_steps(inner)
    elif step:
        yield step


def _describe_step(step: _Step) -> str:
    match step:
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes and words" if step.get("use_regex", True) else "bytes"
    return "unknown"
