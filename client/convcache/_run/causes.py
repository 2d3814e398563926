"""Works out why problems were no hits, from what the cache has that is like them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

from convcache._core import limits
from convcache._core.answer import served_candidate
from convcache._core.environment import RESTRICTED, Environment, version_order
from convcache._core.fingerprint import fingerprint
from convcache._core.summary import summarize
from convcache._run.host_copy.mirror import Mirror
from convcache._run.ledger import Account, Ledger, Outcome
from convcache.v1 import cache_pb2 as pb

OTHER_BATCH, OTHER_SIZE = "stored for other batch sizes", "stored for other spatial sizes"

# Each costs a call to the server.
_SIBLINGS = 3
_MAX_CAUSE = 250
# For a word of a variant: what the entries that have it, and those that lack it, were stored with.
_SETTINGS = {
    "tf32": ("TF32 off", "TF32 on"),
    "_cxTF32": ("TF32 on", "TF32 off"),
    "deterministic": ("determinism on", "determinism off"),
    "benchmark_limit": ("another cudnn.benchmark_limit",) * 2,
    "alignment": ("another alignment of the tensors",) * 2,
    "strides": ("other strides",) * 2,
}


def cause_in(entry: pb.Entry, outcome: Outcome) -> str:
    """Returns why a problem's own entry did not serve a job, or "" if there was none."""
    if outcome is Outcome.FALLBACK:
        return "the stored algorithms do not work in this job"
    if served_candidate(entry):
        return "stored from searches with less workspace, or with fewer algorithms"
    if any(each.withheld == pb.WITHHELD_BLOCKED for each in entry.candidates):
        return "the stored algorithms are blocked"
    if entry.candidates:
        return "the stored algorithms have failed"
    return "earlier searches stored no algorithm" if entry.HasField("tuned_under") else ""


class Causes:
    """Explains the problems that had no entry. It may call the server, so no hook waits for it."""

    def __init__(self, mirror: Mirror, ledger: Ledger) -> None:
        self._mirror, self._ledger = mirror, ledger
        self._at_start = set(mirror.environments)

    def explain(self, accounts: Iterable[Account]) -> None:
        unexplained = defaultdict(list)
        for account in accounts:
            if account.outcome is not Outcome.HIT and not account.cause:
                unexplained[account.environment].append(account)
        for environment, its_accounts in unexplained.items():
            siblings = self._in_siblings(environment, its_accounts)
            for account in its_accounts:
                settings, sizes = self._in_same_layer(account)
                elsewhere = siblings.get(account.problem.fingerprint)
                cause = settings or elsewhere or sizes or self._in_an_outage()
                self._ledger.explain(account, cause[:_MAX_CAUSE])

    def _in_siblings(self, ours: Environment, accounts: Sequence[Account]) -> dict[bytes, str]:
        """Returns the cause for each problem that a similar environment has."""
        others = (x for x in self._at_start if x.library == ours.library and x != ours)
        keys, causes = {each.problem.fingerprint for each in accounts}, dict[bytes, str]()
        for other in sorted(others, key=lambda each: _remoteness(ours, each))[:_SIBLINGS]:
            cause = _difference(accounts[0].library, ours, other, ours not in self._at_start)
            for some in limits.batches(keys - causes.keys(), len, limits.FILTER_SHAPES):
                causes |= dict.fromkeys(self._mirror.served_among(other, some), cause)
        return causes

    def _in_same_layer(self, account: Account) -> tuple[str, str]:
        """Returns a cause from an entry with the same shapes, and one from an entry with others."""
        ours = account.problem.to_proto()
        entries = self._mirror.same_layer(account.environment, ours)
        stored = list(self._stored_before(account.environment, entries))
        same = (x for x in stored if x.input.dimensions == ours.input.dimensions)
        settings = min(filter(None, (_settings(ours, each) for each in same)), key=len, default="")
        alike = [x.input.dimensions for x in stored if x.input.dimensions != ours.input.dimensions]
        if any(each[1:] == ours.input.dimensions[1:] for each in alike):
            return settings, OTHER_BATCH
        return settings, OTHER_SIZE if alike else ""

    def _stored_before(
        self, environment: Environment, entries: Iterable[pb.Entry]
    ) -> Iterator[pb.Problem]:
        """Yields the problems that have an answer, unless this job has met them.

        A network has one layer at several sizes, and one that it has just tuned explains nothing.
        """
        met: Container[object] = self._ledger.accounts
        for entry in entries:
            if served_candidate(entry) and (environment, fingerprint(entry.problem)) not in met:
                yield entry.problem

    def _in_an_outage(self) -> str:
        is_outage = not (self._mirror.is_up_to_date or self._mirror.is_offline)
        return "the server is away, and this host's copy lacks these problems" if is_outage else ""


def _remoteness(ours: Environment, other: Environment) -> tuple[object, ...]:
    tags = len(ours.tags.items() ^ other.tags.items())
    distance = other.device != ours.device, (other.version != ours.version) + tags
    # Among equals, the newest version comes first.
    return *distance, [-part for part in version_order(other.version) if isinstance(part, int)]


def _difference(library: str, ours: Environment, other: Environment, is_new: bool) -> str:
    state = "is new here" if is_new else "is not fully tuned here"
    if ours.device != other.device:
        return f"{ours.device} {state}; {other.device} has these problems"
    if ours.version != other.version:
        old = other.version or "an imported system database"
        name = "XLA's cuDNN" if ours.library == "xla" else library
        return f"{name} {ours.version} {state}; {old} has these problems"
    if ours.tags.get(RESTRICTED) != other.tags.get(RESTRICTED):
        if RESTRICTED in ours.tags:
            return f"stored without this job's {ours.tags[RESTRICTED]}"
        return f"stored only with {other.tags[RESTRICTED]}"
    theirs, own = (
        " ".join(f"{key}={value}" for key, value in sorted(a.tags.items() - b.tags.items()))
        for a, b in ((other, ours), (ours, other))
    )
    return f"stored with {theirs or 'no such tag'}, and this job has {own or 'no such tag'}"


def _settings(ours: pb.Problem, stored: pb.Problem) -> str:
    """Says how a stored problem with the same shapes differs, if that is in a setting."""
    here, there = summarize(ours), summarize(stored)
    words, theirs = (set(each.variant.split()) for each in (ours, stored))
    differences = [f"the type {there.dtype}"] * (here.dtype != there.dtype)
    differences += [f"the layout {there.layout}"] * (here.layout != there.layout)
    # TF32 is a setting of one type alone.
    for word in sorted(words ^ theirs) if here.dtype == there.dtype else ():
        if names := _SETTINGS.get(word.partition("=")[0]):
            differences.append(names[word in words])
    return f"stored with {' and '.join(dict.fromkeys(differences))}" if differences else ""
