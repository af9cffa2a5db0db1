"""Plugins of every release call this, so it keeps its place."""

from saferepr._editor import ask, page

__all__ = ["ask", "page"]
