"""The SDK's client: `connect` and `Client`."""

import os
import socket
from collections.abc import Iterable
from functools import partial

from convcache._arguments import Results, check_env_and_limit, problem_list, record_items
from convcache._core import checks, limits
from convcache._core.answer import Answer
from convcache._core.checks import InvalidInputError
from convcache._core.environment import DEFAULT_NAMESPACE, Environment
from convcache._core.problem import Problem
from convcache._core.suggestion import Suggestion, suggestion_from_proto
from convcache._errors import Error, refusals
from convcache._operations import Operations
from convcache._session import Session
from convcache._stats import Stats
from convcache._transport.credentials import Credentials, PathArgument
from convcache._transport.rpc_client import RpcClient
from convcache._tuning.batch import Tune, TuningBatch
from convcache._tuning.wanted import Worker
from convcache.v1 import service_pb2 as rpc

DEFAULT_ADDRESS = "127.0.0.1:7411"


def connect(
    address: str | list[str] | tuple[str, ...] | None = None,
    *,
    namespace: str | None = None,
    token: str | None = None,
    source: str | None = None,
    timeout: float = 5.0,
    strict: bool = False,
    compression: str | None = None,
    tls: bool | None = None,
    tls_ca: PathArgument | None = None,
    tls_cert: PathArgument | None = None,
    tls_key: PathArgument | None = None,
    tls_server_name: str | None = None,
    cleartext_token: bool | None = None,
) -> "Client":
    """Returns a client. It opens its connection at the first call, not here.

    Args:
        address: HOST:PORT, or those of several replicas, as a list or separated by commas, or
            "local" for this user's cache on this host. Defaults to $CONVCACHE_SERVER, then
            127.0.0.1:7411.
        namespace: The set of entries to use. Defaults to $CONVCACHE_NAMESPACE, then "default".
        token: The token for a server with `--auth token`. Defaults to $CONVCACHE_TOKEN.
        source: The name under which measurements are stored. Each source has one vote on a
            candidate's time. Defaults to $CONVCACHE_SOURCE, then the host name.
        timeout: The deadline of one call to the server, in seconds. A call that times out is
            repeated once, if another replica answers.
        strict: Raise `Error` when the server fails. By default the client logs a warning, and
            treats look-ups as misses.
        compression: "gzip" or "deflate", to compress requests.
        tls: Use TLS with the public certificate authorities. Any of the next four arguments turns
            it on too. Each of the five defaults to a variable: $CONVCACHE_TLS, $CONVCACHE_TLS_CA
            and so on. False overrides those variables.
        tls_ca: A PEM file of certificate authorities to trust instead.
        tls_cert: This client's PEM certificate file, for mutual TLS.
        tls_key: The PEM key file of that certificate.
        tls_server_name: The name in the server's certificate, if it differs from the address.
        cleartext_token: Allow the token to be sent without TLS to a host other than loopback.
            Defaults to $CONVCACHE_CLEARTEXT_TOKEN.

    Raises:
        ValueError: An argument is invalid, or `tls=False` contradicts another argument.
    """
    if checks.duration("timeout", timeout) == 0:
        raise InvalidInputError("timeout must be above 0")
    if isinstance(address, list | tuple):
        address = ",".join(checks.required_text("address", each) for each in address) or ","
    credentials = Credentials.resolve(
        token=token,
        cleartext_token=cleartext_token,
        tls=tls,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_server_name=tls_server_name,
    )
    server = RpcClient(
        address or os.environ.get("CONVCACHE_SERVER") or DEFAULT_ADDRESS,
        namespace or os.environ.get("CONVCACHE_NAMESPACE") or DEFAULT_NAMESPACE,
        timeout,
        credentials,
        compression,
    )
    return Client(Session(server, checks.text("source", source or default_source()), strict=strict))


def default_source() -> str:
    """Returns $CONVCACHE_SOURCE, or else the host name."""
    return os.environ.get("CONVCACHE_SOURCE") or socket.gethostname()


