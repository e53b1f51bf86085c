"""Decoding methods to compare. All share the same prompt, pipeline and validator."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Final, Literal

import grammars
from grammars import Contract
from serving.router import Router
from serving.types.generation import BackendRequest, Delta, FinishEvent


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    constraint: Literal["nothing", "syntax", "schema"]  # what constrains decoding
    repairs_output: bool  # whether invalid output is repaired or retried


METHODS: Final[Mapping[str, Method]] = {
    "prompt": Method("prompt", "nothing", repairs_output=False),
    "repair": Method("repair", "nothing", repairs_output=True),
    "json": Method("json", "syntax", repairs_output=False),
    "grammar": Method("grammar", "schema", repairs_output=True),
}


class RelaxedRouter(Router):
    """Wraps a router and relaxes each request's grammar to `Method.constraint`."""

    def __init__(self, router: Router, method: Method) -> None:
        super().__init__({}, default=method.name)  # all requests are delegated to `router`
        self._router, self._method = router, method

    async def generate(self, model: str, request: BackendRequest) -> AsyncGenerator[Delta | FinishEvent, None]:
        is_relaxed = self._method.constraint != "schema"
        if is_relaxed:
            contract = _compile_json_mode_schema(request.contract) if self._method.constraint == "syntax" else None
            request = replace(request, contract=contract)
        async with aclosing(self._router.generate(model, request)) as events:
            async for event in events:
                if is_relaxed and isinstance(event, FinishEvent):
                    # The pipeline repairs an output only if it is marked as unconstrained.
                    event = replace(event, constrained=not self._method.repairs_output)
                yield event


def _compile_json_mode_schema(contract: Contract | None) -> Contract:
    """Compile the JSON-mode schema: any object, as in OpenAI's API, or any value for a non-object `contract`."""
    schema = contract.schema if contract else None
    is_object = isinstance(schema, dict) and schema.get("type") == "object"
    return grammars.compile({"type": "object"} if is_object else {})
