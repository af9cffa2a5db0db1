import sys

import pytest
import torch
import torch.nn.functional as F

import saferepr

pytestmark = pytest.mark.cuda


def scores(rows):
    return torch.ones(rows, 10).cuda()


def through_a_view(labels):
    return F.cross_entropy(scores(48), labels.view(-1))


def through_a_flat_variable(labels):
    flat = labels.view(-1)
    return F.cross_entropy(scores(48), flat)


def through_a_transpose(labels):
    return F.embedding(labels.T[1:], scores(10))


def through_a_shifted_copy(labels):
    return F.cross_entropy(scores(40), labels[:, 1:].reshape(-1))


def through_a_cast(labels):
    return F.embedding(labels.int(), scores(10))


def in_a_batch(labels):
    batch = {"ids": labels, "mask": labels * 0}
    del labels
    return F.embedding(batch["ids"].flatten(), scores(10))


def as_a_column(labels):
    _, _, column, *_ = (labels + 0).T
    return scores(10)[column]


def after_computing(labels):
    return F.embedding(labels + 1, scores(10))


def with_a_twin_on_the_line(labels):
    twin = labels.clone()
    return F.embedding(torch.minimum(labels, twin), scores(10))


NAMED = {
    through_a_view: ("labels", [5, 2]),
    through_a_flat_variable: ("labels", [5, 2]),
    through_a_transpose: ("labels", [5, 2]),
    through_a_shifted_copy: ("labels", [5, 2]),
    through_a_cast: ("labels", [5, 2]),
    in_a_batch: ("batch['ids']", [5, 2]),
    as_a_column: ("column", [5]),
    after_computing: None,
    with_a_twin_on_the_line: None,
}


def diagnosis_of(use, mode="watch"):
    saferepr.install(mode)
    host = torch.arange(48).view(8, 6) % 7
    host[5, 2] = 10
    with pytest.raises(RuntimeError) as caught:
        use(host.cuda())
        torch.cuda.synchronize()
    return saferepr.diagnose(caught.value)


@pytest.mark.parametrize("mode", ["watch", "guard"])
@pytest.mark.parametrize("use", NAMED, ids=lambda use: use.__name__)
def test_the_bad_element_is_named_as_the_user_would_index_it(use, mode):
    found = diagnosis_of(use, mode).to_dict()["variable"]
    assert (found and (found["name"], found["position"])) == NAMED[use]


def test_the_report_shows_that_variable_and_its_neighbours_and_no_other():
    report = str(diagnosis_of(in_a_batch))
    assert "value     batch['ids'][5, 2] = 10; allowed 0 to 9. The other 47 are fine" in report
    assert "near      batch['ids'][5, 0:6] = [2, 3, 10, 5, 6, 0]" in report
    assert "mask" not in report


HEADLINES = [
    (lambda labels: F.one_hot(labels, 10), "index 10 is out of range for one_hot,"),
    (through_a_view, "target 10 is out of range for cross_entropy,"),
    (lambda y: torch.nn.CrossEntropyLoss()(scores(48), y.view(-1)), "for CrossEntropyLoss,"),
    (lambda labels: sum(map(scores(10).index_select, [0], [labels[5]])), "for index_select,"),
]


@pytest.mark.parametrize(("use", "headline"), HEADLINES)
def test_the_headline_names_what_the_user_called(use, headline):
    assert headline in str(diagnosis_of(use)).partition("\n")[0]


def test_a_package_in_a_target_folder_is_a_library_whose_line_is_quoted(programs):
    library = """
        class Lookup:
            def find(self, table, ids):
                return table[ids]
    """
    programs.write(library, "vendor/shelf/__init__.py", header="")
    programs.write("shelf/__init__.py,,\n", "vendor/shelf-1.dist-info/RECORD", header="")
    script = programs.write("""
        import shelf
        seen = 0
        for epoch in range(3):
            while seen < 5 * (epoch + 1):
                seen += 1
                shelf.Lookup().find(torch.ones(7).cuda(), torch.tensor([seen]).cuda()).item()
    """)
    report = programs.python(
        *("-m", "saferepr", "run", "--save", programs.fault_file, script), PYTHONPATH="vendor"
    ).err
    diagnosis = programs.diagnosis()
    assert diagnosis["user"]["file"] == str(script)
    assert diagnosis["counters"] == {"epoch": 1, "seen": 7}
    assert "find\n    return table[ids]" in report
    assert "in Lookup.find" in report or not hasattr(scores.__code__, "co_qualname")


