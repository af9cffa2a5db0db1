import os

import pytest

from saferepr._replay.faultfile import state_folder


@pytest.fixture
def save(monkeypatch):
    def save(minute, rank=None, parent=1, **job):
        """One rank's file, as if it were saved on a node of its own."""
        with monkeypatch.context() as node:
            ranked = {} if rank is None else {"RANK": str(rank), "WORLD_SIZE": "16"}
            for name, value in (ranked | job).items():
                node.setenv(name, value)
            node.setattr(os, "getppid", lambda: parent)
            node.setattr(os, "getpid", lambda: 1000 + minute)
            (path := state_folder.new_path()).touch()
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
