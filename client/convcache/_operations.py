"""The part of the client for operators: inspecting the cache, and its controls."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import cast

from google.protobuf.message import Message

from convcache._arguments import check_env_and_limit, entry_filter, problem_list, selector
from convcache._core import checks, limits
from convcache._core.answer import Answer, answer_in
from convcache._core.checks import InvalidInputError
from convcache._core.environment import (
    Environment,
    environment_from_proto,
    environment_order,
    environment_to_proto,
)
from convcache._core.problem import Problem
from convcache._core.sources import Source
from convcache._core.withholding import check_numbered
from convcache._session import Session
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc


@dataclass(frozen=True)
class Explanation:
    """What the server serves for one problem, or why it serves nothing."""

    answer: Answer | None
    """The served candidate, or None on a miss."""
    miss: str | None
    """None on a hit. Else "unknown_environment", "not_tuned", "nothing_fits" or "all_withheld"."""
    reason: str | None
    """The cause of a miss, for people to read. Its wording may change between releases."""
    wants_tuning: bool
    """Whether `get_or_tune` would tune the problem under this workspace limit."""
    entry: pb.Entry | None = field(repr=False, hash=False)
    """The stored `cache_pb2.Entry`, with every candidate and sample, or None if there is none."""


class Operations:
    """The methods of `Client` that never fail open."""

    def __init__(self, session: Session) -> None:
        self._session, self._server = session, session.server

    @property
    def address(self) -> str:
        """The server's HOST:PORT, or those of several replicas with commas between."""
        return self._server.address

    @property
    def namespace(self) -> str:
        """The namespace that this client reads and writes."""
        return self._server.namespace

    def explain(
        self, env: Environment, problem: Problem, *, max_workspace: int | None = None
    ) -> Explanation:
        """Returns what the server serves for a problem right now, or why it serves nothing.

        The arguments are those of `lookup`. Unlike `lookup`, it neither reads nor changes the
        client's memory. The server counts it as a look-up, and puts a miss on the wanted list.

        Raises:
            Error: The call to the server failed.
        """
        limit = check_env_and_limit(env, max_workspace)
        key = _key_of(problem)
        asked = {"problems": [problem.to_proto()], "max_workspace": limit}
        [result] = self._server.call(rpc.LookupRequest, env, **asked).results()
        entry = next(self.entries(env, fingerprint_prefix=key.hex()), None)
        if answer := answer_in(result):
            return Explanation(answer, None, None, result.wants_tuning, entry)
        # Imported here, since every job imports this module and few format a miss.
        from convcache._display.explanation import describe_miss, describe_nearest

        alike = [] if entry else self._session.bulk().with_shapes(env, problem.to_proto())
        reason = describe_miss(result.miss, env, entry or pb.Entry(), limit)
        reason += describe_nearest(problem.to_proto(), alike)
        miss = rpc.Miss.Name(result.miss).removeprefix("MISS_").lower()
        return Explanation(None, miss, reason, result.wants_tuning, entry)

    def environments(self) -> list[Environment]:
        """Returns the namespace's environments, sorted.

        Raises:
            Error: The call to the server failed.
        """
        return self._session.bulk().environments

    def entries(
        self,
        env: Environment,
        *,
        kind: str = "",
        dtype: str = "",
        algorithm: str = "",
        fingerprint_prefix: str = "",
        pinned: bool = False,
        source: str = "",
        job: str = "",
    ) -> Iterator[pb.Entry]:
        """Iterates over an environment's entries in order of fingerprint, fetching page by page.

        Each is a `cache_pb2.Entry`; `Problem(entry.problem)` is its problem. An entry must match
        every filter that is given.

        Args:
            env: The environment to list. An unknown one has no entries.
            kind: A kind of `Problem.convolution`, such as "forward", or "opaque".
            dtype: The input's type, such as "f16".
            algorithm: The candidate served under no workspace limit: its name, or its number with
                any of its knobs, as in "28" or "28{k2=4}".
            fingerprint_prefix: The start of the problem's fingerprint, in hexadecimal.
            pinned: List only the entries that have a pin.
            source: List only those with a sample from this source.
            job: List only those whose problems this job of `convcache run` has used.

        Raises:
            Error: A call to the server failed, during the iteration.
        """
        where = entry_filter(kind, dtype, algorithm, fingerprint_prefix, pinned, source)
        where.job = checks.text("job", job)
        pages = self._server.pages(
            self._server.request(rpc.ListEntriesRequest, _checked(env), filter=where)
        )
        return (entry for page in pages for entry in page.entries)

    def blocks(self, env: Environment) -> list[pb.Selector]:
        """Returns the blocks of `env`, each a `cache_pb2.Selector` that `unblock` accepts.

        Raises:
            Error: The call to the server failed.
        """
        return self._server.blocks(_checked(env))

    def namespaces(self) -> list[rpc.NamespaceInfo]:
        """Returns the `name`, `entries` and `frozen` of each namespace that the token covers.

        Raises:
            Error: The call to the server failed.
        """
        return self._session.bulk().namespaces()

    def namespace_stats(self) -> rpc.GetStatsResponse:
        """Returns the server's counts of entries, look-ups and time saved, by environment.

        They cover every client of the namespace, where `stats` covers this one.

        Raises:
            Error: The call to the server failed.
        """
        pages = list(self._server.pages(rpc.GetStatsRequest(namespace=self.namespace)))
        rows = [row for page in pages for row in page.environments]
        rows.sort(key=lambda row: environment_order(environment_from_proto(row.environment)))
        first = pages[0]
        return rpc.GetStatsResponse(
            environments=rows,
            unknown_environment_misses=first.unknown_environment_misses,
            elsewhere=first.elsewhere,
            last_week=first.last_week,
        )

    def diff(
        self,
        before: Environment | None = None,
        after: Environment | None = None,
        *,
        to_namespace: str | None = None,
        only_changed_winners: bool = False,
        limit: int | None = None,
    ) -> rpc.DiffResponse:
        """Compares what two environments, or two namespaces, serve under no workspace limit.

        Args:
            before: An environment of this namespace. An unknown one counts as empty. With None,
                every environment is compared with the same one in `to_namespace`.
            after: The environment to compare it with. Defaults to `before`.
            to_namespace: The namespace that holds `after`. Defaults to this client's.
            only_changed_winners: List only the problems whose winner changed. By default it also
                lists changed times, workspaces and pins, and problems that only one side has.
            limit: The maximum number of differences to return. The counts still cover all.

        Returns:
            A `service_pb2.DiffResponse`, with the counts and the `differences`, worst first.

        Raises:
            ValueError: Both sides are the same, or `after` is given without `before`.
            Error: A call to the server failed.
        """
        if before is not None or after is not None:
            checks.instance("before", before, Environment)
            after = before if after is None else checks.instance("after", after, Environment)
        if to_namespace is None:
            to_namespace = self.namespace
        if (after, checks.required_text("to_namespace", to_namespace)) == (before, self.namespace):
            raise InvalidInputError("both sides are the same")
        if limit is not None:
            limit = checks.integer("limit", limit, minimum=1)
        request = rpc.DiffRequest(
            before=_diff_side(self.namespace, before),
            after=_diff_side(to_namespace, after),
            only_changed_winners=bool(only_changed_winners),
            every_change=True,
            page_size=min(limit or limits.PAGE_ITEMS, limits.PAGE_ITEMS),
        )
        merged: rpc.DiffResponse = self._server.send_long(request)  # The first page has the counts.
        while merged.next_page_token and (limit is None or len(merged.differences) < limit):
            request.page_token = merged.next_page_token
            page = self._server.send_long(request)
            merged.differences.extend(page.differences)
            merged.next_page_token = page.next_page_token
        merged.ClearField("next_page_token")
        if limit is not None:
            del merged.differences[limit:]
        return merged

    def pin(
        self, env: Environment, problem: Problem, algorithm: str | Message, *, reason: str = ""
    ) -> Answer | None:
        """Makes one candidate the answer to a problem, wherever it fits and is not withheld.

        Args:
            env: The environment of the entry.
            problem: The problem of the entry.
            algorithm: A candidate's name, an `AlgorithmProto` or a `Selector`. An `AlgorithmProto`
                that the entry lacks is added, and must have its `workspace_size`.
            reason: Why. It is shown wherever the pin is.

        Returns:
            What is now served under no limit. Its `pinned` is False if the pin is withheld.

        Raises:
            BadRequestError: Several candidates match, or none does and none can be added.
            Error: The call to the server failed.
        """
        with self._session.changing(_checked(env), [_key_of(problem)]):
            fields = {"problem": problem.to_proto(), "selector": selector(algorithm, reason)}
            return answer_in(self._server.call(rpc.PinRequest, env, **fields).result)

    def unpin(self, env: Environment, problem: Problem) -> bool:
        """Removes the pin of `problem` in `env`. Returns whether there was one.

        An algorithm that the pin added, and that nobody has recorded, is removed with it.

        Raises:
            Error: The call to the server failed.
        """
        with self._session.changing(_checked(env), [_key_of(problem)]):
            response = self._server.call(rpc.UnpinRequest, env, problem=problem.to_proto())
        return bool(response.was_pinned)

    def clear_reports(self, env: Environment, problem: Problem) -> int:
        """Takes back the reports of wrong results on `problem` in `env`. Returns how many.

        Raises:
            Error: The call to the server failed.
        """
        with self._session.changing(_checked(env), [_key_of(problem)]):
            response = self._server.call(rpc.ClearReportsRequest, env, problem=problem.to_proto())
        return int(response.candidates)

    def block(self, env: Environment, algorithm: str | Message, *, reason: str = "") -> int:
        """Stops an algorithm from being served in an environment, in present and future entries.

        Args:
            env: The environment to block it in.
            algorithm: A name, a `Selector`, or an `AlgorithmProto`, which matches by `algo_id` and
                by any knobs that it sets.
            reason: Why. It is shown wherever the block is.

        Returns:
            The number of entries that have the algorithm and now serve nothing.

        Raises:
            ValueError: The algorithm comes from an answer that has a name but no number.
            Error: The call to the server failed.
        """
        check_numbered(blocked := selector(algorithm, reason))
        return self._session.block(_checked(env), blocked).entries_with_no_alternative

    def unblock(self, env: Environment, algorithm: str | Message) -> bool:
        """Removes a block from `env`. Returns whether there was one.

        `algorithm` must be what was passed to `block`, or an item of `blocks`.

        Raises:
            Error: The call to the server failed.
        """
        return self._session.unblock(_checked(env), selector(algorithm))

    def forget(self, env: Environment, problems: Iterable[Problem] | None = None) -> int:
        """Deletes entries, pinned ones included, and returns how many. Blocks stay.

        Args:
            env: The environment to delete from.
            problems: The problems whose entries to delete. None deletes every entry.

        Raises:
            Error: A call to the server failed.
        """
        if problems is None:
            with self._session.changing(_checked(env)):
                return int(self._server.call_long(rpc.ForgetRequest, env, everything=True).entries)
        problems = problem_list(problems)
        batches = limits.write_batches(map(Problem.to_proto, problems), pb.Problem.ByteSize)
        with self._session.changing(_checked(env), [problem.fingerprint for problem in problems]):
            return sum(
                self._server.call(rpc.ForgetRequest, env, problems=b).entries for b in batches
            )

    def prune(
        self, unused_for: timedelta, *, env: Environment | None = None, dry_run: bool = False
    ) -> int:
        """Deletes unused entries, except pinned or reported ones, and returns how many.

        Args:
            unused_for: How long an entry must have gone without a look-up, a change or a pull by
                `convcache run`.
            env: The environment to prune. None prunes the whole namespace.
            dry_run: Count the entries, and delete nothing.

        Raises:
            Error: A call to the server failed.
        """
        seconds = checks.instance("unused_for", unused_for, timedelta).total_seconds()
        if seconds <= 0:
            raise InvalidInputError("unused_for must be above 0")
        envs = self.environments() if env is None else [_checked(env)]
        fields = {"unused_seconds": seconds, "dry_run": dry_run}
        return sum(
            self._server.call_long(rpc.PruneRequest, each, **fields).entries for each in envs
        )

    def freeze(self, name: str) -> int:
        """Copies this namespace into a new read-only one, `name`. Returns the number of entries.

        Raises:
            BadRequestError: This namespace is empty, or `name` exists.
            Error: The call to the server failed.
        """
        fields = {"name": checks.required_text("name", name), "request_id": uuid.uuid4().hex}
        return int(self._server.call_long(rpc.FreezeRequest, None, **fields).entries)

    def delete_namespace(self, name: str) -> int:
        """Deletes the namespace `name`, even if it is frozen. Returns how many entries it had.

        Raises:
            Error: The call to the server failed.
        """
        request = rpc.DeleteNamespaceRequest(namespace=checks.required_text("name", name))
        with self._session.changing(None) if name == self.namespace else nullcontext():
            return int(self._server.send_long(request).entries)

    def sources(self, env: Environment | None = None) -> list[Source]:
        """Returns who has recorded in `env`, or else in the namespace, the most suspect first.

        It reads every entry. Blocked sources are always listed.

        Raises:
            Error: A call to the server failed.
        """
        return self._session.bulk().sources(None if env is None else [_checked(env)])

    def forget_source(
        self, name: str, *, env: Environment | None = None, dry_run: bool = False
    ) -> rpc.Removal:
        """Removes a source's samples, and ranks again. What then has no answer wants tuning.

        Args:
            name: The source. What `convcache run` inherited on that host goes too.
            env: The environment to remove them from. None means the whole namespace.
            dry_run: Count, and remove nothing.

        Returns:
            A `service_pb2.Removal`: the `samples` and `entries`, and the `changed_answers` and
            `lost_answers` among those.

        Raises:
            Error: The call to the server failed.
        """
        fields = {"source": checks.required_text("name", name), "dry_run": bool(dry_run)}
        env = env if env is None else _checked(env)
        with nullcontext() if dry_run else self._session.changing(env):
            response = self._server.call_long(rpc.ForgetSourceRequest, env, **fields)
        return cast(rpc.Removal, response.removal)

    def block_source(self, name: str) -> rpc.Removal:
        """Forgets the source `name` in the whole namespace, and keeps it out until it is unblocked.

        The result and the errors are those of `forget_source`.
        """
        source = checks.required_text("name", name)
        with self._session.changing(None):
            response = self._server.call_long(rpc.BlockSourceRequest, None, source=source)
        return cast(rpc.Removal, response.removal)

    def unblock_source(self, name: str) -> bool:
        """Lets the source `name` record again. Returns whether it was blocked.

        Raises:
            Error: The call to the server failed.
        """
        source = checks.required_text("name", name)
        return bool(self._server.call(rpc.UnblockSourceRequest, None, source=source).was_blocked)

    def history(
        self, env: Environment | None = None, problem: Problem | None = None
    ) -> Iterator[rpc.Event]:
        """Iterates over who changed an answer or used a control, newest first.

        Each is a `service_pb2.Event`. With neither argument, it covers the whole namespace.

        Args:
            env: Only the events of this environment.
            problem: Only those of this problem, and the controls used on `env` as a whole.

        Raises:
            Error: A call to the server failed, during the iteration.
        """
        env = env if env is None else _checked(env)
        key = b"" if problem is None else _key_of(problem)
        return self._session.bulk().history(env, key.hex())

    def wanted(
        self, env: Environment, *, like_version: str | None = None, job: str = "", limit: int = 1000
    ) -> list[rpc.Wanted]:
        """Returns what jobs missed, the most asked first, and then what wants a second opinion.

        Each is a `service_pb2.Wanted`; `Problem(wanted.problem)` is its problem.

        Args:
            env: The environment, which need not have any entries.
            like_version: Return instead what this version of the library has timed and `env`
                lacks, the most used first. If that version has other tags, the nearest are taken.
            job: With `like_version`, return only the problems of this job of `convcache run`.
            limit: The maximum number to return. The server returns at most 10,000.

        Raises:
            BadRequestError: The namespace has no such `like_version` of the environment, or two
                that are equally near.
            Error: The call to the server failed.
        """
        _checked(env)
        if like_version is not None:
            checks.text("like_version", like_version)
        limit = min(checks.integer("limit", limit, minimum=1), limits.WANTED_PROBLEMS)
        self._session.fail_open.misses.flush()
        return self._server.wanted(
            env, limit, like_version=like_version, job=checks.text("job", job)
        )

    def want(self, env: Environment, problems: Iterable[Problem] | Mapping[Problem, int]) -> None:
        """Adds `problems` to the wanted list, as if each had missed once, or as often as mapped.

        Raises:
            Error: A call to the server failed.
        """
        counts = problems if isinstance(problems, Mapping) else {}
        asks = [(p, checks.integer("asks", counts.get(p, 1), 1)) for p in problem_list(problems)]
        self._server.want(_checked(env), asks, durable=True)


def _checked(env: Environment) -> Environment:
    return checks.instance("env", env, Environment)


def _key_of(problem: Problem) -> bytes:
    return checks.instance("problem", problem, Problem).fingerprint


def _diff_side(namespace: str, env: Environment | None) -> rpc.DiffRequest.Side:
    described = environment_to_proto(env) if env else None
    return rpc.DiffRequest.Side(namespace=namespace, environment=described)
