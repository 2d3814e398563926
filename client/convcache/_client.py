"""The client that jobs use."""

import os
import socket
import weakref
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial

from convcache._arguments import Results, check_env_and_limit, problem_list, record_items
from convcache._controls import Controls
from convcache._core import checks, limits
from convcache._core.answer import Answer, is_provisional
from convcache._core.checks import InvalidInputError
from convcache._core.environment import DEFAULT_NAMESPACE, Environment
from convcache._core.problem import Problem
from convcache._core.suggestion import Suggestion
from convcache._memory import Memory, MemoryKey
from convcache._stats import Counters, Stats
from convcache._transport.credentials import Credentials, PathArgument
from convcache._transport.fail_open import FailOpen
from convcache._transport.rpc_client import DEFAULT_ADDRESS, WRITE_BATCH, RpcClient, refusals
from convcache._tuning.batch import Tune, TuningBatch
from convcache._tuning.local import LocalEntries
from convcache._tuning.progress import progress_bar
from convcache.v1 import service_pb2 as rpc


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
    """Makes a client, which connects at its first call.

    Args:
        address: HOST:PORT, or those of several replicas, in a list or with commas between.
            Defaults to $CONVCACHE_SERVER, then 127.0.0.1:7411.
        namespace: Defaults to $CONVCACHE_NAMESPACE, then "default".
        token: For a server with `--auth token`. Defaults to $CONVCACHE_TOKEN.
        source: Who is measuring; each source has one vote on a candidate's time. Defaults to
            $CONVCACHE_SOURCE, then the host name.
        timeout: Seconds that one call to the server may take.
        strict: Raise `convcache.Error` when the server fails, instead of logging a warning and
            carrying on with misses.
        compression: "gzip" or "deflate", for what the client sends.
        tls: Use TLS, and trust the public authorities. Any of the next four implies it. Like
            those, it defaults to its name in capitals: $CONVCACHE_TLS.
        tls_ca: A PEM file of the authorities to trust instead.
        tls_cert: This client's PEM certificate, for mutual TLS.
        tls_key: Its PEM key.
        tls_server_name: The name in the server's certificate, if that is not its address.
        cleartext_token: Send the token without TLS even beyond loopback. Defaults to
            $CONVCACHE_CLEARTEXT_TOKEN.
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
    return Client(server, checks.text("source", source or default_source()), strict)


def default_source() -> str:
    return os.environ.get("CONVCACHE_SOURCE") or socket.gethostname()


class Client(Controls):
    """A thread-safe client. Make one with `connect`. Bad input always raises `ValueError`.

    Pickling gives a new client with the same settings.
    """

    def __init__(self, server: RpcClient, source: str, strict: bool) -> None:
        super().__init__(server, Memory())
        self._source = source
        self._counters = Counters()
        self._fail_open = FailOpen(server, self._counters, strict=strict)
        self._local = LocalEntries()
        weakref.finalize(self, self._fail_open.abandon)

    @property
    def stats(self) -> Stats:
        return self._counters.snapshot()

    def lookup(
        self, env: Environment, problem: Problem, *, max_workspace: int | None = None
    ) -> Answer | None:
        """The best algorithm whose workspace is at most `max_workspace` bytes, or None.

        The client remembers the answer, and gives it again until `refresh` or its own write.
        """
        memory_key = env, check_env_and_limit(env, max_workspace)
        if type(problem) is Problem and (
            answer := self._memory.peek(memory_key, problem.fingerprint)
        ):
            self._counters.add_hit()
            return answer
        return self._look_up(
            memory_key, [checks.instance("problem", problem, Problem).fingerprint]
        )[0]

    def lookup_many(
        self, env: Environment, problems: Iterable[Problem], *, max_workspace: int | None = None
    ) -> list[Answer | None]:
        """As `lookup`, for any number of problems at once. The answers are in the same order."""
        memory_key = env, check_env_and_limit(env, max_workspace)
        return self._look_up(
            memory_key, [problem.fingerprint for problem in problem_list(problems)]
        )

    def suggest(
        self, env: Environment, problem: Problem, *, max_workspace: int | None = None
    ) -> list[Suggestion]:
        """Guesses for an untuned problem, from similar ones. Take the first that applies.

        The list is empty if nothing is near. `max_workspace` is compared with an estimate, so ask
        your library for the real size. Each call asks the server, and nothing is stored.
        """
        limit = check_env_and_limit(env, max_workspace)
        checks.instance("problem", problem, Problem)
        return (
            self._fail_open.call_optional(partial(self._server.suggest, env, problem, limit)) or []
        )

    def get_or_tune(
        self,
        env: Environment,
        problem: Problem,
        tune: Tune,
        *,
        max_workspace: int | None = None,
        retune: bool = False,
    ) -> Answer | None:
        """As `lookup`, but if the problem wants tuning, one worker of the fleet calls `tune`.

        `tune(problem)` returns measurements. The others wait, and all get what the server then
        serves. With no server, this process tunes. `retune` tunes here whatever the cache holds.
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
        """As `get_or_tune`. Workers that start together split the problems between them.

        `progress` draws a bar on standard error.
        """
        limit, problems = check_env_and_limit(env, max_workspace), problem_list(problems)
        if not callable(tune):
            raise InvalidInputError("tune must be a function of one problem")
        pending = {problem.fingerprint: problem for problem in problems}
        answers: dict[bytes, Answer | None] = {}
        for key, answer in self._memory.recall((env, limit), () if retune else pending).items():
            if not is_provisional(answer):
                answers[key] = answer
                del pending[key]
        self._counters.add(hits=len(answers))

        if pending:
            with progress_bar("tuning", len(pending), shown=progress) as advance:
                tuning = TuningBatch(
                    fail_open=self._fail_open,
                    memory=self._memory,
                    local=self._local,
                    counters=self._counters,
                    source=self._source,
                    environment=env,
                    limit=limit,
                    tune=tune,
                    pending=pending,
                    on_answer=advance,
                )
                answers |= tuning.retune() if retune else tuning.share()
        return [answers[problem.fingerprint] for problem in problems]

    def record(
        self,
        env: Environment,
        problem: Problem,
        results: Results,
        *,
        max_workspace: int | None = None,
    ) -> bool:
        """Stores measurements, or one bare `AlgorithmConfigProto`. True once it is committed.

        `max_workspace` is the limit that the problem was tuned under, if any. If the server is
        away, the results are held, and sent when it is back.
        """
        return self.record_many(env, [(problem, results)], max_workspace=max_workspace)

    def record_many(
        self,
        env: Environment,
        pairs: Iterable[tuple[Problem, Results]],
        *,
        max_workspace: int | None = None,
    ) -> bool:
        """As `record`, for any number of (problem, results). True once all are committed.

        A bad pair raises `ValueError`, but only after the others were sent.
        """
        limit = check_env_and_limit(env, max_workspace)
        items, invalid = record_items(pairs)
        for key, item in items:
            self._local.add_failures((env, key), item.measurements)
        committed, refused = True, []
        with self._changing(env, [key for key, _ in items]):
            for batch in limits.batches(
                (x for _, x in items), rpc.RecordItem.ByteSize, WRITE_BATCH
            ):
                request = self._server.request(
                    rpc.RecordRequest, env, source=self._source, max_workspace=limit, items=batch
                )
                if response := self._fail_open.write(request):
                    refused += refusals(response.results)
                else:
                    committed = False
        self._counters.add(errors=len(refused))
        for refusal in refused:
            self._fail_open.refused(refusal)
        if invalid:
            raise invalid
        return committed and not refused

    def refresh(self) -> None:
        """Forgets every remembered answer, so that look-ups ask the server again."""
        self._memory.clear()
        self._local.clear()

    def close(self) -> None:
        """Makes a last try at sending any held results. An exit does so too."""
        self._fail_open.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        server = self._server
        twin = partial(
            connect,
            namespace=server.namespace,
            source=self._source,
            timeout=server.timeout,
            strict=self._fail_open.strict,
            compression=server.compression,
            **asdict(server.credentials),
        )
        return twin, (server.address,)

    def _look_up(self, memory_key: MemoryKey, keys: list[bytes]) -> list[Answer | None]:
        known = self._memory.recall(memory_key, keys)
        missing = dict.fromkeys(keys)
        for key in known:
            del missing[key]
        answers = self._fetch(memory_key, list(missing)) if missing else {}
        answers |= known
        self._counters.add(hits=len(answers))
        return list(map(answers.get, keys))

    def _fetch(self, memory_key: MemoryKey, keys: list[bytes]) -> dict[bytes, Answer]:
        environment, limit = memory_key
        with self._memory.fetching(memory_key) as keep:
            call = partial(self._server.answers, environment, keys, limit)
            answers = self._fail_open.call(call, problems=len(keys)) or []
            found = keep({k: answer for k, answer in zip(keys, answers, strict=False) if answer})
        if misses := len(answers) - len(found):
            self._counters.add(misses=misses)
        return found
