"""The whole story, against both real backends, on the rig."""

import os

import pytest
from ide import DEBUGGERS
from programs import case, line_of, write

both = pytest.mark.parametrize("backend", DEBUGGERS)


def assert_stopped_on_the_culprit(replay, script):
    assert (replay.frame.file, replay.frame.line) == (str(script), line_of(script, "# CULPRIT"))
    assert replay.variable("captions").startswith("Tensor[11, 1] int64 cpu = ")
    assert replay.evaluate("int(captions[7, 0])") == "1420"


@both
def test_a_fault_is_announced_and_one_click_stops_the_replay_on_the_culprit(ide, project, backend):
    script = case(project, "small_embedding.py")
    session = ide.debug(backend, script).run()
    fault = ide.balloon()
    line = line_of(script, "# CULPRIT")
    assert (fault.group, fault.title) == ("saferepr", "CUDA fault")
    assert fault.text == (
        "index 1420 is out of range for Captioner.embed, which has 1000 rows\n"
        f"small_embedding.py:{line} in forward"
    )
    ide.follow(fault, "Go to Culprit")
    assert ide.host.take("opened") == [str(script), str(line)]
    session.select("train")
    assert "device lost" in session.variable("loss")
    assert session.evaluate("[p for p in __import__('sys').path if 'plugins' in p] == []") == "True"
    original, frame = session.client, session.frame

    session.click()
    ide.host.take("task")
    assert session.button() == "disabled"
    replay = session.accept_child()
    assert_stopped_on_the_culprit(replay, script)
    ide.settle()
    assert "device lost" in original.locals(frame)["loss"].value
    outcome = ide.balloon()
    assert outcome.text.startswith("The replay reproduced the fault.")
    assert (outcome.type, ide.host.seen("balloon")) == ("INFORMATION", [])
    assert (ide.host.seen("launched"), ide.host.log) == ([], "")

    session.end()
    assert ide.host.take("expired") == ["CUDA fault"]
    assert session.button() == "hidden"


def test_a_saved_fix_is_good_news_and_the_replay_says_when_it_has_ended(ide, project):
    script = case(project, "small_embedding.py")
    session = ide.debug("pydevd", script).run()
    ide.balloon()
    script.write_text(script.read_text().replace("embed(captions)", "embed(captions % 1000)"))
    session.click()
    replay = session.accept_child()
    outcome = ide.balloon()
    assert (outcome.text.split("\n")[0], outcome.type) == (
        "The edit fixes this input.",
        "INFORMATION",
    )
    ide.settle()
    replay.resume().wait_for_pause()
    assert ide.balloon().text.startswith("The replay has ended without an error.")


@both
def test_the_bundle_alone_does_it_all_after_an_early_breakpoint(
    ide, project, plugin, bare_python, backend
):
    script = case(project, "small_embedding.py")
    session = ide.debug(backend, script, python=bare_python)
    session.run(script, line_of(script, "device = torch.device"))
    ide.settle()
    assert ide.host.seen("balloon") == []
    bundle = os.fsencode(plugin / "python").hex()
    assert session.evaluate(f"__import__('sys').path[-1].encode().hex() == '{bundle}'") == "True"

    session.resume().wait_for_pause()
    fault = ide.balloon()
    assert "index 1420" in fault.text and "too late" not in fault.text
    session.select("train")
    ide.follow(fault, "Replay on CPU")
    assert_stopped_on_the_culprit(session.accept_child(), script)


@both
def test_when_the_bundle_is_late_the_display_is_safe_and_the_notice_says_what_to_do(
    ide, project, bare_python, backend
):
    source = """
        import torch

        def eval(bytes, exec, sys, compile=None, getattr=None):
            ids = torch.tensor([1, 9]).cuda()
            batch = {"ids": [ids]}
            rows = torch.ones(3, 2).cuda()[ids]
            try:
                rows.cpu()
            except RuntimeError:
                first = 1
                second = 2

        eval(None, None, None)
        print("finished")
    """
    script = write(project, source)
    session = ide.debug(backend, script, python=bare_python)
    session.run(script, line_of(script, "first"), line_of(script, "second"))
    ide.host.take("rebuilt")
    assert session.variable("ids").startswith("Tensor[2] int64 cuda:0 (device lost")
    assert "Tensor[2] int64 cuda:0 (device lost" in session.variable("batch")
    fault = ide.balloon()
    assert "too late to watch" in fault.text and "install saferepr" in fault.text
    assert fault.links == ""

    session.resume().wait_for_pause()
    ide.settle()
    assert (ide.host.seen("balloon"), ide.host.seen("rebuilt"), ide.host.log) == ([], [], "")
    assert session.resume().client.wait_for_exit() == 0
    assert "finished" in session.client.output


def test_a_child_that_cannot_attach_gives_way_to_a_second_session(ide, project):
    script = case(project, "small_embedding.py")
    session = ide.debug("debugpy", script, subProcess=False).run()
    ide.balloon()
    session.click()
    python, program, parameters = ide.host.take("launched")
    command, file = parameters.split("\0")
    assert (python, os.path.dirname(file)) == (session.python, str(project / "tmp"))

    second = ide.debug("debugpy", program, command, file, python=python, profile="launched").run()
    assert_stopped_on_the_culprit(second, script)
    ide.settle()
    second.end()
    assert not os.path.exists(file)


def test_a_slow_replay_can_be_cancelled_and_then_run_in_a_new_session(ide, project):
    script = case(project, "small_embedding.py")
    session = ide.debug("pydevd", script, profile="attached").run()
    ide.balloon()
    session.select("train")
    session.click()  # the child is not accepted, so it waits for ever
    ide.host.take("task")
    ide.host.send("cancel", "")
    cancelled = ide.balloon()
    assert cancelled.text == "The replay was cancelled."
    ide.settle()
    assert list((project / "tmp").glob("saferepr-*")) == []

    ide.follow(cancelled, "Replay in a New Session")
    python, program, parameters = ide.host.take("launched")
    second = ide.debug("pydevd", program, *parameters.split("\0"), python=python).run()
    assert_stopped_on_the_culprit(second, script)
