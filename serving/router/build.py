"""Builds backends from a model's settings. Each kind is imported lazily, so that unused kinds cost no startup time."""

import asyncio
import socket
from collections import Counter
from collections.abc import Sequence
from functools import partial
from urllib.parse import urlsplit

from serving.backends.gpu import find_vllm_command
from serving.backends.protocol import Backend
from serving.config import BackendConfig
from serving.config.llamacpp import LlamaCppConfig
from serving.config.remote import OpenAIConfig, VllmConfig
from serving.router.pool import PoolSpec


def build_pool_specs(source: str, configs: Sequence[BackendConfig]) -> list[PoolSpec]:
    """Return a `PoolSpec` per config, named after its kind: `vllm`, then `vllm-2` for the second of that kind."""
    usable = [config for config in configs if not _is_unlaunchable(config, source)]
    specs = []
    kind_counts = Counter[str]()
    # If no config is usable, keep them all, so that starting them reports what is missing.
    for config in usable or configs:
        kind_counts[config.kind] += 1
        name = config.kind if kind_counts[config.kind] == 1 else f"{config.kind}-{kind_counts[config.kind]}"
        connect = partial(_build_backend, name, source, config)
        if isinstance(config, LlamaCppConfig) or config.url is None:
            specs.append(PoolSpec.for_local_backend(name, connect))
        else:
            specs.append(PoolSpec(name, partial(find_replicas, config.url), connect))
    return specs


def _is_unlaunchable(config: BackendConfig, source: str) -> bool:
    if not isinstance(config, VllmConfig) or config.url or config.command:
        return False
    return (config.source or source).lower().partition(":")[0].endswith("gguf") or not find_vllm_command()


def _build_backend(name: str, source: str, config: BackendConfig, address: str = "") -> Backend:
    match config:
        case LlamaCppConfig():
            from serving.backends.llamacpp import LlamaCppBackend

            return LlamaCppBackend(name, config.source or source, config)
        case OpenAIConfig():
            from serving.backends.openai import OpenAIBackend

            return OpenAIBackend(name, source, config, address)
        case VllmConfig(url=None):
            from serving.backends.vllm.launcher import ManagedVllmBackend

            return ManagedVllmBackend(name, source, config)
        case VllmConfig():
            from serving.backends.vllm.backend import VllmBackend

            return VllmBackend(name, source, config, address)


async def find_replicas(url: str) -> list[str]:
    """Resolve `url` through DNS, and return each replica's base URL (as for a headless Service or Compose service)."""
    parts = urlsplit(url)
    # A TLS certificate is for the hostname, which resolves to one load balancer. localhost is one machine.
    if parts.scheme == "https" or parts.hostname == "localhost":
        return [url]
    port = parts.port or 80
    records = await asyncio.get_running_loop().getaddrinfo(parts.hostname, port, type=socket.SOCK_STREAM)
    # A dual-stack replica has a record of each family, and is still one replica.
    hosts = {f"{address[0]}" for family, *_, address in records if family == socket.AF_INET}
    hosts = hosts or {f"[{address[0]}]" for *_, address in records}
    return [f"http://{host}:{port}{parts.path}" for host in sorted(hosts)]
