"""The plugin never harms a debug session, and says why when it cannot help."""

import os
import shutil
import subprocess

import pytest
from ide import DEBUGGERS
from programs import case, line_of, write

both = pytest.mark.parametrize("backend", DEBUGGERS)

# Says whether anything has changed while it was paused.
BYSTANDER = """
    import sys
    {}
    path = list(sys.path)
    stop = 1
    print("untouched: %s" % (sys.path == path and "saferepr" not in sys.modules))
"""
# The real one is not needed, or cannot be had, where saferepr is never reached.
FAKE_TORCH = "sys.modules['torch'] = type(sys)('torch')"


def pause_bystander(ide, project, backend, prelude="", **options):
    script = write(project, BYSTANDER.format(prelude))
    session = ide.debug(backend, script, **options).run(script, line_of(script, "stop = 1"))
    ide.settle()
    assert ide.host.seen("evaluate") != []
    assert (ide.host.seen("balloon"), ide.host.seen("rebuilt")) == ([], [])
    return session


def assert_finishes_untouched(session):
    assert session.resume().client.wait_for_exit() == 0
    assert "untouched: True" in session.client.output
    assert "saferepr" not in session.client.output and "Traceback" not in session.client.output


def old_python():
    for minor in ("3.9", "3.8"):
        if command := shutil.which(f"python{minor}"):
            done = subprocess.run(
                [command, "-c", "import sys; print(sys.executable)"],
                env=os.environ | {"PYENV_VERSION": minor},
                capture_output=True,
                text=True,
            )
            if done.returncode == 0:
                return done.stdout.strip()
    return pytest.skip("needs python3.9 or python3.8 on PATH")


@both
def test_a_program_without_torch_is_untouched_and_has_no_button(ide, project, bare_python, backend):
    session = pause_bystander(ide, project, backend, python=bare_python)
    assert (session.button(), ide.host.log) == ("hidden", "")
    assert_finishes_untouched(session)


def test_an_old_python_is_untouched_and_a_click_says_why(ide, project):
    session = pause_bystander(ide, project, "pydevd", FAKE_TORCH, python=old_python())
    session.click()
    assert ide.balloon().text == "saferepr needs Python 3.10 or later."
    assert ide.host.log == ""
    assert_finishes_untouched(session)


def test_saferepr_off_keeps_the_bundle_out(ide, project, bare_python):
    options = {"python": bare_python, "env": {"SAFEREPR": "off"}}
    session = pause_bystander(ide, project, "pydevd", FAKE_TORCH, **options)
    session.click()
    assert "SAFEREPR is set to off" in ide.balloon().text
    assert_finishes_untouched(session)


@both
def test_an_interpreter_that_cannot_see_the_bundle_is_untouched_and_a_click_says_why(
    ide, project, plugin, bare_python, backend
):
    hidden = (plugin / "python").rename(plugin / "hidden")
    try:
        session = pause_bystander(ide, project, backend, FAKE_TORCH, python=bare_python)
        session.click()
        assert "Install saferepr in it" in ide.balloon().text
    finally:
        hidden.rename(plugin / "python")
    assert ide.host.log == ""
    assert_finishes_untouched(session)


@both
def test_a_broken_saferepr_is_only_logged(ide, project, bare_python, backend):
    write(project, "raise RuntimeError('half upgraded')", "saferepr/__init__.py")
    session = pause_bystander(ide, project, backend, FAKE_TORCH, python=bare_python)
    assert "half upgraded" in ide.host.log
    assert_finishes_untouched(session)


@pytest.mark.parametrize(
    ("version", "older"), [("0.2.0", "saferepr in this interpreter"), ("0.10.0", "the plugin")]
)
def test_a_package_of_another_release_gets_one_notice(ide, project, bare_python, version, older):
    write(project, f"__version__ = {version!r}", "saferepr/__init__.py")
    script = write(project, f"import sys; {FAKE_TORCH}\nfirst = 1\nsecond = 2\n")
    session = ide.debug("pydevd", script, python=bare_python).run(script, 2, 3)
    assert ide.balloon().text.endswith(f"than the plugin. Upgrade {older}.")
    session.resume().wait_for_pause()
    ide.settle()
    assert (ide.host.seen("balloon"), ide.host.log) == ([], "")


