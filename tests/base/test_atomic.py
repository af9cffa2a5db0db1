import os

import pytest

from saferepr import SafereprError
from saferepr._base.storing.atomic import written_atomically


def test_a_file_is_on_the_disk_before_it_takes_the_old_ones_place(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda n: synced.append((os.fstat(n).st_size, path.read_text()))
    )
    with written_atomically(path) as draft:
        draft.file.write(b"newer")
    assert synced == [(5, "old")] and path.read_text() == "newer"


def test_a_failed_write_names_the_cause_and_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with (
        pytest.raises(SafereprError, match="file cannot be written: No space"),
        written_atomically(path),
    ):
        raise OSError(28, "No space")
    assert os.listdir(tmp_path) == ["file"] and path.read_text() == "old"
