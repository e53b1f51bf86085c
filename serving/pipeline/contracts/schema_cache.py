"""Compiles and caches request schemas and grammars without blocking the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import grammars
from grammars import Contract, SchemaError, lossless_json
from grammars.cache import LruCache, use_owner
from serving.errors import InvalidSchema, Overloaded, TooLarge

_COMPILE_THREAD_COUNT = 4  # they share the GIL, but a cheap schema need not queue behind an expensive one
_MAX_PENDING_COMPILATIONS = 256

Compiler = Callable[[Any], Contract]
_Key = tuple[str, Compiler, str, bytes]


class SchemaCache:
    """One LRU cache keyed by tenant. Sharing entries between tenants would be a timing side channel."""

    def __init__(self, max_schema_bytes: int) -> None:
        self._max_schema_bytes = max_schema_bytes
        self._cache = LruCache[Contract]()
        self._pending: dict[_Key, asyncio.Future[Contract]] = {}
        self._executor = ThreadPoolExecutor(_COMPILE_THREAD_COUNT, "compile")

    async def compile_schema(self, tenant: str, definition: Any, param: str, compiler: Compiler) -> Contract:
        text = lossless_json.dumps(definition, separators=(",", ":")).encode(errors="surrogatepass")
        key = (tenant, compiler, param, text)
        if (contract := self._cache.get(key)) is not None:
            return contract
        if key not in self._pending:
            self.check_size(len(text), param)
            if len(self._pending) >= _MAX_PENDING_COMPILATIONS:
                raise Overloaded(f"the schema compilation queue is full ({_MAX_PENDING_COMPILATIONS} schemas)")
            build = use_owner(tenant)(self._build_contract)
            future = asyncio.get_running_loop().run_in_executor(self._executor, build, definition, param, compiler)
            future.add_done_callback(partial(self._store_result, key))
            self._pending[key] = future
        return await asyncio.shield(self._pending[key])  # other requests may await the same future

    async def bind_input(self, contract: Contract, input_text: str) -> Contract:
        """Constrain verbatim strings to spans of `input_text`. The grammar differs per input, so it is not cached."""
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, compile_eagerly, input_text, "input", contract.grounded
        )

    def check_size(self, size_bytes: int, param: str) -> None:
        if size_bytes > self._max_schema_bytes:
            message = f"{param} is {size_bytes} bytes, and limits.schema_bytes is {self._max_schema_bytes}"
            raise TooLarge(message, param=param)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _build_contract(self, definition: Any, param: str, compiler: Compiler) -> Contract:
        contract = compile_eagerly(definition, param, compiler)
        _ = contract.memory_bytes  # serializes a grammar, which `_store_result` must not do on the event loop
        return contract

    def _store_result(self, key: _Key, future: asyncio.Future[Contract]) -> None:
        del self._pending[key]
        if not (future.cancelled() or future.exception()):
            self._cache.put(key, future.result(), future.result().memory_bytes)


@dataclass(frozen=True, slots=True)
class TenantSchemaCache:
    cache: SchemaCache
    tenant: str

    async def compile_schema(self, definition: Any, param: str, compiler: Compiler = grammars.json_schema) -> Contract:
        """Compile `definition`, the JSON value of the request field `param`."""
        return await self.cache.compile_schema(self.tenant, definition, param, compiler)


def compile_eagerly(definition: Any, param: str, compiler: Compiler = grammars.compile) -> Contract:
    """Compile synchronously, including the lazy attributes that the event loop reads. Backends serialize grammars."""
    try:
        contract = compiler(definition)
        _ = contract.outline
        if contract.schema is None:
            contract.byte_matcher()  # used to validate non-JSON output
    except SchemaError as error:
        raise InvalidSchema(f"{param}: {error}", keyword=error.keyword, pointer=error.pointer, param=param) from error
    return contract
