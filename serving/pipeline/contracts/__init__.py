"""Compilation of request schemas, with a per-tenant cache and resource limits."""
