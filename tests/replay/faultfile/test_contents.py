"""A fault file holds what the replay needs, and little else."""

import json
import textwrap
import zipfile

import pytest

pytestmark = pytest.mark.cuda

SECRET = "tok-5f1e9c07d2b34a6e8d10"


def replayed(programs):
    replay = programs.replay()
    assert replay["outcome"] == "reproduced", replay["notes"]
    return replay


READERS = {
    "an attribute": "return options.SHIFT",
    "a function of that module": "return options.shift()",
    "an import in the function": "from options import SHIFT; return SHIFT",
    "a computed name": "return getattr(options, 'shift'.upper())",
    "a method": "return options.Holder().shift",
    "a registry": "return options.REGISTRY['f']()",
    "another module's import": "import derived; return int(derived.ZEROS.numel())",
}


@pytest.mark.parametrize("reader", READERS)
def test_an_option_that_the_replayed_code_reads_arrives_and_no_other(programs, reader):
    options = """
        SHIFT, UNREAD = 0, ""
        def shift():
            return SHIFT
        class Holder:
            shift = property(lambda self: SHIFT)
        REGISTRY = {"f": lambda: SHIFT}
    """
    programs.write(options, "options.py")
    programs.write("import options\nZEROS = torch.zeros(options.SHIFT)", "derived.py")
    programs.write("SHIFT = ''", "unrelated.py")
    model = f"import options\ndef shift():\n    {READERS[reader]}\n"
    programs.write(model + "def look(x):\n    return x[x + shift()]", "model.py")
    script = programs.write("""
        import model, options, unrelated
        options.SHIFT, options.UNREAD, unrelated.SHIFT = 9, "UNREAD".lower(), "STRANGER".lower()
        def step(x):
            return model.look(x).item()
        step(torch.tensor([0]).cuda())
    """)
    programs.run(script)
    assert replayed(programs)["start"] == "frame"
    saved = programs.fault_file.read_bytes()
    assert b"stranger" not in saved and (b"unread" in saved) == (reader == "a computed name")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HUB_TOKEN", SECRET),
        ("aws_secret_access_key", SECRET),
        ("DATABASE_URL", f"postgres://me:{SECRET}@db/runs"),
        ("TLS_KEY", f"first line\n{SECRET}\\ and a long tail " + "x" * 900),
    ],
    ids=["token", "key", "url", "lines"],
)
def test_no_secret_of_the_environment_is_saved(programs, name, value):
    programs.write(f"import os\nTOKEN = os.environ.get('{name}', 'unset')", "settings.py")
    script = programs.write("""
        import os, settings
        class Client:
            def __init__(self):
                self.headers = {"Authorization": f"Bearer {settings.TOKEN}".encode()}
        def look(x, token, client, environment):
            assert token and client.headers and settings.TOKEN and environment
            return x[x].item()
        look(torch.tensor([5]).cuda(), settings.TOKEN, Client(), dict(os.environ))
    """)
    programs.run(script, f"--token={value}", **{name: value})
    assert SECRET[:12].encode() not in programs.fault_file.read_bytes()
    assert replayed(programs)["start"] == "frame"


def test_secrets_that_are_common_words_damage_nothing(programs):
    programs.write("def loss(x, batch):\n    return x[batch['labels']]", "models.py")
    script = programs.write("""
        import json, os, models
        def look(x, batch, key, password, url):
            assert key in batch and password and url
            return models.loss(x, batch).item()
        batch = json.loads('{"labels": 0}') | {"labels": torch.tensor([5]).cuda()}
        given = [os.environ[name] for name in ("LABEL_KEY", "DB_PASSWORD", "DB_URL")]
        look(torch.ones(2).cuda(), batch, *given)
    """)
    words = {"JUPYTER_TOKEN": "python", "A_SECRET": "models"}
    words |= {"C_TOKEN": "location", "D_TOKEN": programs.folder.name, "LABEL_KEY": "labels"}
    secrets = {"DB_PASSWORD": "sunshine1", "DB_URL": "pg://me:hunter22@db"}
    programs.run(script, "--password", "sunshine1", **words, **secrets)
    saved = programs.fault_file.read_bytes()
    assert b"sunshine1" not in saved and b"hunter22" not in saved
    assert str(script) in json.dumps(programs.diagnosis())
    assert replayed(programs)["start"] == "frame"


