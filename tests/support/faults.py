"""Faults in the test's own process."""

import contextlib

import pytest
import torch


def cuda(values, **options):
    return torch.tensor(values, **options).cuda()


def prepare_fault():
    """A call that queues a fault, behind which the host can go on for a while."""
    table, index = torch.ones(4, 4).cuda(), cuda([1, 9])
    table.index_select(0, index * 0)
    return lambda: (hold_up_the_device(), table.index_select(0, index))[1]


def surface():
    with pytest.raises(RuntimeError, match="CUDA error") as caught:
        torch.cuda.synchronize()
    return caught.value


def hold_up_the_device():
    """For a test of work that is queued behind a fault: without this, the error may come first."""
    torch.cuda._sleep(10**9)


def kill():
    table, index = torch.ones(4, 4).cuda(), cuda([1, 9])
    with contextlib.suppress(RuntimeError):
        table.index_select(0, index)
    return surface()


def prepare_opaque_fault():
    """A call that queues an illegal access from a kernel that no rule covers."""
    storage = torch._C._construct_storage_from_data_pointer(4096, torch.device("cuda", 0), 64)
    wild = torch.ones(4).cuda().fill_(2).new_empty(0).set_(storage)
    return lambda: (hold_up_the_device(), wild.fill_(1))[1]
