"""Words for what jobs have got from the cache, shared by `run`, the commands and the pages."""

from collections.abc import Iterable

from convcache._core.counts import OUTCOMES, look_ups
from convcache._display.units import format_duration, plural
from convcache.v1.cache_pb2 import Counts, Run

_NOTHING = "-"
_STATES = {
    Run.STATE_RUNNING: "running",
    Run.STATE_NEEDS_RESTART: "needs a restart",
    Run.STATE_SUCCEEDED: "succeeded",
    Run.STATE_FAILED: "failed",
    Run.STATE_SILENT: "silent",
}


def describe_counts(counts: Counts, *, shows_no_hits: bool = True) -> str:
    """Returns the hits and the searches, and any other outcome that there was."""
    always = ("hits", "searches") if shows_no_hits else ("searches",)
    shown = (field for field in OUTCOMES if getattr(counts, field) or field in always)
    return ", ".join(plural(getattr(counts, field), OUTCOMES[field], field) for field in shown)


def outcomes_in(rows: Iterable[Counts]) -> list[str]:
    """Returns the fields that a table of these counts needs a column for."""
    counted = {"hits", "searches", *(field.name for row in rows for field, _ in row.ListFields())}
    return [each for each in OUTCOMES if each in counted]


def describe_seconds(counts: Counts) -> str:
    """Returns a clause on the time saved and spent, or "" if none is known."""
    spent = {"searching": counts.seconds_searching, "waiting": counts.seconds_waiting}
    costs = " and ".join(f"{format_duration(time)} {what}" for what, time in spent.items() if time)
    saved = f"saved {format_duration(counts.seconds_saved)}" if counts.seconds_saved else ""
    return ", and ".join(filter(None, (saved, costs and f"spent {costs}")))


def describe_state(run: Run) -> str:
    return _STATES.get(run.state, _NOTHING)


def describe_hosts(run: Run, shown: int = 3) -> str:
    more = run.host_count - len(names := run.hosts[:shown])
    return ", ".join(names) + f" and {more:,} more" * (more > 0)


def hit_rate(counts: Counts) -> str:
    return f"{counts.hits / asked:.1%}" if (asked := look_ups(counts)) else _NOTHING


def duration_or_nothing(seconds: float) -> str:
    return format_duration(seconds) if seconds > 0 else _NOTHING
