import pytest
from support import CASES
from support.debuggers import (
    ALL,
    BOTH,
    debug,
    frame_named,
    in_console,
    run_to_line,
    run_to_uncaught,
    start_replay,
    wait_in,
)
from support.programs import line_marked

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("debugger", BOTH)
def test_the_child_stops_on_the_culprit_with_cpu_tensors_while_the_original_waits(debugger):
    script = CASES / "small_embedding.py"
    with debug(debugger, script) as session:
        stop, _ = run_to_uncaught(session, script)
        frame = frame_named(session, stop, "train")
        child = start_replay(session, frame)
        child.run()
        stop = child.wait_for_stop()
        top, caller, *_ = (frame for frame in child.stack(stop) if "/torch/" not in frame.file)
        assert top == child.stack(stop)[0]
        assert "search.py" not in str(child.stack(stop)) and "Warning" not in session.output
        assert (top.file, top.line, top.name) == (str(script), line_marked(script), "forward")
        assert child.locals(top)["captions"].value.startswith("Tensor[11, 1] int64 cpu = ")
        assert child.evaluate(top, "int(captions[7, 0])").value == "1420"
        assert child.evaluate(caller, "model.embed.weight.is_cpu").value == "True"
        child.resume(stop)
        assert "device lost" in session.locals(frame)["loss"].value


@pytest.mark.parametrize("debugger", BOTH)
def test_breakpoints_and_stepping_work_on_the_way_to_the_culprit(debugger):
    script = CASES / "bce_nan.py"
    origin = line_marked(script, "NAN ORIGIN")
    with debug(debugger, script) as session:
        child = start_replay(session, run_to_uncaught(session, script)[1])
        stop, frame = run_to_line(child, script, origin)
        assert frame.line == origin
        child.step_over(stop)
        stop, frame = wait_in(child, script)
        assert frame.line == origin + 1
        assert child.evaluate(frame, "int(features.isnan().sum())").value == "1"
        child.resume(stop)
        stop, frame = wait_in(child, script)
        assert (frame.line, stop.reason) == (line_marked(script), "step")


@pytest.mark.parametrize("debugger", BOTH)
def test_at_a_healthy_breakpoint_the_child_stops_at_the_selected_line_and_can_step(
    programs, debugger
):
    script = programs.write("""
        def scale(x):
            doubled = x * 2
            total = doubled.sum()  # SELECTED
            return total

        scale(torch.arange(3.0).cuda())
    """)
    line = line_marked(script, "SELECTED")
    with debug(debugger, script) as session:
        child = start_replay(session, run_to_line(session, script, line)[1])
        child.run()
        stop, frame = wait_in(child, script)
        assert frame.line == line
        assert child.locals(frame)["doubled"].value == "Tensor[3] float32 cpu = [0.0, 2.0, 4.0]"
        child.step_over(stop)
        assert (
            child.locals(wait_in(child, script)[1])["total"].value == "Tensor[] float32 cpu = 6.0"
        )


@pytest.mark.parametrize("debugger", BOTH)
def test_a_second_session_on_the_fault_file_stops_on_the_culprit(programs, debugger):
    import saferepr

    script = CASES / "guilty_batch.py"
    programs.run(script)
    main = saferepr.__file__.replace("__init__", "__main__")
    with debug(debugger, main, "replay", str(programs.fault_file)) as session:
        session.run()
        _, frame = wait_in(session, script)
        assert frame.line == line_marked(script)
        assert session.evaluate(frame, "(step, int(y.min()), y.is_cpu)").value == "(7, -1, True)"


LOOP = """
def look_up(table, index):
    return table[index]  # CALLEE

def total(table, indices):
    found = []
    for place in range(4):
        index = indices[place : place + 1]
        found.append(table[index] + look_up(table, index * 0))  # CULPRIT
    return sum(found)  # AFTER

def main(rows):
    table, indices = torch.arange(4.0).cuda(), torch.tensor([0, 1, 9, 2]).cuda()
    print(total(table, indices).item())

main(rows=4)
"""


@pytest.mark.parametrize("debugger", ALL)
def test_the_replay_stops_in_the_iteration_that_faults_and_goes_on_once_mended(programs, debugger):
    script = programs.write(LOOP)
    with debug(debugger, script) as session:
        stop, _ = run_to_uncaught(session, script)
        child = start_replay(session, frame_named(session, stop, "main"))
        child.run()
        stop, frame = wait_in(child, script)
        assert (frame.line, child.locals(frame)["place"].value) == (line_marked(script), "2")
        in_console(child, frame, "index = torch.tensor([3])")
        child.step_into(stop)
        stop, frame = wait_in(child, script)
        assert frame.line == line_marked(script, "CALLEE")
        child.set_breakpoints(script, [line_marked(script, "AFTER")])
        child.resume(stop)
        stop, frame = wait_in(child, script)
        assert child.evaluate(frame, "torch.cat(found).tolist()").value == "[0.0, 1.0, 3.0, 2.0]"


def replay_with_pdb(programs, script, *commands):
    programs.run(script)
    arguments = "-m", "saferepr", "replay", "--pdb", programs.fault_file
    done = programs.python(*arguments, stdin="\n".join([*commands, ""]))
    assert done.status == 0, done.err
    return done.out.split("(Pdb) "), done.err


