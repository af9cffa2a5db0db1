"""Keeps the values of secret-looking environment variables out of what saferepr saves."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|APIKEY|AUTHORIZATION)"
    r"S?(?![A-Z])|(?<![A-Z])(KEY|PASS|PAT|AUTH|DSN|SAS|JWT)S?(?![A-Z])|_PWD",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(r"(hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA)[\w-]{16,}")
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_SETTING = re.compile(r"\d{1,9}|(en|dis)abled?", re.IGNORECASE)
# Anything shorter turns up in innocent text too often to be blanked out.
_SHORTEST = 6


class Secrets:
    def __init__(self) -> None:
        found = {part for name, value in os.environ.items() for part in _secrets_in(name, value)}
        self._values = sorted((v for v in found if len(v) >= _SHORTEST), key=len, reverse=True)

    def hidden_in(self, text: str) -> str:
        for secret in self._values:
            if secret[:_SHORTEST] in text:
                text = text.replace(secret, "*" * len(secret))
                # A description may have cut it short.
                for length in range(len(secret) - 1, _SHORTEST - 1, -1):
                    text = text.replace(secret[:length] + "…", "*" * length + "…")
        return text

    def hidden_in_bytes(self, data: bytes) -> bytes:
        """Nothing changes its length, so a pickle stays valid."""
        for secret in map(os.fsencode, self._values):
            data = data.replace(secret, b"*" * len(secret))
        return data


def _secrets_in(name: str, value: str) -> Iterator[str]:
    yield from _PASSWORD_IN_URL.findall(value)
    is_named = _SECRET_NAME.search(name) and not _SETTING.fullmatch(value)
    if _SECRET_VALUE.fullmatch(value) or (is_named and not os.path.exists(value)):
        # Each line counts by itself, and so does the form that `repr` gives it.
        for line in value.splitlines():
            yield from (line.strip(), repr(line.strip())[1:-1])
