"""Records the engine's logits, and compares them with logits recomputed from an empty KV cache."""

from contextlib import closing

import numpy as np

from serving.backends.llamacpp import load_model
from serving.engine.model import SequenceInput


def record_logits(model):
    """Patch `model` to record each segment's last row of logits, with the tokens that its sequence should hold."""
    rows, sequences, forward, copy_prefix = [], {}, model.forward, model.copy_prefix

    def record_forward(segments):
        logits, row = forward(segments), 0
        for segment in segments:
            sequences[segment.seq_id] = tokens = sequences.get(segment.seq_id, [])[: segment.start] + segment.tokens
            row += len(segment.outputs)
            if segment.outputs:
                rows.append((tokens[: segment.start + segment.outputs[-1] + 1], logits[row - 1, :2000].copy()))
        return logits

    def record_copy_prefix(source, target, length):
        sequences[target] = sequences[source]
        copy_prefix(source, target, length)

    model.forward, model.copy_prefix = record_forward, record_copy_prefix
    return rows


def compute_max_logit_error(rows, path, config):
    """Return the maximum absolute logit error over an evenly spaced sample of `rows`."""
    differences = []
    with closing(load_model(path, config).model) as reference:
        for tokens, logits in rows[:: len(rows) // 60 + 1]:
            for start in range(0, len(tokens), reference.batch_size):
                chunk = tokens[start : start + reference.batch_size]
                expected = reference.forward([SequenceInput(0, start, chunk, [len(chunk) - 1])])[0, : len(logits)]
            differences.append(np.abs(logits - expected).max())
            reference.truncate_sequence(0, 0)
    return max(differences)
