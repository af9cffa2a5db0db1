"""A print that would have ended the program without saferepr never lets it exit with 0."""

import pytest

pytestmark = pytest.mark.cuda

START = """
import multiprocessing, sys
log = open("log.txt", "w")
def fault():
    saferepr.install(save=False)
    log.write("kept")
    ids = torch.tensor([5]).cuda()
    try:
        ids[ids].item()
    except RuntimeError:
        return ids
"""
IN_A_POOL = """
def work():
    print(fault())
with log, multiprocessing.get_context("fork").Pool(1) as pool:
    log.write("kept"), print(5)
    pool.apply(work)
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("print(f'{fault()[0]:d}'), sys.exit(0)", 120),
        ("print(fault()), 1 / 0", 1),
        (IN_A_POOL, 1),
        ("print(saferepr.describe([ids := fault()]))\nwith saferepr.rescued(): print(ids)", 0),
    ],
    ids=["a print", "an error too", "in a pool", "on purpose"],
)
def test_the_status_tells_of_the_fault_and_no_output_is_lost(programs, ending, status):
    done = programs.python(programs.write(START + ending))
    assert done.status == status and "5" in done.out, done.err
    assert done.err.count("saferepr: index 5") == 1
    assert (programs.folder / "log.txt").read_text() == "kept"
