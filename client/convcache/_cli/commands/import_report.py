"""The counts and errors from importing one file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.progress import Progress
from rich.text import Text

from convcache._cli import output
from convcache._core.environment import Environment
from convcache._display.units import plural, printable

_MAX_REPORTED = 100


@dataclass
class Report:
    path: Path
    progress: Progress
    environments: dict[Environment, None] = field(default_factory=dict)
    entries: int = 0
    changed: int = 0
    opaque: int = 0
    repeated: int = 0
    bad_lines: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    units: tuple[str, str] = ("bad line", "bad lines")

    def bad_line(self, number: int, cause: str) -> None:
        self.bad_lines += 1
        if self.bad_lines <= _MAX_REPORTED:
            self.error(cause, number)

    def error(self, cause: str, number: int | None = None) -> None:
        self.errors.append({"line": number, "cause": cause})
        place = f"{self.path}:{number}" if number else self.path
        message = printable(f"{place}: {cause}")
        self.progress.console.print(Text(message, style="red"), soft_wrap=True)

    def summary(self) -> str:
        count = len(self.environments)
        where = next(iter(self.environments)) if count == 1 else f"{count} environments"
        notes = [f"{self.changed:,} new or changed"]
        if self.opaque:
            notes.append(f"{self.opaque:,} opaque")
        if self.repeated:
            notes.append(f"{plural(self.repeated, 'repeated key')} skipped")
        if self.bad_lines:
            notes.append(plural(self.bad_lines, *self.units))
        if self.bad_lines > _MAX_REPORTED:
            notes.append(f"the first {_MAX_REPORTED} shown")
        return f"{self.path}: {output.entries(self.entries)} into {where} ({', '.join(notes)})"

    def as_json(self) -> dict[str, Any]:
        counts = ("entries", "changed", "opaque", "repeated", "bad_lines", "errors")
        return {
            "file": str(self.path),
            "environments": list(map(output.environment_json, self.environments)),
            **{name: getattr(self, name) for name in counts},
        }
