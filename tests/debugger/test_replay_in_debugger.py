import pytest
from support import CASES
from support.debuggers import BOTH, debug, run_to_line, run_to_uncaught, start_replay, wait_in
from support.programs import line_marked

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("debugger", BOTH)
def test_the_child_stops_on_the_culprit_with_cpu_tensors_while_the_original_waits(debugger):
    script = CASES / "small_embedding.py"
    with debug(debugger, script) as session:
        stop, _ = run_to_uncaught(session, script)
        frame = next(frame for frame in session.stack(stop) if frame.name == "train")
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
        assert wait_in(child, script)[1].line == line_marked(script)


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


def test_pdb_stops_on_the_culprit(programs):
    script = CASES / "small_embedding.py"
    programs.run(script)
    commands = "p captions[7], captions.device\nq\n"
    done = programs.python("-m", "saferepr", "replay", "--pdb", programs.fault_file, stdin=commands)
    assert f"small_embedding.py({line_marked(script)})forward()" in done.out
    assert "(tensor([1420]), device(type='cpu'))" in done.out
    assert done.status == 0
