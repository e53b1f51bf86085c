"""A fake model with scripted token distributions, for testing the real engine."""

import itertools
import threading
from contextlib import asynccontextmanager

import numpy as np

from serving.backends.llamacpp import LlamaCppBackend, LoadedModel
from serving.config.llamacpp import LlamaCppConfig
from serving.decoding.vocabulary import Vocabulary
from serving.engine.costs import BatchCostModel
from serving.engine.model import CacheFull
from serving.engine.template import ChatTemplate
from serving.types.generation import BackendRequest, Message
from tests.outcome import collect_events

SPECIALS = [b"<|end|>", b"<|user|>", b"<|assistant|>"]
END_TOKEN = SPECIALS[0]
WORDS = [b'{"', b'":', b' "', b'",', b'"}', b'".', b"null", b" null"]
TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|assistant|>"
# The fixed cost is high and the per-token cost low, so drafts always pay off. Multiples of four are cheapest.
COSTS = BatchCostModel(
    batches=tuple(20 + size + 3 * (size % 4) for size in range(1, 17)), token=1, row=0.1, attention=0
)


class ScriptedModel:
    """`script(prompt, output)` takes two byte strings and returns `{piece: probability}` for the next token."""

    batch_size, max_outputs = 64, 32

    def __init__(self, script, *, words=WORDS, tags=(), context=2048, slot_count=12, supports_rollback=True):
        self.pieces = [bytes([byte]) for byte in range(256)] + SPECIALS + list(tags) + list(words)
        self.ids = {piece: token for token, piece in enumerate(self.pieces)}
        self.vocabulary = Vocabulary(
            self.pieces, self._tokenize, special_tokens=range(256, 259 + len(tags)), eog_tokens=[256]
        )
        self.script, self.slot_count, self.supports_rollback = script, slot_count, supports_rollback
        self.context = self.capacity = context
        self.cells = [[] for _ in range(slot_count)]  # (serial, token); shared cells have one serial
        self.states = [b""] * slot_count  # without rollback: the text in each slot's recurrent state
        self.batches = []
        self.resume_event = threading.Event()  # clear it to block the engine inside a forward pass
        self.resume_event.set()
        self._serials = itertools.count()

    def _tokenize(self, text):
        tokens = []
        while text:
            piece = next(text[:size] for size in range(min(len(text), 16), 0, -1) if text[:size] in self.ids)
            tokens.append(self.ids[piece])
            text = text[len(piece) :]
        return tokens

    def forward(self, segments):
        assert self.resume_event.wait(10)
        size = sum(len(segment.tokens) for segment in segments)
        assert 0 < size <= self.batch_size
        if len({cell for cells in self.cells for cell in cells}) + size > self.capacity:
            raise CacheFull
        self.batches.append([(segment.seq_id, len(segment.tokens), len(segment.outputs)) for segment in segments])
        rows = []
        for segment in segments:
            cells = self.cells[segment.seq_id]
            assert segment.start == len(cells)
            assert self.supports_rollback or self.states[segment.seq_id] == self._decode_cells(cells)
            cells += [(next(self._serials), token) for token in segment.tokens]
            self.states[segment.seq_id] = None if self.supports_rollback else self._decode_cells(cells)
            rows += [self._compute_logits(cells[: segment.start + index + 1]) for index in segment.outputs]
        assert len(rows) <= self.max_outputs
        return np.array(rows, np.float32).reshape(-1, len(self.pieces))

    def _compute_logits(self, cells):
        # The script reads the KV cache, not the request, so a stale or misplaced cell changes the output.
        prompt, _, output = self._decode_cells(cells).rpartition(b"<|assistant|>")
        row = np.full(len(self.pieces), -40.0)
        for piece, probability in self.script(prompt.replace(b"<|user|>", b""), output).items():
            row[self.ids[piece]] = np.log(probability)
        return row

    def _decode_cells(self, cells):
        return b"".join(self.pieces[token] for _, token in cells)

    def truncate_sequence(self, seq_id, length):
        del self.cells[seq_id][length:]
        if not length:
            self.states[seq_id] = b""

    def copy_prefix(self, source, target, length):
        assert not self.cells[target]
        self.cells[target], self.states[target] = self.cells[source][:length], self.states[source]

    def save_state(self, seq_id):
        return self.states[seq_id]

    def restore_state(self, seq_id, state):
        self.states[seq_id] = state
        return True

    def close(self):
        pass


def script_outputs(*texts, words=WORDS):
    """Return a script that generates the first of `texts` that starts with the current output, then stops."""
    targets = [text.encode() for text in texts]

    def predict_token(prompt, output):
        remaining_bytes = next((target[len(output) :] for target in targets if target.startswith(output)), b"")
        return {
            max(
                (word for word in words if remaining_bytes.startswith(word)),
                key=len,
                default=remaining_bytes[:1] or END_TOKEN,
            ): 1.0
        }

    return predict_token


def create_scripted_backend(model, *, template=TEMPLATE, **settings):
    def load_model(source, config):
        model.cells = [[] for _ in range(model.slot_count)]
        costs = COSTS if config.drafts and model.supports_rollback else None
        return LoadedModel(model, ChatTemplate(template, model.vocabulary), costs)

    return LlamaCppBackend("scripted", "", LlamaCppConfig(**settings), load_model)


@asynccontextmanager
async def run_backend(model, **settings):
    backend = create_scripted_backend(model, **settings)
    try:
        await backend.start()
        yield backend
    finally:
        model.resume_event.set()
        await backend.aclose()


async def generate_output(backend, text="Go.", contract=None, **options):
    return await collect_events(
        backend.generate(BackendRequest((Message("user", text),), contract, input_text=text, **options))
    )