def test_no_copy_of_the_environment_is_saved(programs):
    programs.write("import os\nCOPY = dict(os.environ)", "settings.py")
    script = programs.write("""
        import argparse, json, os, settings
        def look(x, copy, get, real, pairs, lines, text, held):
            assert pairs and lines and text and held.env and settings.COPY
            assert get("PATH") == real["PATH"] == copy["PATH"]
            return x[x + copy["shift"]].item()
        ordered = {"CUSTOMER": os.environ["CUSTOMER"], **os.environ}
        look(
            torch.tensor([5]).cuda(), ordered | {"shift": 1}, os.environ.get, os.environ,
            [*ordered.items()], [f"{k}={v}" for k, v in ordered.items()], json.dumps(ordered),
            argparse.Namespace(env=ordered),
        )
    """)
    programs.run(script, CUSTOMER="db7.hospital.example")
    assert b"db7.hospital" not in programs.fault_file.read_bytes()
    assert replayed(programs)["start"] == "frame"


def test_settings_that_only_resemble_secrets_are_kept(programs):
    script = programs.write("""
        def look(x, name):
            return x[x].item()
        look(torch.tensor([5]).cuda(), "bert-base 100000")
    """)
    programs.run(script, TOKENIZER="bert-base", MAX_TOKENS="100000", KEYBOARD="bert-base")
    assert "'bert-base 100000'" in programs.saferepr("show", programs.fault_file).out


TRAINER = """
import argparse, numpy, resource
open("data.bin", "wb").truncate(20 << 30)
class Trainer:
    def __init__(self):
        self.model, self.data = nn.Embedding(10, 4).cuda(), {data}
    def step(self, ids):
        assert self.data is not None
        return self.model(ids).tolist()
trainer = Trainer()
try:
    trainer.step(torch.tensor([99]).cuda())
except RuntimeError:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    saferepr.install(budget={budget}, save=False)
    saferepr.save("run.fault")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before >> 10)
"""
ROOMY, TIGHT = 2 << 30, 1 << 20
DATA = {
    "200,000 tensors": ("list(torch.ones(200_000, 16))", ROOMY),
    "200,000 tensors in rows": ("[list(row) for row in torch.ones(500, 400, 4)]", ROOMY),
    "200,000 tensors in objects": (
        "[argparse.Namespace(steps=list(row)) for row in torch.ones(500, 400, 4)]",
        ROOMY,
    ),
    "a memmap": ("numpy.memmap('data.bin', mode='r')", ROOMY),
    "an array over a memmap": ("numpy.asarray(numpy.memmap('data.bin', mode='r'))[8:]", ROOMY),
    "a mapped tensor": ("torch.from_file('data.bin', True, 1 << 28)", ROOMY),
    "a data set": ("torch.utils.data.TensorDataset(torch.ones(1 << 22))", ROOMY),
    "a loader": ("torch.utils.data.DataLoader(list(numpy.ones((9000, 500))))", ROOMY),
    "an array past the budget": ("{'deep': [numpy.ones(1 << 22)]}", TIGHT),
    "a text past the budget": ("'x' * (20 << 20)", TIGHT),
    "lines past the budget": ("[str(n) * 50 for n in range(100_000)]", TIGHT),
}


@pytest.mark.parametrize("held", DATA)
def test_a_data_set_stays_out_and_the_frame_still_replays(programs, held):
    data, budget = DATA[held]
    done = programs.saferepr("run", programs.write(TRAINER.format(data=data, budget=budget)))
    assert int(done.out) < 200, done.err
    assert programs.fault_file.stat().st_size < (12 << 20 if "objects" in held else 1 << 20)
    assert programs.saferepr("show", programs.fault_file).status == 0
    assert replayed(programs)["start"] == "frame"


def test_data_within_the_budget_arrives_and_counts_against_it(programs):
    source = """
        import numpy
        saferepr.install(budget=7 << 20)
        def look(table, words, vocabulary, array, batch):
            ids = torch.tensor([vocabulary[words[-1]] + int(array.sum() + batch[0])]).cuda()
            return table[ids].item()
        numpy.arange(9).tofile("data.bin")
        words, batch = [*map(str, range(9000))], numpy.memmap("data.bin", int, "r")[2:4]
        class Holder:
            def run(self):
                look(table, self.words, self.vocabulary, self.array, self.batch)
        table, holder = torch.ones(5 << 18).cuda(), Holder()
        vars(holder).update(words=words, array=numpy.ones(3 << 17), batch=batch)
        holder.vocabulary = dict.fromkeys(words, 2_000_000)
        holder.run()
    """
    programs.run(programs.write(textwrap.dedent(source)))
    replay = replayed(programs)
    assert (replay["start"], replay["stand_ins"]) == ("frame", ["table"])
    with zipfile.ZipFile(programs.fault_file) as archive:
        assert sum(member.file_size for member in archive.infolist()) < 7 << 20
