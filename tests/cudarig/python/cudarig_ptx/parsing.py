"""PTX text to a list of instructions."""

import ctypes
import functools
import re
from typing import NamedTuple

import numpy as np

TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in zip("busf", "uuif", strict=True)
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
} | {"pred": np.dtype(bool)}

_BODY = r"(?s)\.entry {}\((.*?)\).*?\{{(.*?)\n\}}\s*(?:\.sec|\.vis|\.file|\Z)"
_PARAMETER = re.compile(r"\.[busf](?P<bits>\d+)\s.*?(?P<name>\w+_param_\d+)(?:\[(?P<bytes>\d+))?")
_CONSTANT = re.compile(r"\.global .*?\.b8 (?P<name>[\w$]+)\[\d+\] = \{(?P<bytes>.*?)\}")
_INSTRUCTION = re.compile(r"(?s)(?:@(?P<guard>\S+)\s+)?(?P<name>\S+)(?P<operands>.*)")
_OPERAND = re.compile(r"\{.*?\}|\[.*?\]|[^\s,()]+")


class Instruction(NamedTuple):
    guard: str | None
    verb: str
    modifiers: list[str]
    operands: list[str]

    @property
    def types(self):
        return [TYPES[modifier] for modifier in self.modifiers if modifier in TYPES]

    @property
    def type(self):
        """That of its inputs."""
        return self.types[-1]

    def __str__(self):
        return ".".join([self.verb, *self.modifiers])


class Kernel(NamedTuple):
    parameter_sizes: dict[str, int]
    constants: dict[str, ctypes.Array]
    code: list[Instruction]
    labels: dict[str, int]


@functools.cache
def parse(ptx, name):
    ptx = re.sub(r"//.*|\.loc\s.*", "", ptx)
    head, body = re.search(_BODY.format(re.escape(name)), ptx).groups()
    sizes = {p["name"]: int(p["bytes"] or int(p["bits"]) // 8) for p in _PARAMETER.finditer(head)}
    constants = {
        found["name"]: ctypes.create_string_buffer(bytes(map(int, found["bytes"].split(","))))
        for found in _CONSTANT.finditer(ptx)
    }
    code, labels = [], {}
    for statement in re.sub(r"(?m)^\s*([\w$]+):", r"\1:;", body).split(";"):
        text = statement.lstrip("{} \t\n").strip()
        if text.endswith(":"):
            labels[text[:-1]] = len(code)
        elif text and not text.startswith("."):
            found = _INSTRUCTION.match(text)
            verb, *modifiers = found["name"].replace("::cta", "").split(".")
            operands = _OPERAND.findall(found["operands"])
            code.append(Instruction(found["guard"], verb, modifiers, operands))
    return Kernel(sizes, constants, [*code, Instruction(None, "ret", [], [])], labels)


def registers_in(operand):
    """An operand may be a vector, such as `{%r1, %r2}`."""
    return re.findall(r"[^\s,{}]+", operand)
