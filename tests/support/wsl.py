"""Makes this machine look like WSL, whose driver wipes a segment when it is exported."""

import os

PRETENCE = """
import os
exists = os.path.exists
os.path.exists = lambda path: path == "/dev/dxg" or exists(path)
"""


def pretend(monkeypatch, folder):
    """It holds in this process, and in the Pythons that it starts."""
    (folder / "wsl").mkdir()
    (folder / "wsl" / "sitecustomize.py").write_text(PRETENCE)
    monkeypatch.setenv("PYTHONPATH", str(folder / "wsl"), prepend=os.pathsep)
    monkeypatch.setenv("CUDARIG_EXPORT_WIPES", "1")
    exec(PRETENCE, {})
