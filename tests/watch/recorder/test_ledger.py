"""The ledger tells where the device stopped, whoever made the calls and whoever asks."""

import threading
import time

import pytest
import torch
from support.faults import cuda, prepare_opaque_fault, surface
from support.programs import marked, place

import saferepr

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("either_recorder", "either_pace")]

OPAQUE = """
storage = torch._C._construct_storage_from_data_pointer(4096, torch.device("cuda", 0), 64)
wild = torch.ones(4).cuda().fill_(2).new_empty(0).set_(storage)
x, index = torch.ones(3, 3).cuda().requires_grad_(), torch.tensor([1]).cuda()
{}
wild.fill_(1)
x[index].tolist()  # BEFORE
"""
LAST_CALLS = {
    "the user's": "for _ in range(30): x[index]\nx[index]  # AFTER",
    "torch's": "def embed():\n    return nn.Embedding(3, 3).cuda()(index)  # AFTER\nembed()",
    "a library's": "import heapq\nheapq.nsmallest(1, [index], key=x.__getitem__)  # AFTER",
    "in backward": "for _ in range(2): x[index].sum().backward()\n"
    "loss = x.index_select(0, index).sum()\nloss.backward()  # AFTER",
    "in a hook": "def hook(grad):\n    grad[index]  # AFTER\n"
    "x.register_hook(hook)\nx.sum().backward()",
    "compiled": "def look(x):\n    return x[index]\n"
    "torch.compile(look, backend='eager')(x)  # AFTER",
}


@pytest.mark.parametrize("last", LAST_CALLS)
def test_an_opaque_fault_lies_after_the_users_line_of_the_last_call(programs, last):
    script = programs.write(OPAQUE.format(LAST_CALLS[last]))
    found = programs.diagnose(script)
    assert place(found["after"]) == marked(script, "AFTER")
    assert place(found["before"]) == marked(script, "BEFORE")


@pytest.mark.filterwarnings("ignore:.*overrid")
@pytest.mark.parametrize("asker", ["its own thread", "another thread"])
def test_a_culprit_that_has_not_returned_is_found_with_its_variables(asker):
    def ask():
        surface()
        reports.append(str(saferepr.diagnose()))

    def slow_take(table, index):
        taken = table.index_select(0, index)
        if asker == "its own thread":
            ask()
        else:
            (thread := threading.Thread(target=ask)).start()
            thread.join()
        return taken

    reports, library = [], torch.library.Library("aten", "IMPL")
    saferepr.install()
    table, index = cuda([1.0]), cuda([4])
    library.impl("take", slow_take, "CUDA")
    for step in [17]:  # noqa: B007
        table.take(index)
    [report] = reports
    assert "index 4 is out of range" in report and "table.take(index)" in report
    assert f"step = {step}" in report


def test_a_thread_that_has_the_number_of_one_that_ended_gets_its_marks():
    saferepr.install()
    table, good, bad = cuda([1, 2]), cuda([0]), cuda([5])
    for work in [lambda: [table[good] for _ in range(3)]] * 5 + [lambda: table[bad]]:
        (thread := threading.Thread(target=work)).start()
        thread.join()
        time.sleep(0.01)  # the system hands its number out again only once it is quite gone
    assert saferepr.diagnose().to_dict()["value"] == 5


def test_what_a_call_made_is_vouched_for_once_the_device_has_left_it():
    saferepr.install()
    fault, table, index = prepare_opaque_fault(), cuda([3, 4]), cuda([1])
    made = table[index]
    fault()
    late = made + 1
    surface()
    assert (saferepr.source(made), saferepr.source(late)) == ("rescued", "unsure")


def test_an_output_that_the_culprit_resized_is_not_called_rescued(programs):
    script = programs.write("""
        def look(table, index):
            out = table.new_empty(0)
            torch.index_select(table, 0, index, out=out)  # CULPRIT
            print(saferepr.source(out))
        look(torch.ones(3).cuda(), torch.tensor([0, 5]).cuda())
    """)
    assert programs.run(script).out in ("uncomputed\n", "unsure\n")
    assert place(programs.diagnosis()["user"]) == marked(script)
    assert programs.replay()["outcome"] == "reproduced"
