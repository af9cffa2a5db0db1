"""What has been released keeps working: its fault files, and its editor plugins."""

import base64
import io
import json
import sys
import zipfile

import pytest
from support import CASES, ROOT, release
from support.debuggers import BOTH, debug, run_to_uncaught
from support.programs import line_marked

# The release wrote it, for an Accelerate model that holds a lock.
EVERY_START = ROOT / "tests" / "replay" / "faultfile" / "format-1-every-start.fault"


def with_only_start(number):
    with zipfile.ZipFile(EVERY_START) as whole, zipfile.ZipFile(data := io.BytesIO(), "w") as part:
        manifest = json.loads(whole.read("manifest.json"))
        manifest["starts"] = [manifest["starts"][number]]
        part.writestr("manifest.json", json.dumps(manifest))
        for name in set(whole.namelist()) - {"manifest.json"}:
            part.writestr(name, whole.read(name))
    return data.getvalue()


@pytest.mark.needs("accelerate")
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="its code is for Python 3.11")
@pytest.mark.parametrize(("number", "kind"), [(0, "frame"), (3, "call"), (5, "operator")])
def test_each_kind_of_start_in_a_released_fault_file_replays(programs, number, kind):
    programs.fault_file.write_bytes(with_only_start(number))
    replay = programs.replay()
    assert (replay["outcome"], replay["start"]) == ("reproduced", kind), replay["notes"]
    placeholder = ["placeholders were used for: a _thread.lock"]
    assert replay["notes"] == ([] if kind == "operator" else placeholder)


@pytest.mark.cuda
def test_the_release_replays_a_new_fault_file_as_its_editor_extension_does(programs):
    script = programs.write("""
        import threading
        def look(batch, lock, holder):
            with lock:
                return holder.x[batch["ids"]].item()
        import types
        holder = types.SimpleNamespace(x=nn.Parameter(torch.ones(2).cuda()))
        look({"ids": torch.tensor([5]).cuda()}, threading.Lock(), nn.ParameterDict(vars(holder)))
    """)
    programs.run(script)
    released = release.unpack(programs.folder) / "saferepr" / "__main__.py"
    done = programs.python(
        released, "replay", "--json", "run.fault", PYTHONPATH=str(released.parents[1])
    )
    assert (done.json["outcome"], done.json["start"]) == ("reproduced", "frame"), done.json


def ask(session, frame, *request):
    expression = (
        f"__import__('saferepr._hosts.editor', fromlist=['_']).ask(*{request!r}, page_size=200)"
    )
    pages, _, text = session.evaluate(frame, expression).value.strip("'").partition(":")
    for number in range(1, int(pages)):
        page = session.evaluate(
            frame, f"__import__('saferepr._hosts.editor', fromlist=['_']).page({number})"
        )
        text += page.value.strip("'").partition(":")[2]
    return json.loads(base64.b64decode(text))


@pytest.mark.cuda
@pytest.mark.parametrize("debugger", BOTH)
@pytest.mark.parametrize("released", ["plugin", "package"])
def test_a_plugin_works_with_the_package_of_another_release(programs, debugger, released):
    old = release.unpack(programs.folder)
    path = old / "saferepr" / "_ide" if released == "plugin" else old
    script = CASES / "small_embedding.py"
    with debug(debugger, script, env={"PYTHONPATH": str(path)}) as session:
        _, frame = run_to_uncaught(session, script)
        is_old = session.evaluate(frame, "'released' in saferepr.__file__.split('/')").value
        assert is_old == str(released == "package") and "CUDA fault" in session.locals(frame)
        assert ask(session, frame, "start") == {"mode": "watch", "late": False}
        status = ask(session, frame, "status")
        assert {"torch", "files", "diagnosis", "headline", "report", "late"} <= set(status)
        assert status["diagnosis"]["user"]["line"] == line_marked(script)
        assert set(ask(session, frame, "replay")) == {"replay", "folder"}
        progress = ask(session, frame, "progress", 0)
        assert {"outcome", "error", "notes", "stops", "attached", "text"} <= set(progress)
        assert ask(session, frame, "cancel", 0) == {}
        assert ask(session, frame, "progress", 0)["outcome"] == "unsupported"
