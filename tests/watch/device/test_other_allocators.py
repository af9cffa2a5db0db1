import pytest

pytestmark = pytest.mark.cuda

ASYNC = dict.fromkeys(["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"], "backend:cudaMallocAsync")


@pytest.mark.parametrize("mode", ["watch", "guard"])
def test_marks_and_guard_work_under_cuda_malloc_async(programs, mode):
    script = programs.write("""
        table, ids = torch.ones(2).cuda(), torch.tensor([7]).cuda()
        table[ids].tolist()
    """)
    options = ["--mode", mode, "--save", programs.fault_file]
    done = programs.python("-m", "saferepr", "run", *options, script, **ASYNC)
    assert programs.diagnosis()["value"] == 7 and "part of saferepr" not in done.err
    assert ("device-side assert" in done.err) == (mode == "watch")
    assert programs.replay()["outcome"] == "reproduced"
