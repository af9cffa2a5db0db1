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