def test_a_name_that_the_quoted_line_hides_is_not_given():
    def look_up(labels):
        return F.embedding(labels.pop(), scores(10))

    found = diagnosis_of(lambda labels: look_up([labels])).to_dict()
    assert found["variable"] == {"name": "host", "position": [5, 2]}


def test_a_statement_of_several_lines_is_quoted_whole_with_the_indexed_tensor():
    def use(labels):
        table = scores(10)
        return table.index_select(
            0,
            labels.flatten(),
        ).sum()

    report = str(diagnosis_of(use))
    assert "        labels.flatten(),\n    ).sum()\n" in report
    assert "indexed   table, float32[10, 10]" in report or sys.version_info < (3, 11)


def test_a_librarys_own_loss_is_not_offered_ignore_index(programs, monkeypatch):
    source = "def loss(scores, labels):\n    return F.cross_entropy(scores, labels)\n"
    monkeypatch.syspath_prepend(programs.write(source, "site-packages/shelf.py").parent)
    import shelf

    report = str(diagnosis_of(lambda y: shelf.loss(scores(48), (y // 10 * 255).view(-1))))
    assert "set it to -100, which this loss ignores" in report and "pass ignore_index" not in report


def test_the_indexed_tensor_is_spelled_as_the_line_spells_it():
    class Graph:
        def __init__(self, x):
            self._store = {"x": x}

        def __getattr__(self, name):
            return self._store[name]

    saferepr.install("guard", save=False)
    graph, nodes = Graph(torch.ones(3).cuda()), torch.tensor([5]).cuda()
    with pytest.raises(saferepr.BadOperandError) as caught:
        graph.x[nodes]
    assert "indexed   graph.x, float32[3]" in str(caught.value.diagnosis)


WHOLE, VIEW = "logits, float32[4, 6, 10]", "a view of logits, float32"
SUBSCRIPTS = [
    (lambda logits, ids, t, at: logits[:, :, ids], "dimension 2,", WHOLE),
    (lambda logits, ids, t, at: logits[..., ids + 0], "dimension 2,", WHOLE),
    (lambda logits, ids, t, at: logits[1:, :, ids], "dimension 2,", f"{VIEW}[3, 6, 10]"),
    (lambda logits, ids, t, at: logits[:, -1, ids], "a dimension", f"{VIEW}[4, 10]"),
    (lambda logits, ids, t, at: logits[:, t, ids], "a dimension", f"{VIEW}[4, 10]"),
    (lambda logits, ids, t, at: logits[:, t + 1, ids], "a dimension", f"{VIEW}[4, 10]"),
    (lambda logits, ids, t, at: logits[t, ids * 0, ids], "a dimension", f"{VIEW}[6, 10]"),
    (lambda logits, ids, t, at: logits[None, ..., ids], "a dimension", f"{VIEW}[1, 4, 6, 10]"),
    (lambda logits, ids, t, at: logits[at], "a dimension", f"{VIEW}[10]"),
]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs columns")
def test_a_view_that_a_subscript_makes_first_never_passes_for_the_indexed_tensor():
    saferepr.install("guard", save=False)
    logits, ids = torch.ones(4, 6, 10).cuda(), torch.tensor([1, 77]).cuda()
    for look_up, dimension, indexed in SUBSCRIPTS:
        with pytest.raises(saferepr.BadOperandError) as caught:
            look_up(logits, ids, 0, (0, 0, ids))
        report = str(caught.value.diagnosis)
        assert f"index 77 is out of range for {dimension} of size 10" in report
        assert f"indexed   {indexed}" in report
