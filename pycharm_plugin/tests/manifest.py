"""Reads platform/manifest.txt, and compares a jar's classes with it."""

import re
from dataclasses import dataclass, field

from class_files import ClassFile


@dataclass
class Manifest:
    types: dict = field(default_factory=dict)
    groups: set = field(default_factory=set)


def parse(text):
    manifest, sourced, current = Manifest(), False, None
    for line in text.splitlines():
        if not line or line.startswith("#"):
            sourced = False
        elif re.fullmatch(r"source \S+ [0-9a-f]{40}", line):
            sourced, current = True, None
        elif not sourced:
            raise ValueError(f"no source and commit for: {line}")
        elif line.startswith(" "):
            *flags, member = line.split()
            current.members[member] = set(flags)
        elif line.startswith("group "):
            manifest.groups.add(line.split()[1])
        else:
            kind, name, *supertypes = line.replace(" < ", " ").split()
            current = manifest.types[name] = ClassFile(name, kind, supertypes)
    return manifest


def _ancestry(name, classes):
    if name in classes:
        yield classes[name]
        for supertype in classes[name].supertypes:
            yield from _ancestry(supertype, classes)


def uses(plugin, stubs):
    """The foreign types, and the (type, member) pairs, that it names, calls or overrides."""
    both, types, members = plugin | stubs, set(), set()
    for each in plugin.values():
        types |= each.types | {base.name for base in _ancestry(each.name, both)}
        for owner, member in each.references:
            declaring = (c.name for c in _ancestry(owner, both) if member in c.members)
            members.add((next(declaring, owner), member))
        for base in _ancestry(each.name, both):
            shared = each.members.keys() & base.members.keys()
            members |= {(base.name, member) for member in shared if not member.startswith("<")}

    def foreign(name):
        return name not in plugin and not name.startswith(
            ("java.", "javax.", "com.google.gson.", '"[')
        )

    return set(filter(foreign, types)), {pair for pair in members if foreign(pair[0])}


def differences(plugin, stubs, manifest):
    """javac takes the kind of each call from the stubs, so they must agree with the manifest."""
    types, members = uses(plugin, stubs)
    listed = {(name, member) for name, each in manifest.types.items() for member in each.members}
    found = [f"not listed: {name}" for name in types - manifest.types.keys()]
    found += [f"not listed: {name} {member}" for name, member in members - listed]
    found += [f"not used: {name}" for name in manifest.types.keys() - types]
    found += [f"not used: {name} {member}" for name, member in listed - members]
    for name in types & manifest.types.keys():
        entry, stub = manifest.types[name], stubs[name]
        shape = (stub.kind, sorted(stub.supertypes))
        if entry.kind != "mentioned" and (entry.kind, sorted(entry.supertypes)) != shape:
            found.append(f"the stub differs: {name}")
        for member, flags in entry.members.items():
            if stub.members.get(member) != flags:
                found.append(f"the stub differs: {name} {member}")
    return sorted(found)
