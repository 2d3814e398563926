"""The job's environment variables: the user's, and what `run` adds to them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from convcache._run.ledger import unserved

MARK = "CONVCACHE_RUN"
"""Names the job that a process belongs to, and lists our changes so that they can be undone."""

_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z\d_]*)=("[^"]*"|'[^']*'|\$\([^)]*\)|[^\s;&|]*)""")
_SHELL = re.compile(r"#!.*\b(?:ba|da|k|z)?sh\b")
_COMMENT = re.compile(r"(?m)(?:^|\s)#.*")
_MAX_SCRIPT = 2**16

_Changes = dict[str, tuple[str | None, str]]
"""By variable, its value before and after."""


class Variables:
    def __init__(self, inherited: Mapping[str, str], job_id: str) -> None:
        self.users = _undo(inherited, _read_mark(inherited)[1])
        """The user's own. Under another `run`, they lack what that one added for its own cache."""
        self._job_id = job_id
        self._changes: _Changes = {}
        self._needed: set[str] = set()

    def set(self, name: str, value: str, *, is_needed: bool = False) -> None:
        """Sets a variable for the job. If it `is_needed`, a job that replaces it gets a warning."""
        self._changes[name] = self.users.get(name), value
        if is_needed:
            self._needed.add(name)

    def for_the_job(self) -> dict[str, str]:
        ours = {name: after for name, (_, after) in self._changes.items()}
        return self.users | ours | {MARK: json.dumps([self._job_id, self._changes])}

    def is_under_another_run(self, variables: Mapping[str, str]) -> bool:
        return _read_mark(variables)[0] not in ("", self._job_id)

    def without_ours(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Returns a process's variables as they would be without `run`."""
        return _undo(variables, self._changes)

    def is_replaced(self, name: str, variables: Mapping[str, str]) -> bool:
        """Returns whether a process or a script has set a variable without keeping our value."""
        ours = rf"{re.escape(self._changes[name][1])}|\$\{{{name}\b[^}}]*\}}|\${name}\b"
        return name in variables and not re.search(ours, variables[name])

    def warn_of_replaced(self, variables: Mapping[str, str]) -> None:
        for name in self._needed:
            if self.is_replaced(name, variables):
                unserved.warning(
                    f"the job sets {name} itself, which turns the cache off. Set it before"
                    " `convcache run` instead"
                )


def job_id_in(variables: Mapping[str, str]) -> str:
    return _read_mark(variables)[0]


def assigned_in(command: Sequence[str]) -> Iterator[dict[str, str]]:
    """Yields each variable that a command may set: by `env`, `sh -c` or a script that it names.

    This shows the settings of a process that is too short to see. It is only a guess, since a
    script may never reach the line.
    """
    for word in command:
        name, _, value = word.partition("=")
        if name.isupper() and name.isidentifier() and value.startswith("-"):
            yield {name: value}  # For `env`, a list of flags has no quotes.
        else:
            yield from (
                {k: v.strip("'\"")} for k, v in _ASSIGNMENT.findall(script_in(word) or word)
            )


def _read_mark(variables: Mapping[str, str]) -> tuple[str, _Changes]:
    with suppress(KeyError, TypeError, ValueError):
        job_id, changes = json.loads(variables[MARK])
        return job_id, dict(changes)
    return "", {}


def _undo(variables: Mapping[str, str], changes: _Changes) -> dict[str, str]:
    undone = {name: value for name, value in variables.items() if name != MARK}
    for name in changes.keys() & undone:
        before, after = changes[name]
        undone[name] = undone[name].replace(after, before or "")
        if before is None and not undone[name]:
            del undone[name]
    return undone


def script_in(path: str) -> str:
    """Returns a shell script without its comments, or an empty string for any other path."""
    with suppress(OSError):
        if Path(path).is_file():  # Reading a pipe would take the job's input.
            with Path(path).open(errors="replace") as file:
                text = file.read(_MAX_SCRIPT)
            if path.endswith(".sh") or _SHELL.match(text):
                return _COMMENT.sub("", text)
    return ""
