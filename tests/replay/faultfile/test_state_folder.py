import os
import tempfile

import pytest

from saferepr._base.storing.atomic import written_atomically
from saferepr._replay.faultfile import state_folder


@pytest.fixture
def save(monkeypatch):
    def save(minute, rank=None, parent=1, size=0, **job):
        """One rank's file, as if it were saved on a node of its own."""
        with monkeypatch.context() as node:
            ranked = {} if rank is None else {"RANK": str(rank), "WORLD_SIZE": "16"}
            for name, value in (ranked | job).items():
                node.setenv(name, value)
            node.setattr(os, "getppid", lambda: parent)
            node.setattr(os, "getpid", lambda: 1000 + minute)
            (path := state_folder.new_path()).touch()
        os.truncate(path, size)
        os.utime(path, (60 * minute, 60 * minute))
        state_folder.prune()
        return path

    return save


def kept(paths):
    return [path.exists() for path in paths]


def test_all_ranks_of_one_fault_are_kept_across_nodes(save):
    ranks = [save(1, rank, parent=100 + rank, MASTER_ADDR="node0") for rank in range(16)]
    for minute in range(2, 6):
        save(minute)
    assert all(kept(ranks))
    save(6)
    assert not any(kept(ranks))


def test_runs_of_a_container_job_are_separate_faults(save):
    runs = [[save(minute, rank, MASTER_ADDR="localhost") for rank in (0, 1)] for minute in range(7)]
    assert [kept(run) for run in runs] == [[False, False]] * 2 + [[True, True]] * 5


def test_runs_in_which_other_ranks_fault_are_told_apart_by_time(save):
    runs = [save(60 * rank, rank, MASTER_ADDR="localhost") for rank in range(7)]
    assert kept(runs) == [False] * 2 + [True] * 5


def test_the_folder_has_one_budget_in_bytes_but_keeps_the_newest_fault(save, monkeypatch):
    files = [save(minute, size=3 << 30) for minute in range(3)]
    assert kept(files) == [False, True, True]
    assert kept([*files, save(4, size=9 << 30)]) == [False, False, False, True]
    monkeypatch.setenv("WORLD_SIZE", "16")
    assert 16 * state_folder.budget_of_this_rank() == 8 << 30


def test_the_partial_files_of_dead_processes_are_swept_and_no_others():
    folder = state_folder.new_path().parent
    if not (child := os.fork()):
        with written_atomically(folder / "killed.fault"):
            os._exit(0)
    os.waitpid(child, 0)
    [dead] = folder.iterdir()
    elsewhere, old = (folder / f".saferepr-{child}-0000000{n}-x.partial" for n in (1, 2))
    elsewhere.touch(), old.touch(), os.utime(old, (0, 0))
    with written_atomically(folder / "alive.fault"):
        state_folder.new_path()
    assert kept([dead, old, elsewhere, folder / "alive.fault"]) == [False, False, True, True]


@pytest.mark.parametrize("planted", [None, "an open folder", "a link"])
def test_without_a_home_files_go_to_a_private_temporary_folder(monkeypatch, tmp_path, planted):
    monkeypatch.delenv("SAFEREPR_DIR"), monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    usual = tmp_path / f"saferepr-user-{os.getuid()}"
    if planted == "a link":
        usual.symlink_to(tempfile.mkdtemp())
    elif planted:
        usual.mkdir(), usual.chmod(0o777)
    folder = state_folder.new_path().parent
    assert folder.parent == tmp_path and folder.lstat().st_mode == 0o40700
    assert (folder == usual) == (planted is None)
