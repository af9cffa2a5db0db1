import pytest
from support.programs import marked, place

pytestmark = pytest.mark.cuda

STEP = """
def look_up(table, ids):
    return table[ids].tolist()

def step(table, raw, other):
{}

other = torch.randint(10, 11, (2,)).cuda()
step(torch.ones(10).cuda(), torch.tensor([[1, 5], [9, 2]]).cuda(), other)
"""
BODIES = {
    "computed, then moved about": """
        ids = raw + 1  # ORIGIN
        ids = torch.cat([ids.T.flatten().flip(0), ids[0]]).int().long().clone()
        return table[ids[ids.argsort()] * 1].tolist()""",
    "in a caller": """
        ids = raw * 2  # ORIGIN
        return look_up(table, ids[0])""",
    "beside the same value from elsewhere": """
        made = raw + 1  # ORIGIN
        both = torch.cat([other, made[1], other])
        return table[both[2:4]].tolist()""",
    "filled in": """
        ids = raw.clone()
        ids[1, 1] = 10  # ORIGIN
        return table[ids.masked_fill(ids == 1, 0)].tolist()""",
    "truncated from a float": """
        scaled = raw.float() * 1.15
        cells = scaled.long()  # ORIGIN
        return table[cells].tolist()""",
    "a position that equals one of the sorted values": """
        order = torch.cat([torch.arange(1, 11).cuda(), raw[0, :1] * 0]) + 0
        restore = order.argsort()  # ORIGIN
        return table[restore].tolist()""",
    "the position of the largest value, which equals it": """
        scores = torch.arange(11).cuda()
        best = scores.max(0, keepdim=True).indices  # ORIGIN
        return table[best].tolist()""",
    "resized as a mask is": """
        mask = raw + 1  # ORIGIN
        return table[F.interpolate(mask[None, None].float(), scale_factor=2).long()].tolist()""",
    "held by an input": """
        ids = torch.where(raw[0] < 2, other, raw[0]).cpu().cuda()
        return table[ids].tolist()""",
}


@pytest.mark.parametrize("kind", BODIES)
def test_the_origin_is_the_line_that_made_the_value_or_the_input_that_held_it(programs, kind):
    script = programs.write(STEP.format(BODIES[kind]))
    programs.run(script)
    origin = programs.replay()["origin"]
    if kind == "held by an input":
        assert origin == {"location": None, "through": None, "input": "other"}
    else:
        assert place(origin["location"]) == marked(script, "ORIGIN") and origin["input"] is None


def test_a_script_is_replayed_from_before_the_row_that_was_all_masked(programs):
    script = programs.write("""
        legal = torch.tensor([[True, False], [False, False]]).cuda()
        logits = torch.randn(2, 2).cuda().masked_fill(~legal, -torch.inf)
        choice = torch.distributions.Categorical(logits=logits, validate_args=False)  # ORIGIN
        print(choice.sample())
    """)
    programs.run(script)
    assert place(programs.replay()["origin"]["location"]) == marked(script, "ORIGIN")
    assert "row [1] of logits is all -inf" in programs.saferepr("replay", programs.fault_file).out


NANS = {
    "beside another NaN that is dropped": """
        early = (x - 2).log()
        late = (2 - x).log()  # ORIGIN
        chance = (early + late)[1:]""",
    "made by an operator that also passes one on": """
        early = x.masked_fill(x == 1, torch.nan)
        late = (-early).sqrt()  # ORIGIN
        chance = late[1:]""",
    "mixed by a product of matrices": """
        rows = torch.stack([(x - 2).log(), x.clone()])
        rows[1].sub_(2).sqrt_()  # ORIGIN
        chance = (rows @ torch.ones(2, 2).cuda())[1]""",
}


@pytest.mark.parametrize("kind", NANS)
def test_the_origin_of_a_nan_is_that_of_the_bad_element(programs, kind):
    script = programs.write(
        f"def step(x):{NANS[kind]}\n        return F.binary_cross_entropy(chance, chance * 0 + 1)\n"
        "step(torch.tensor([1.0, 3.0]).cuda()).item()"
    )
    programs.run(script)
    assert place(programs.replay()["origin"]["location"]) == marked(script, "ORIGIN")


def test_a_value_that_has_been_outside_torch_is_not_said_to_appear_where_it_returns(programs):
    body = "    return table[torch.tensor(other.tolist()).cuda()].tolist()"
    programs.run(programs.write(STEP.format(body)))
    shown = programs.saferepr("replay", programs.fault_file).out
    assert "the value 10 enters torch at" in shown and "first appears" not in shown
    body = "    return table[torch.full((2,), other[0].item()).cuda()].tolist()"
    programs.run(programs.write(STEP.format(body)))
    assert programs.replay()["origin"] is None


def test_an_origin_inside_a_library_gets_a_through_line(programs):
    source = "def cool(scores, heat):\n    return scores / heat  # ORIGIN\n"
    library = programs.write(source, "site-packages/sampling.py")
    script = programs.write("""
        import sys
        sys.path.append("site-packages")
        import sampling
        def sample(scores):
            cooled = sampling.cool(scores, 1e-42)  # CALL
            return torch.multinomial(cooled.softmax(-1), 1).item()
        sample(torch.ones(3).cuda())
    """)
    programs.run(script)
    done = programs.saferepr("replay", programs.fault_file)
    assert f"first appears at train.py:{marked(script, 'CALL')[1]}" in done.out
    assert f"through sampling.py:{marked(library, 'ORIGIN')[1]} in cool" in done.out
    assert "return scores / heat" in done.out


MOVED = """
model = nn.BatchNorm1d(1).cuda().eval()
model.running_var.fill_({variance})
for x, y in [(torch.rand(4, 1), torch.full((4, 1), {target})) for _ in range(2)]:
    {body}
torch.cuda.synchronize()
"""


def test_a_batch_that_is_moved_inside_the_call_still_replays_from_the_frame(programs):
    body = "chance = model(x.cuda()).sigmoid()\n    F.binary_cross_entropy(chance, y.cuda())"
    programs.run(programs.write(MOVED.format(variance="torch.nan", target=1.0, body=body)))
    replay = programs.replay()
    assert (replay["outcome"], replay["start"], replay["stand_ins"]) == ("reproduced", "frame", [])
    assert replay["origin"]["input"] == replay["nan_origin"]["input"] == "model.running_var"

    body = "F.binary_cross_entropy(model(x.cuda()).sigmoid(), y.to('cuda'))"
    programs.run(programs.write(MOVED.format(variance=1.0, target=2.0, body=body)))
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "frame"), replay
    assert (replay["origin"]["input"], replay["inputs"]["y"]) == ("y", "rescued")


def test_an_unsure_input_that_mattered_reproduces_nothing_and_the_replay_says_so(programs):
    script = programs.write("""
        def look(table, pinned):
            return table[pinned.cuda(non_blocking=True) + 1].tolist()
        pinned = torch.tensor([8]).pin_memory()
        for _ in range(1):
            look(torch.ones(4).cuda(), pinned)
    """)
    programs.run(script)
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", "operator")
    assert "unsure" not in replay["inputs"].values()
    assert replay["notes"][0] == (
        "only the operator was replayed: the frame at train.py:6 broke a rule, but on unsure values"
    )