def test_pdb_stops_before_the_culprit_and_then_on_its_error(programs):
    script = programs.write(LOOP)
    commands = "p place, index", "up", "p rows", "down", "torch.save(index, 'i.pt')", "n", "w", "q"
    (first, values, up, rows, _, _, error, where, _), said = replay_with_pdb(
        programs, script, *commands
    )
    assert f"train.py({line_marked(script)})total()" in first and values == "(2, tensor([9]))\n"
    assert "main()" in up and rows == "4\n"
    assert "i.pt is unchanged: a replay writes to a scratch folder" in said
    assert "IndexError: index 9" in said and f"train.py({line_marked(script)})total()" in error
    assert "<module>()" in where and "saferepr" not in where.replace(str(script), "")
    assert not (programs.folder / "i.pt").exists()


def test_in_pdb_a_mended_replay_runs_to_its_end(programs):
    script = programs.write(LOOP)
    (_, _, into, *_), said = replay_with_pdb(programs, script, "index[0] = 3", "s", "c")
    assert "look_up()" in into and "ended without an error" in said


def test_the_callers_of_a_start_are_on_the_stack_with_what_the_file_holds(programs):
    script = programs.write("""
        def pick(table, ids):
            return table[ids].tolist()  # CULPRIT

        def step(table, ids, options):
            return pick(table, ids + options["shift"])

        for epoch in range(3):
            step(torch.ones(4).cuda(), torch.tensor([epoch * 3]).cuda(), {"shift": 1})
    """)
    commands = "up", "p ids, ids.is_cpu, options", "up", "p epoch", "up", "q"
    (first, _, values, _, epoch, top, _), _ = replay_with_pdb(programs, script, *commands)
    assert f"train.py({line_marked(script)})pick()" in first and "Oldest frame" in top
    assert (values, epoch) == ("(tensor([3]), True, {'shift': 1})\n", "1\n")


def test_an_operator_alone_can_be_mended_and_run(programs, monkeypatch):
    script = programs.write("""
        table = torch.ones(4).cuda()
        batches = iter([torch.tensor([9])])
        table.index_select(0, next(batches).cuda()).tolist()
    """)
    _, said = replay_with_pdb(programs, script, "index = index % 4", "c")
    assert "ended without an error" in said


TRAINING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x, labels):
        scores = self.head(x)
        return F.cross_entropy(scores, labels)  # CULPRIT

net = Net().cuda()
optimizer = torch.optim.Adam(net.parameters())
for step in range(4):
    x, labels = torch.ones(2, 4).cuda(), torch.tensor([0, step]).cuda()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = net(x, labels)
    optimizer.zero_grad()  # ZERO
    loss.backward()
    optimizer.step()  # STEP
"""


def step_to_the_end(child, script, stop, frame):
    """Steps well past the end of the loop's body, and returns the lines and the last stop."""
    lines = [frame.line]
    for _ in range(10):
        child.step_over(stop)
        stop, frame = wait_in(child, script)
        lines.append(frame.line)
    return lines, stop, frame


@pytest.mark.parametrize("debugger", ALL)
def test_a_fix_saved_at_the_stop_replays_through_the_optimizers_step_and_stays(programs, debugger):
    script = programs.write(TRAINING)
    with debug(debugger, script, env={"SAFEREPR": "guard"}) as session:
        _, stopped = run_to_uncaught(session, script)
        script.write_text(script.read_text().replace("scores, labels)", "scores, labels % 3)"))
        assert "scores, labels)" in session.evaluate(stopped, "str(cuda_fault.report)[-900:]").value
        child = start_replay(session, stopped, "(replay := saferepr.replay())")
        child.run()
        stop, frame = wait_in(child, script)
        assert frame.line == line_marked(script)
        lines, stop, frame = step_to_the_end(child, script, stop, frame)
        last = line_marked(script, "STEP")
        assert line_marked(script, "ZERO") in lines and lines[-3:] == [last] * 3, lines
        assert child.evaluate(frame, "int(optimizer.state[net.head.bias]['step'])").value == "4"
        child.resume(stop)
        assert "fixes" in session.evaluate(stopped, "replay.to_dict()['edit']").value


@pytest.mark.parametrize("debugger", ALL)
def test_no_step_leaves_a_replay_that_has_ended_with_its_error(programs, debugger):
    script = programs.write(TRAINING)
    with debug(debugger, script, env={"SAFEREPR": "guard"}) as session:
        child = start_replay(session, run_to_uncaught(session, script)[1])
        child.run()
        lines, stop, frame = step_to_the_end(child, script, *wait_in(child, script))
        assert set(lines) == {line_marked(script)}
        assert child.evaluate(frame, "labels.tolist()").value == "[0, 3]"
        child.resume(stop)


@pytest.mark.parametrize("debugger", BOTH)
def test_from_an_ordinary_breakpoint_a_replay_goes_on_until_its_confinement_ends_it(
    programs, debugger
):
    script = programs.write("import os\n" + TRAINING + "    os.system('true')  # REFUSED\n")
    with debug(debugger, script) as session:
        child = start_replay(session, run_to_line(session, script, line_marked(script, "ZERO"))[1])
        child.run()
        lines, stop, frame = step_to_the_end(child, script, *wait_in(child, script))
        assert line_marked(script, "STEP") in lines and frame.line == line_marked(script, "REFUSED")
        assert stop.reason == "step"
        assert child.evaluate(frame, "bool(net.head.bias.grad.any())").value == "True"
        child.resume(stop)
        assert "though the program could: a replay may not start" in session.output + child.output
