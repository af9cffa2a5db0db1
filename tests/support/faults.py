"""Faults in the test's own process."""

import pytest
import torch


def cuda(values, **options):
    return torch.tensor(values, **options).cuda()


def prepare_fault():
    """A call that queues a fault, and neither uploads nor synchronises."""
    table, index = torch.ones(4, 4).cuda(), cuda([1, 9])
    table.index_select(0, index * 0)
    return lambda: table.index_select(0, index)


def surface():
    with pytest.raises(RuntimeError, match="CUDA error") as caught:
        torch.cuda.synchronize()
    return caught.value


def kill():
    prepare_fault()()
    return surface()


def prepare_opaque_fault():
    """A call that queues an illegal access from a kernel that no rule covers."""
    storage = torch._C._construct_storage_from_data_pointer(4096, torch.device("cuda", 0), 64)
    wild = torch.ones(4).cuda().fill_(2).new_empty(0).set_(storage)
    return lambda: wild.fill_(1)
