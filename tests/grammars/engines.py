"""Adapters that compile GBNF with each grammar engine and return an `accepts(text)` predicate."""

from functools import cache

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

BYTES = llguidance.LLTokenizer("byte")


def compile_llguidance(gbnf):
    """Compile `gbnf` with llguidance's GBNF converter, as vLLM does."""
    start = llguidance.LLMatcher(BYTES, gbnf_to_lark(gbnf), log_level=0)
    assert not start.is_error(), start.get_error()

    def accepts_text(text):
        matcher, tokens = start.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return accepts_text


@cache
def _get_xgrammar_compiler():
    import xgrammar

    info = xgrammar.TokenizerInfo([bytes([byte]) for byte in range(256)] + [b"</s>"], stop_token_ids=[256])
    return xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False, enable_dynamic_compilation=True)


def compile_xgrammar(gbnf):
    """Compile `gbnf` with xgrammar and check its token masks, which use fast paths that its parser does not."""
    import xgrammar

    compiled = _get_xgrammar_compiler().compile_grammar(gbnf)
    bitmask = xgrammar.allocate_token_bitmask(1, 257)
    words = bitmask.numpy()[0]

    def accepts_text(text):
        matcher = xgrammar.GrammarMatcher(compiled)
        for token in [*text.encode(), 256]:
            matcher.fill_next_token_bitmask(bitmask)
            if not int(words[token // 32]) >> token % 32 & 1:
                return False
            assert matcher.accept_token(token)
        return True

    return accepts_text


class LlamaCppEngine:
    """llama.cpp's grammar parser and sampler, over a model's vocabulary."""

    def __init__(self, gguf):
        import llama_cpp

        self._api = llama_cpp
        self._model = llama_cpp.Llama(str(gguf), vocab_only=True, verbose=False)
        self._vocabulary = llama_cpp.llama_model_get_vocab(self._model.model)
        self._pieces = {self._model.detokenize([token]) for token in range(400)} - {b"\0"}

    def can_tokenize(self, text):
        """Return whether the vocabulary, which lacks a few bytes, has every byte of `text`."""
        return all(bytes([byte]) in self._pieces for byte in text.encode())

    def compile_grammar(self, gbnf):
        api = self._api

        def accepts_text(text):
            sampler = api.llama_sampler_init_grammar(self._vocabulary, gbnf.encode(), b"root")
            assert sampler, "llama.cpp rejected the grammar"
            try:
                for token in self._model.tokenize(text.encode(), add_bos=False):
                    if not self._is_token_allowed(sampler, token):
                        return False
                    api.llama_sampler_accept(sampler, token)
                return self._is_token_allowed(sampler, self._model.token_eos())
            finally:
                api.llama_sampler_free(sampler)

        return accepts_text

    def _is_token_allowed(self, sampler, token):
        candidates = (self._api.llama_token_data * 1)(self._api.llama_token_data(token, 0.0, 0.0))
        self._api.llama_sampler_apply(sampler, self._api.llama_token_data_array(candidates, 1, -1, False))
        return candidates[0].logit == 0
