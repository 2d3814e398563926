"""Reads whole environments in few calls, however many environments there are."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from convcache._core import limits
from convcache._core.environment import (
    Environment,
    blocked_by,
    environment_from_proto,
    environment_order,
    environment_to_proto,
)
from convcache._core.sources import Source, summarize_sources
from convcache._core.summary import filter_for
from convcache._core.withholding import covering
from convcache._errors import Error
from convcache._transport.rpc_client import RpcClient
from convcache.v1 import cache_pb2 as pb
from convcache.v1 import service_pb2 as rpc

_JOBS_AT_ONCE = 50
_NUMBER = re.compile(r"\d+")


class Bulk:
    """One reading of a namespace. It fetches the environments and their blocks only once."""

    def __init__(self, server: RpcClient) -> None:
        self._server = server
        self._blocks: dict[Environment, list[pb.Selector]] = {}

    @property
    def environments(self) -> list[Environment]:
        return sorted(self._has_blocks, key=environment_order)

    @property
    def blocked_sources(self) -> list[str]:
        return self._listing.blocked_sources[:]

    @property
    def blocked_everywhere(self) -> list[pb.Selector]:
        return self._listing.blocked_everywhere[:]

    def environments_with_misses(self) -> list[Environment]:
        response = self._server.call_long(rpc.ListWantedRequest, None)
        return list(map(environment_from_proto, response.environments))

    def history(
        self, environment: Environment | None, prefix: str = "", **filters: object
    ) -> Iterator[rpc.Event]:
        """Yields the events of the problems whose fingerprints start with `prefix`."""
        request = self._server.request(
            rpc.ListHistoryRequest, environment, fingerprint_prefix=prefix, **filters
        )
        return (event for page in self._server.pages(request) for event in page.events)

    def jobs(self, within_seconds: float | None = None) -> Iterator[pb.Job]:
        """Yields the jobs, the one that was last heard from first."""
        request = self._server.request(rpc.ListJobsRequest, None, within_seconds=within_seconds)
        return (job for page in self._server.pages(request, _JOBS_AT_ONCE) for job in page.jobs)

    def job(self, name: str, problems: int | None) -> rpc.GetJobResponse:
        """Returns a job with so many of its slowest problems, or with all."""
        request = self._server.request(rpc.GetJobRequest, None, name=name)
        pages = self._server.pages(request, min(problems or limits.PAGE_ITEMS, limits.PAGE_ITEMS))
        found: rpc.GetJobResponse = next(pages)
        while len(found.problems) < (problems or math.inf) and (page := next(pages, None)):
            for each in page.problems:  # The job may have met another environment meanwhile.
                if (environment := page.environments[each.environment]) not in found.environments:
                    found.environments.append(environment)
                found.problems.add(
                    environment=found.environments[:].index(environment), use=each.use
                )
        del found.problems[problems or len(found.problems) :]
        return found

    def blocks(self, environment: Environment) -> list[pb.Selector]:
        if environment not in self._blocks:
            has_blocks = self._has_blocks.get(environment)
            self._blocks[environment] = self._server.blocks(environment) if has_blocks else []
        return self._blocks[environment]

    def obeyed_blocks(self, environment: Environment) -> list[pb.Selector]:
        """Returns an environment's own blocks, its twins', and those that hold everywhere."""
        inherited = (block for each in blocked_by(environment) for block in self.blocks(each))
        return [*inherited, *covering(self.blocked_everywhere, environment)]

    def entries(
        self, environments: Iterable[Environment], where: rpc.EntryFilter | None = None
    ) -> Iterator[tuple[Environment, pb.Entry]]:
        """Yields the entries of each environment in turn. Small environments share a call."""
        server, wanted, done = self._server, list(environments), 0
        while done < len(wanted):
            first, *others = wanted[done : done + 1 + limits.MORE_ENVIRONMENTS]
            described = map(environment_to_proto, others)
            fitting = next(limits.batches(described, pb.Environment.ByteSize), [])
            fields = {"filter": where, "more_environments": fitting}
            for page in server.pages(server.request(rpc.ListEntriesRequest, first, **fields)):
                yield from ((first, entry) for entry in page.entries)
            for other, listing in zip(others, page.more, strict=False):
                yield from ((other, entry) for entry in listing.entries)
            done += 1 + len(page.more)

    def sources(self, environments: Iterable[Environment] | None) -> list[Source]:
        """Returns who has recorded in some environments, or with None in all."""
        found = self.entries(self.environments if environments is None else environments)
        return summarize_sources((entry for _, entry in found), self.blocked_sources)

    def problems(self, environment: Environment, where: rpc.EntryFilter) -> Iterator[pb.Problem]:
        return (entry.problem for _, entry in self.entries([environment], where))

    def with_shapes(self, environment: Environment, problem: pb.Problem) -> list[pb.Problem]:
        """Returns the stored problems that have a convolution's shapes."""
        return list(self.problems(environment, filter_for(problem))) if problem.kind else []

    def namespaces(self, *, without_counts: bool = False) -> list[rpc.NamespaceInfo]:
        """Returns every namespace that the token covers, sorted."""
        pages = self._server.pages(rpc.ListNamespacesRequest(without_counts=without_counts))
        return sorted((each for page in pages for each in page.namespaces), key=lambda n: n.name)

    @cached_property
    def similar_namespace(self) -> str | None:
        """The namespace that this one is most likely a misspelling of, if any."""
        with suppress(Error):
            names = {n.name.lower(): n.name for n in self.namespaces(without_counts=True)}
            ours = self._server.namespace.lower()
            for match in difflib.get_close_matches(ours, names, n=1):
                # The next of a numbered series is no misspelling.
                if match == ours or _NUMBER.sub("0", match) != _NUMBER.sub("0", ours):
                    return names[match]
        return None

    def describe_empty(self) -> str:
        """Says that the namespace is empty, and names a similar one if there is one."""
        similar = self.similar_namespace
        advice = f". Did you mean {similar!r}?" if similar else ""
        return f"the namespace {self._server.namespace!r} is empty{advice}"

    @cached_property
    def _listing(self) -> rpc.ListEnvironmentsResponse:
        merged = rpc.ListEnvironmentsResponse()
        for page in self._server.pages(self._server.request(rpc.ListEnvironmentsRequest, None)):
            merged.MergeFrom(page)
        return merged

    @cached_property
    def _has_blocks(self) -> dict[Environment, bool]:
        listed = map(environment_from_proto, self._listing.environments)
        return dict(zip(listed, self._listing.has_blocks, strict=True))
