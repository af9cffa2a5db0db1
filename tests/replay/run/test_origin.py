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
        assert origin == {"location": None, "input": "other"}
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