def test_nothing_is_evaluated_in_a_session_of_another_language(ide):
    ide.host.send("start", "java", "other", "")
    ide.host.send("pause", "java", 0, "Main.java")
    ide.settle()
    ide.host.send("update", "java")
    assert (ide.host.take("button"), ide.host.seen("evaluate")) == (["hidden"], [])


@both
def test_the_ui_thread_stays_free_while_the_debugger_hangs(ide, project, backend):
    source = """
        import torch
        x = torch.arange(3.0).cuda()
        first = 1
        second = 2
    """
    script = write(project, source)
    session = ide.debug(backend, script)
    session.run(script, line_of(script, "first"), line_of(script, "second"))
    ide.settle()
    while ide.host.seen("evaluate"):
        ide.host.take("evaluate")

    ide.answering.clear()
    ide.host.send("click", "")
    ide.host.take("evaluate")
    assert session.button() == "disabled"  # answered by the UI thread
    session.resume()
    ide.settle()  # the wait ends with the pause
    session.wait_for_pause()
    ide.host.take("evaluate")
    assert session.button() == "enabled"

    ide.answering.set()
    ide.settle()
    assert session.variable("x") == "Tensor[3] float32 cuda:0 = [0.0, 1.0, 2.0]"
    assert (ide.host.seen("balloon"), ide.host.log) == ([], "")


def test_a_question_for_the_original_is_not_put_to_the_replay(ide, project):
    """With pydevd, selecting a thread of the child redirects an evaluation that is under way."""
    session = ide.debug("pydevd", case(project, "small_embedding.py")).run()
    ide.balloon()
    session.select("train")
    session.click()
    child = session.client.accept_child()
    while "progress" not in ide.host.take("evaluate")[-1]:
        pass
    ide.answering.clear()
    child.run()
    session.client, session.stop = child, child.wait_for_stop()
    session.select("forward")
    ide.answering.set()
    ide.settle()
    assert all(kind == "INFORMATION" for *_, kind in ide.host.seen("balloon"))
    assert session.button() == "enabled"


def test_a_users_text_stays_text_and_a_link_that_leads_nowhere_says_so(ide, project):
    source = """
        import torch
        ids = torch.tensor([1, 9]).cuda()
        print(torch.ones(3, 2).cuda()[ids].cpu())
    """
    script = write(project, source, '<img src="x"> &lt; 模型.py')
    session = ide.debug("debugpy", script).run()
    fault = ide.balloon()
    assert fault.text.endswith(f"\n{script.name}:4 in <module>")
    assert "<" not in fault.content.replace("<br>", "")

    script.unlink()
    ide.follow(fault, "Go to Culprit")
    assert f"{script}:4, and there is no such file" in ide.balloon().text
    ide.host.send("resume", session.id)
    ide.follow(fault, "Replay on CPU")
    assert ide.balloon().text == "Pause the program and select a frame first."


def test_a_replay_that_cannot_start_or_has_nowhere_to_stop_says_why(ide, project):
    source = """
        import os, tempfile, torch

        def step(x):
            if x.is_cpu:
                os._exit(3)
            return x

        tempfile.tempdir = "no such folder"
        step(torch.ones(3).cuda())
    """
    script = write(project, source)
    session = ide.debug("debugpy", script, subProcess=False)
    session.run(script, line_of(script, "return x"))
    ide.settle()
    session.click()
    assert "No such file or directory" in ide.balloon().text

    ide.settle()
    (project / "no such folder").mkdir()
    session.click()
    outcome = ide.balloon()
    assert outcome.text.startswith("This cannot be replayed") and outcome.type == "WARNING"
    assert "ended with status 3" in outcome.text
    ide.settle()
    assert ide.host.seen("launched") == []
