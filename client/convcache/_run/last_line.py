"""The line that `run` prints when the job has ended."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from convcache._core.counts import look_ups
from convcache._core.summary import layer_and_input
from convcache._display.jobs import describe_counts, describe_seconds
from convcache._display.units import plural
from convcache._run.ledger import Ledger, Outcome
from convcache._run.library import Job, Library

# More than a network with fixed shapes has of one layer, even with a last, smaller batch.
_MANY_SIZES = 12


def last_line(job: Job, libraries: Sequence[Library]) -> str:
    """Says what each library that the job used has got from the cache, and what that was worth."""
    ledger = job.ledger
    counts = "; ".join(filter(None, (_counts_of(each.name, ledger) for each in libraries)))
    sentences = [
        describe_seconds(ledger.counts_of()),
        ", and ".join(_results(job)),
        _main_cause(ledger),
        _advice_to_suggest(job, libraries),
        *(each.remark() for each in libraries),
    ]
    rest = "".join(f" {each[0].upper()}{each[1:]}." for each in sentences if each)
    return f"{counts or 'no library was seen to use the cache'}.{rest}"


def _counts_of(library: str, ledger: Ledger) -> str:
    counts = ledger.counts_of(library)
    pulls = [count for (name, _), count in ledger.pulled.items() if name == library]
    # What a library finds in its own files does not show, so "0 hits" would be false.
    parts = [describe_counts(counts, shows_no_hits=not pulls)] if pulls or look_ups(counts) else []
    parts += [f"{plural(sum(pulls), 'entry', 'entries')} pulled"] * bool(pulls)
    return f"{library}: {', '.join(parts)}" if parts else ""


def _results(job: Job) -> Iterator[str]:
    mirror = job.mirror
    lost, kept = mirror.queue.lost, 0 if job.options.snapshot else mirror.queue.waiting()
    refused = mirror.session.counters.snapshot().lost - lost
    for text, count in (
        ("stored {}", mirror.stored),
        ("the server refused {}", refused),
        ("kept {} on this host" + " until the server is back" * (not mirror.is_offline), kept),
        ("lost {}", lost),
    ):
        if count:
            yield text.format(plural(count, "result"))


def _advice_to_suggest(job: Job, libraries: Sequence[Library]) -> str:
    """Tells of `--suggest`, if the job has searched one layer at many sizes."""
    if job.options.suggest is not None or job.options.require_hits or not job.is_preloaded:
        return ""
    able, sizes = {each.name for each in libraries if each.takes_guesses}, defaultdict(set)
    for account in job.ledger.accounts.values():
        if account.library in able and account.outcome is Outcome.SEARCH:
            layer, size = layer_and_input(account.problem.to_proto())
            sizes[layer].add(size)
    most = max(map(len, sizes.values()), default=0)
    advice = (
        f"it searched one layer at {most:,} sizes; with --suggest, most new sizes need no search"
    )
    return advice if most >= _MANY_SIZES else ""


def _main_cause(ledger: Ledger) -> str:
    """Returns the commonest cause of the searches or, with none, of the misses, if it is known."""
    accounts = [each for each in ledger.accounts.values() if each.outcome is not Outcome.HIT]
    searched = [each for each in accounts if each.outcome is Outcome.SEARCH]
    causes = [each.cause for each in searched or accounts]
    cause = max(dict.fromkeys(causes), key=lambda x: (causes.count(x), bool(x)), default="")
    return cause and f"main cause: {cause}"