class Client(Operations):
    """A thread-safe client of one namespace. Make one with `connect`.

    The methods that jobs call (`lookup`, `suggest`, `get_or_tune`, `record` and their `_many`
    forms) fail open: when the server fails they log a warning and carry on, unless the client is
    strict. All other methods raise `Error`. An invalid argument always raises `ValueError`.

    Unpickling a client creates a new one with the same settings. A token from
    $CONVCACHE_TOKEN is not pickled: the new client reads that variable again.
    """

    @property
    def stats(self) -> Stats:
        """This client's counts of hits, misses and errors so far."""
        return self._session.counters.snapshot()

    def lookup(
        self, env: Environment, problem: Problem, *, max_workspace: int | None = None
    ) -> Answer | None:
        """Returns the best algorithm for a problem, or None on a miss.

        The client keeps each answer in memory, and returns it again until `refresh` is called or
        this client writes to the entry.

        Args:
            env: The device and library that the problem runs on.
            problem: The convolution.
            max_workspace: Consider only algorithms known to need at most this many bytes.

        Raises:
            Error: The server failed, and the client is strict.
        """
        session, limit = self._session, check_env_and_limit(env, max_workspace)
        if type(problem) is Problem and (
            answer := session.memory.peek((env, limit), problem.fingerprint)
        ):
            session.counters.add_hit()
            return answer
        checks.instance("problem", problem, Problem)
        return session.look_up(env, [problem], limit, want_misses=True)[0]

    def lookup_many(
        self, env: Environment, problems: Iterable[Problem], *, max_workspace: int | None = None
    ) -> list[Answer | None]:
        """Returns one answer or None for each of `problems`, in order, fetched in batches.

        The other arguments and the errors are those of `lookup`.
        """
        limit = check_env_and_limit(env, max_workspace)
        return self._session.look_up(env, problem_list(problems), limit, want_misses=True)

    def suggest(
        self, env: Environment, problem: Problem, *, max_workspace: int | None = None
    ) -> list[Suggestion]:
        """Returns guesses for an untuned problem, best first, based on similar tuned problems.

        Use the first that your library accepts. The list is empty if no tuned problem is similar.
        Every call goes to the server, and stores nothing.

        Args:
            env: The device and library. Other versions of the library are searched too.
            problem: The convolution.
            max_workspace: Leave out guesses whose estimated workspace exceeds this many bytes. The
                estimate can be too low, so ask your library for the real size.

        Raises:
            Error: The server failed, and the client is strict.
        """
        limit = check_env_and_limit(env, max_workspace)
        asked = [checks.instance("problem", problem, Problem).to_proto()]

        def call() -> list[Suggestion]:
            response = self._server.call(
                rpc.SuggestRequest, env, problems=asked, max_workspace=limit
            )
            [result] = response.results
            if result.HasField("error"):
                raise Error(f"the convcache server refused the problem: {result.error.message}")
            return [suggestion_from_proto(each, problem) for each in result.suggestions]

        return self._session.fail_open.call_optional(call) or []

    def get_or_tune(
        self,
        env: Environment,
        problem: Problem,
        tune: Tune,
        *,
        max_workspace: int | None = None,
        retune: bool = False,
    ) -> Answer | None:
        """Returns the best algorithm for a problem, and tunes the problem first if it needs that.

        Of all the workers that need the problem, one gets a lease and calls `tune`. The others
        wait, and all return what the server then serves. If the server is down, this process tunes
        on its own.

        Args:
            env: The device and library that the problem runs on.
            problem: The convolution.
            tune: Called with the problem. Returns a `Measurement` for each algorithm that it tried,
                or one `AlgorithmConfigProto`, or None if nothing ran. Its exceptions reach the
                caller.
            max_workspace: Consider only algorithms known to need at most this many bytes.
            retune: Tune in this process and record the results, even on a hit.

        Returns:
            The answer, or None if tuning found no algorithm that works and fits.

        Raises:
            Error: The server failed, and the client is strict.
        """
        return self.get_or_tune_many(
            env, [problem], tune, max_workspace=max_workspace, retune=retune
        )[0]

    def get_or_tune_many(
        self,
        env: Environment,
        problems: Iterable[Problem],
        tune: Tune,
        *,
        max_workspace: int | None = None,
        retune: bool = False,
        progress: bool = False,
    ) -> list[Answer | None]:
        """Returns one answer or None for each of `problems`, in order, tuning those that need it.

        Workers that start together split the tuning between them. `progress` draws a bar on
        standard error. The other arguments and the errors are those of `get_or_tune`.
        """
        limit, problems = check_env_and_limit(env, max_workspace), problem_list(problems)
        how = TuningBatch.retune if retune else TuningBatch.share
        batch = TuningBatch(self._session, env, limit, _checked_tune(tune))
        answers = batch.run(problems, how, progress=progress)
        return [answers[problem.fingerprint] for problem in problems]

    def tune_wanted(
        self,
        env: Environment,
        tune: Tune,
        *,
        max_workspace: int | None = None,
        follow: bool = False,
    ) -> int:
        """Tunes what is `wanted` in an environment, and returns how many problems it tuned.

        Any number of workers share the list through leases, and any may be killed. Each gives at
        most one opinion on a problem for its source. It returns when nothing is left for it to do.

        Args:
            env: The device and library that `tune` runs on.
            tune: As in `get_or_tune`. It must time afresh. If it returns nothing, the problem is
                left to others.
            max_workspace: The workspace limit that `tune` keeps to, in bytes, if any.
            follow: Never return: wait for more, and outlast the server's outages.

        Raises:
            ForbiddenError: This client's source is blocked, or it may not write.
            Error: A call to the server failed.
        """
        limit = check_env_and_limit(env, max_workspace)
        worker = Worker(self._session, env, limit, _checked_tune(tune), bool(follow))
        self._session.fail_open.misses.flush()
        with self._session.changing(env):
            worker.run()
        return worker.tuned

    def record(
        self,
        env: Environment,
        problem: Problem,
        results: Results,
        *,
        max_workspace: int | None = None,
    ) -> bool:
        """Stores tuning results. Returns True if the server committed them.

        While the server is down, the results are queued in memory and sent when it returns.

        Args:
            env: The device and library that the problem ran on.
            problem: The convolution.
            results: A `Measurement` for each algorithm tried, or one `AlgorithmConfigProto`.
            max_workspace: The workspace limit that the tuning ran under, in bytes, if any.

        Raises:
            Error: The server failed or refused the write, and the client is strict.
        """
        return self.record_many(env, [(problem, results)], max_workspace=max_workspace)

    def record_many(
        self,
        env: Environment,
        pairs: Iterable[tuple[Problem, Results]],
        *,
        max_workspace: int | None = None,
    ) -> bool:
        """Stores many (problem, results) `pairs`. Returns True if the server committed them all.

        The other arguments and the errors are those of `record`. An invalid pair raises
        `ValueError` after the valid ones have been sent.
        """
        limit = check_env_and_limit(env, max_workspace)
        items, invalid = record_items(pairs)
        for key, item in items:
            self._session.local.add_failures((env, key), item.measurements)
        fields = {"source": self._session.source, "max_workspace": limit}
        committed, refused = True, []
        with self._session.changing(env, [key for key, _ in items]):
            for batch in limits.write_batches((item for _, item in items), rpc.RecordItem.ByteSize):
                request = self._server.request(rpc.RecordRequest, env, items=batch, **fields)
                if response := self._session.fail_open.write(request):
                    refused += refusals(response.results)
                else:
                    committed = False
        self._session.counters.add(errors=len(refused))
        for refusal in refused:
            self._session.fail_open.refused(refusal)
        if invalid:
            raise invalid
        return committed and not refused

    def refresh(self) -> None:
        """Clears the client's memory of answers, so that look-ups go to the server again."""
        self._session.memory.clear()
        self._session.local.clear()

    def close(self) -> None:
        """Tries once more to send queued results, then disconnects. It also runs at exit."""
        self._session.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        server = self._server
        reconnect = partial(
            connect,
            namespace=server.namespace,
            source=self._session.source,
            timeout=server.timeout,
            strict=self._session.fail_open.strict,
            compression=server.compression,
            **server.credentials.arguments(),
        )
        return reconnect, (server.address,)


def _checked_tune(tune: Tune) -> Tune:
    if not callable(tune):
        raise InvalidInputError("tune must be a function of one problem")
    return tune
