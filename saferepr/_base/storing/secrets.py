"""Keeps the environment, and above all its secrets, out of what saferepr saves.

A secret that cannot occur by accident is blanked wherever it occurs. One that can, such as the
password `python`, is blanked only where it stands as a value, and never in a name, path or code.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from saferepr._base.interrupts import ignoring

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|AUTHORIZATION"
    r"|(API|ACCESS|PRIVATE|LICENSE|ENCRYPTION|MASTER|AUTH)_?KEY)S?(?![A-Z])"
    r"|(?<![A-Z])(PASS|PAT|DSN|SAS|JWT)S?(?![A-Z])|_PWD",
    re.IGNORECASE,
)
# With a word for its value, such a variable is a setting: LABEL_KEY=labels, or AUTH=kerberos.
_DOUBTFUL_NAME = re.compile(r"(?<![A-Z])(KEY|AUTH)S?(?![A-Z])", re.IGNORECASE)
_WORD = re.compile(r"([a-z]{0,14}|[A-Z]{1,14}|([A-Z][a-z]{2,12}){1,4})\d{0,4}[a-z]?")
_SECRET_VALUE = re.compile(r"(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA)[\w-]{16,}")
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_SETTING = re.compile(r"\d{1,9}|(en|dis)abled?", re.IGNORECASE)
# Anything shorter turns up in innocent text too often to be blanked out.
_SHORTEST = 6
_FEWEST_IN_A_COPY = 8  # A program may read a few variables into its options.
_BEFORE_A_VALUE = r"""([=:'"]|Bearer |(?<!\S)--?\w[\w-]* )"""
_AFTER_A_VALUE = r"""(?=[@&;'"\s]|$)"""
_NAME_AND_VALUE = re.compile(r"""(?<=['"])(\w+)(?:['"][:,] b?['"]|=)""")


class Secrets:
    def __init__(self) -> None:
        self._environment = dict(os.environ)
        found = {part for pair in self._environment.items() for part in _secrets_in(*pair)}
        values = sorted((v for v in found if len(v) >= _SHORTEST), key=len, reverse=True)
        self._common = [value for value in values if _is_words(value) or _is_in_a_path(value)]
        self._unique = [value for value in values if value not in self._common]

    def hidden_in(self, text: str) -> str:
        """Blanks a message, a command line or the description of a variable."""
        return self._without_common(self._without_variables(self.hidden_in_source(text)))

    def hidden_in_source(self, text: str) -> str:
        """Blanks only what cannot be a part of the program's own code, names or paths."""
        for secret in self._unique:
            if secret[:_SHORTEST] in text:
                text = text.replace(secret, "*" * len(secret))
                # A description may have cut it short.
                for length in range(len(secret) - 1, _SHORTEST - 1, -1):
                    text = text.replace(secret[:length] + "…", "*" * length + "…")
        return text

    def hidden_in_bytes(self, data: bytes) -> bytes:
        """As `hidden_in_source`. Nothing changes its length, so a pickle stays valid."""
        for secret in map(os.fsencode, self._unique):
            data = data.replace(secret, b"*" * len(secret))
        return data

    def hidden_in_value(self, text: str) -> str:
        """Blanks the common secrets in a string that the program holds, unless it is a name."""
        if (hidden := self._without_common(text)) == text or text in sys.modules:
            return text
        # Python interns the names and the name-like constants of all code.
        return text if sys.intern(text[:1] + text[1:]) is text else hidden

    def hidden_in_arguments(self, arguments: list[str]) -> list[str]:
        return [*arguments[:1], *map(self._without_common, arguments[1:])]

    def is_environment(self, value: Any) -> bool:
        """Whether `value` is a dictionary, list or text that holds much of the environment."""
        cls, variables = type(value), self._environment.items()
        enough = max(2, min(_FEWEST_IN_A_COPY, len(variables) // 2))
        if issubclass(cls, dict) and dict.__len__(value) >= enough:
            return sum(self._is_variable(*pair) for pair in dict.items(value)) >= enough
        if cls in (list, tuple) and enough <= len(value) <= 4 * len(variables):
            pairs = [item.split("=", 1) if type(item) is str else item for item in value]
            pairs = [pair for pair in pairs if type(pair) in (list, tuple) and len(pair) == 2]
            return sum(self._is_variable(*pair) for pair in pairs) >= enough
        if cls is str and "PATH" in value:
            return sum(name in value and text in value for name, text in variables) >= enough
        return False

    def without_environment(self, copy: dict[object, object]) -> dict[object, object]:
        return {key: item for key, item in dict.items(copy) if not self._is_variable(key, item)}

    def _is_variable(self, name: Any, value: Any) -> bool:
        if type(name) not in (str, bytes) or type(value) not in (str, bytes):
            return False
        return self._environment.get(os.fsdecode(name)) == os.fsdecode(value)

    def _without_common(self, text: str) -> str:
        for secret in (each for each in self._common if each in text):
            stars, pattern = "*" * len(secret), _BEFORE_A_VALUE + re.escape(secret) + _AFTER_A_VALUE
            text = stars if text == secret else re.sub(pattern, rf"\1{stars}", text)
        return text

    def _without_variables(self, text: str) -> str:
        """Blanks the value in each `'NAME': 'value'` that a copy of the environment shows."""
        for found in _NAME_AND_VALUE.finditer(text):
            value, start = repr(self._environment.get(found[1], ""))[1:-1], found.end()
            shown = text[start : start + len(value)].partition("…")[0]
            if shown and value.startswith(shown):
                text = text[:start] + "*" * len(shown) + text[start + len(shown) :]
        return text


def _is_words(value: str) -> bool:
    return len(value) <= 40 and all(map(_WORD.fullmatch, re.split(r"[-_./ ]", value)))


def _is_in_a_path(value: str) -> bool:
    paths = [*sys.argv[:1], *sys.path]
    with ignoring(OSError):  # The working folder may be gone.
        paths.append(os.getcwd())
    return any(value in str(path) for path in paths)


def _secrets_in(name: str, value: str) -> Iterator[str]:
    yield from _PASSWORD_IN_URL.findall(value)
    is_named = _SECRET_NAME.search(name) or (_DOUBTFUL_NAME.search(name) and not _is_words(value))
    is_setting = _SETTING.fullmatch(value) or os.path.exists(value)
    if _SECRET_VALUE.fullmatch(value) or (is_named and not is_setting):
        # Each line counts by itself, and so does the form that `repr` gives it.
        for line in value.splitlines():
            yield from (line.strip(), repr(line.strip())[1:-1])
