"""Custom CPU kernels for llama.cpp's graphs, generated in Python and compiled by LLVM. See docs/kernels.md."""

from serving.engine.kernels.model import Kernels, UnsupportedPlatformError

__all__ = ["Kernels", "UnsupportedPlatformError"]
