"""Copies saferepr and its dependencies into a folder, for the plugin to ship.

python make_bundle.py FOLDER
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
OLDEST_PYTHON = "3.10"


def version():
    source = (ROOT / "saferepr" / "__init__.py").read_text(encoding="utf-8")
    return re.search(r'^__version__ = "(.+)"$', source, re.MULTILINE)[1]


def make_bundle(folder):
    """The dependencies' licences come along in their .dist-info folders."""
    options = ["--quiet", "--disable-pip-version-check", "--no-compile", "--no-deps"]
    options += ["--only-binary=:all:", "--python-version", OLDEST_PYTHON, "--target", folder]
    requirements = ["--requirement", HERE / "bundle-requirements.txt"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *requirements], check=True)
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "saferepr", folder / "saferepr", ignore=ignored)
    for licence in ROOT.glob("LICENSE*"):
        shutil.copy(licence, folder / "saferepr")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    make_bundle(Path(sys.argv[1]))
