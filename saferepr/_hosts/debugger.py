"""The debugger plugin of every release calls this, so it keeps its place."""

from saferepr._debugger.debugger import on_loaded

__all__ = ["on_loaded"]
