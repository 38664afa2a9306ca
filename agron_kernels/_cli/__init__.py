"""The `agron-kernels` command."""

from .commands import main

__all__ = ["main"]
