"""The released saferepr, from the repository's history."""

import subprocess

import pytest

from support import ROOT

RELEASE = "c7a4cb2"


def unpack(folder):
    """The folder that holds its package."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, "saferepr"], capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the repository's history")
    (folder := folder / "released").mkdir()
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return folder
