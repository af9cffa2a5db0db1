import re

import pytest

pytestmark = pytest.mark.cuda

PROGRAM = """
import sys
saferepr.install(sys.argv[1])
def head(x):
    return x * 2
def train(table, ids):
    x = table[ids]
    breakpoint()
    y = head(x)[ids - 1]
    z = F.embedding(ids, table)
    return y, z
train(torch.ones(2, 2).cuda(), torch.tensor([1]).cuda())
print("done")
"""
WALKS = {
    "into everything": "s\n" * 14 + "c\n",
    "out of a callee": "b head\nc\nr\ns\nn\nn\nc\n",
}


@pytest.mark.parametrize("walk", WALKS)
def test_pdb_stops_where_it_does_without_saferepr(programs, walk):
    def stops(mode, variable):
        done = programs.python(script, mode, stdin=WALKS[walk], SAFEREPR=variable)
        assert done.out.endswith("done\n"), done.out + done.err
        return re.findall(r"> (\S+\(\d+\)[\w<>]+)\(\)", done.out)

    script = programs.write(PROGRAM)
    stock = stops("watch", "off")
    assert len(stock) > 5 and stops("watch", "") == stock == stops("guard", "")


def test_at_the_prompt_dead_tensors_compute_and_the_program_still_gets_its_error(programs):
    script = programs.write("""
        saferepr.install(save=False)
        table, ids = torch.ones(4).cuda(), torch.tensor([1, 9]).cuda()
        try:
            table[ids].tolist()
        except RuntimeError:
            breakpoint()
            ids.tolist()
    """)
    done = programs.python(script, stdin="p ids.max()\nids[1].item() * 2\ndisplay ids.sum()\nc\n")
    assert all(text in done.out for text in ("tensor(9)", "18", "tensor(10)")), done.out
    assert done.status == 1 and "ids.tolist()" in done.err and "CUDA error" in done.err
