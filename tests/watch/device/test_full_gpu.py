from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.rig

FULL = """
import sys, time
saferepr.install(checkpoint=sys.argv[1] or None, save=False)
weights = torch.arange(4.0).cuda()
weights[torch.tensor([1]).cuda()]
time.sleep(float(sys.argv[2]))

def fault():
    scratch = torch.full((30 << 20,), 5, dtype=torch.uint8, device="cuda")
    size = torch.cuda.mem_get_info()[0] - (200 << 20)
    cache = torch.empty(size, dtype=torch.uint8, device="cuda")
    del cache
    return weights[torch.tensor([7]).cuda()]

try:
    fault().item()
except RuntimeError:
    print(saferepr.describe(weights))
    saferepr.save("run.fault")
"""
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
VALUES = "(device lost; value at the fault) = [0.0, 1.0, 2.0, 3.0]"


def on_a_full_gpu(programs, checkpoint="", **env):
    memory = {"CUDARIG_SHARED": "memory", "CUDARIG_MEMORY_MB": "2048"}
    return programs.python(programs.write(FULL), checkpoint, 2 * bool(checkpoint), **memory, **env)


def test_where_the_reader_has_no_room_the_message_names_the_settings_that_give_it_some(programs):
    line = on_a_full_gpu(programs).out
    assert "out of memory" in line and "checkpoint=" in line and "expandable_segments:True" in line


def test_asking_for_a_checkpoint_starts_the_reader_before_the_gpu_fills_up(programs):
    assert VALUES in on_a_full_gpu(programs, "crash.pt").out


def test_expandable_segments_make_room_but_keep_the_culprits_variables(programs):
    assert VALUES in on_a_full_gpu(programs, **EXPANDABLE).out
    assert "= [5, 5, 5" in programs.saferepr("show", Path("run.fault")).out


def test_a_segment_without_a_file_descriptor_is_read_by_its_fabric_handle(programs):
    script = programs.write(FULL)
    assert VALUES in programs.python(script, "", 0, **EXPANDABLE, CUDARIG_FABRIC="1").out


@pytest.mark.skipif(torch.__version__ < "2.11", reason="older torch lacks the variable")
def test_a_segment_without_any_handle_names_the_setting_that_gives_it_one(programs):
    env = {**EXPANDABLE, "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0"}
    line = programs.python(programs.write(FULL), "", 0, **env).out
    assert "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1" in line
