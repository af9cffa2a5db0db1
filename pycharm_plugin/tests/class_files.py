"""What compiled classes declare and use, as javap tells it, in the manifest's notation."""

import re
import subprocess
from dataclasses import dataclass, field

_TYPE = re.compile(r"(\[*)(?:L([^;]+);|([A-Z]))")
_DECLARATION = re.compile(r"^  (\S.*);\n    descriptor: (\S+)\n    flags: \S+(.*)$", re.MULTILINE)
_REFERENCE = re.compile(r"= (?:Method|InterfaceMethod|Field)ref .*// (\S+)\.(\S+?):(\S+)")


@dataclass
class ClassFile:
    name: str
    kind: str
    supertypes: list
    members: dict = field(default_factory=dict)  # each one's flags, of "static" and "abstract"
    references: set = field(default_factory=set)  # (type, member)
    types: set = field(default_factory=set)


def _types(descriptor):
    found = _TYPE.findall(descriptor)
    return [(name or letter).replace("/", ".") + "[]" * len(rank) for rank, name, letter in found]


def _member(name, descriptor):
    if not descriptor.startswith("("):
        return f"{name}:{_types(descriptor)[0]}"
    *parameters, result = _types(descriptor)
    return f"{name}({','.join(parameters)}):{result}"


def _parse(text):
    name = re.search(r"this_class: .*// (\S+)", text)[1].replace("/", ".")
    header = re.search(r"^((?:\w+ )*(?:class|interface) .*)\n  minor version", text, re.MULTILINE)[
        1
    ]
    while "<" in header:
        header = re.sub(r"<[^<>]*>", "", header)
    kind = "interface" if "interface" in header.split() else "class"
    supertypes = re.findall(r"[\w$]+(?:\.[\w$]+)+", header)[1:]
    parsed = ClassFile(name, kind, [each for each in supertypes if not each.startswith("java.")])
    for declaration, descriptor, flags in _DECLARATION.findall(text):
        word = declaration.split("(")[0].split()[-1]
        member = _member("<init>" if word == name else word, descriptor)
        parsed.members[member] = {f for f in ("static", "abstract") if f"ACC_{f.upper()}" in flags}
    for owner, word, descriptor in _REFERENCE.findall(text):
        parsed.references.add((owner.replace("/", "."), _member(word.strip('"'), descriptor)))
    named = re.findall(r"= Class .*// ([\w/$]+)$", text, re.MULTILINE)
    named += re.findall(r"L(\w+(?:/[\w$]+)+)[;<]", text)
    parsed.types = {each.replace("/", ".") for each in named}
    return parsed


def read_classes(folder):
    files = sorted(folder.rglob("*.class"))
    command = ["javap", "-J-Dfile.encoding=UTF-8", "-v", "-p", *files]
    text = subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout
    classes = [_parse(part) for part in re.split(r"^Classfile ", text, flags=re.MULTILINE)[1:]]
    assert len(classes) == len(files) > 0
    return {each.name: each for each in classes}
