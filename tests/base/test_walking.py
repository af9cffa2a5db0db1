import collections
import dataclasses
import gc
import types
import weakref

import torch
from torch import nn

from saferepr._base.walking import Walk, closure_of, members

Point = collections.namedtuple("Point", "x y")


class Thing:
    pass


def paths_under(walk=None, **roots):
    return {each.path: each.value for each in (walk or Walk()).under(roots.items())}


def holders_of(thing):
    """Each holder of `thing`, after the expression that should reach it there."""

    @dataclasses.dataclass(slots=True)
    class Slotted:
        held: object
        unset: object = dataclasses.field(init=False)

    class Shadowed:
        held = property(lambda self: None, lambda self, value: vars(self).update(held=value))

    def overriding(base, method="__getitem__"):
        return type("Own", (base,), {method: lambda *arguments: None})

    def having(holder, name):
        setattr(holder, name, thing)
        return holder

    moved = collections.OrderedDict({Thing(): thing, Thing(): 1})
    moved.move_to_end(next(iter(moved)))
    layer = having(nn.Identity(), "held")
    return [
        ("x[1][0]", [1, (thing,)]),
        ("x.y", Point(1, thing)),
        ("x[0]", collections.deque([thing])),
        ("[*x][0]", {thing}),
        ('x["it\'s"][-3]', {"it's": collections.defaultdict(list, {-3: thing})}),
        ("x[('user', 'rates')]", {("user", "rates"): thing}),
        ("x['ids']", collections.UserDict(ids=thing)),
        ("[*x.values()][1]", {1: 1, torch.ones(2): thing}),
        ("[*x.values()][0]", {float("nan"): thing}),
        ("[*dict.values(x)][0]", moved),
        ("dict.get(x, 'a')", overriding(dict)(a=thing)),
        ("x.data['a']", overriding(collections.UserDict)(a=thing)),
        ("[*list.__iter__(x)][0]", overriding(list)([thing])),
        ("x.held", Slotted(thing)),
        ("x.held", types.SimpleNamespace(held=thing)),
        ("getattr(x, 'class')", having(Thing(), "class")),
        ("vars(x)['held']", having(Shadowed(), "held")),
        ("object.__getattribute__(x, 'a')", having(overriding(object, "__getattribute__")(), "a")),
        ("x.__self__[0]", types.MethodType(len, [thing])),
        ("x._cache", having(nn.Identity(), "_cache")),
        ("x[0][1].held", nn.ModuleList([nn.Sequential(nn.ReLU(), layer)])),
        ("x[0].held", nn.Sequential(nn.ReLU(), layer)[1:]),
        ("getattr(x, '0').held", nn.ModuleDict({"0": layer})),
    ]


def test_each_path_evaluates_to_what_it_reached():
    thing = Thing()
    for expected, holder in holders_of(thing):
        found = paths_under(x=holder)
        assert found.get(expected) is thing, (expected, list(found))
        assert all(eval(path, {"x": holder}) is value for path, value in found.items())


def test_a_closure_is_entered_only_when_asked():
    thing = Thing()

    def inside(value, most):
        return closure_of(value) if type(value) is types.FunctionType else members(value, most)

    assert list(paths_under(f=lambda: thing)) == ["f"]
    assert paths_under(Walk(inside), f=lambda: thing)["f.__closure__[0].cell_contents"] is thing


def test_none_of_the_users_code_runs():
    calls = []

    def spy(name, base):
        def method(*arguments):
            calls.append(name)
            return getattr(base, name)(*arguments)

        return method

    names = ["__getattribute__", "__hash__", "__eq__", "__repr__"]
    meta = type("Meta", (type(collections.UserDict),), {n: spy(n, type) for n in names})
    names += ["__getitem__", "__iter__", "__len__", "__bool__", "items", "values", "keys"]

    def hostile(base, *arguments):
        body = {name: spy(name, base if hasattr(base, name) else object) for name in names}
        body |= {name: property(spy(name, base)) for name in ("__class__", "__dict__", "_fields")}
        return meta("Hostile", (type("Plain", (base,), {}),), body)(*arguments)

    things = [Thing() for _ in range(6)]
    holders = [hostile(base, [things[n]]) for n, base in enumerate([list, tuple, set])]
    holders += [hostile(dict, {"a": things[3]}), {hostile(object): things[4]}, hostile(object)]
    holders[-1].held = things[5]
    calls.clear()
    found = paths_under(holders=holders)
    assert not calls
    assert {*map(id, things)} <= {*map(id, found.values())}


def test_each_object_comes_once_by_its_shortest_path_even_over_two_calls():
    ring = [[thing := Thing()], thing]
    ring.append(ring)
    walk = Walk()
    assert list(paths_under(walk, ring=ring)) == ["ring", "ring[0]", "ring[1]"]
    assert list(paths_under(walk, other=[thing])) == ["other"]
    assert not walk.stopped_early


def test_a_walk_keeps_to_its_limits_and_says_when_they_hid_something():
    rows = [[Thing() for _ in range(10)] for _ in range(10)]
    for limits, visited in [({"deepest": 1}, 11), ({"widest": 3}, 13), ({"most": 25}, 26)]:
        walk = Walk(**limits)
        assert len(paths_under(walk, rows=rows)) == visited and walk.stopped_early
    walk = Walk(deepest=2, widest=10, most=110)
    assert len(paths_under(walk, rows=rows)) == 111 and not walk.stopped_early


def test_nothing_outlives_a_walk():
    gc.disable()
    held = [Thing()]
    reference = weakref.ref(held[0])
    assert len(paths_under(held=held)) == 2
    held.clear()
    assert reference() is None
