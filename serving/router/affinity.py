"""Replica selection by rendezvous hashing with bounded load.

The order depends only on the request and the replicas' addresses, so routers agree without shared state, and adding or
removing a replica remaps only its own keys.
"""

from collections.abc import Collection
from hashlib import blake2b
from itertools import takewhile
from typing import Protocol, TypeVar

from serving.types.generation import BackendRequest

_PRIME = 2**61 - 1
_PREFIX_CHARACTERS = 256
# A replica is overloaded at 1.25 * mean load + 2. Without the slack, a second request would skip a warm replica
# whenever the others were idle, although a GPU runs a batch of three almost as fast as a batch of one.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 2


class Candidate(Protocol):
    seed: int

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


def compute_stable_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


def rank_replicas(candidates: Collection[C], request: BackendRequest) -> list[C]:
    """Sort `candidates` by cache affinity for the grammar and prompt of `request`, with overloaded ones last."""
    if len(candidates) < 2:
        return list(candidates)
    key = compute_stable_hash(_build_affinity_key(request))
    load_limit = _LOAD_FACTOR * sum(candidate.load for candidate in candidates) / len(candidates) + _LOAD_SLACK
    return sorted(candidates, key=lambda replica: (replica.load >= load_limit, (key ^ replica.seed) ** 3 % _PRIME))


def _build_affinity_key(request: BackendRequest) -> str:
    """Return the cacheable part of `request`: system messages, and the schema or the first user message's prefix."""
    messages = request.messages
    instructions = [message.content for message in takewhile(lambda message: message.role == "system", messages)]
    if request.contract:
        subject = request.contract.outline  # not the grammar, which varies per input if there is a verbatim field
    else:
        subject = next((message.content[:_PREFIX_CHARACTERS] for message in messages if message.role == "user"), "")
    return f"{request.tenant}\0{subject}\0{instructions}"
