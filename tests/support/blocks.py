"""Every path on which a job can come by an algorithm, and a whole incident, for any library.

Each path runs a job, has its algorithm blocked everywhere, and runs a job on the same path again.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

from convcache import Measurement, Problem
from support.faults import FaultyRelay
from support.samples import eventually


@dataclass
class Subject:
    """How the tests drive one library."""

    library: str
    search: str
    """A statement that tunes the batch size `{}` if it must, runs it, and says what ran."""
    algorithm_in: object
    """Returns the algorithm in what that statement said."""
    own_guess: str = ""
    """The same for a job that never searches."""
    restriction: dict = field(default_factory=dict)
    """Variables that give the job an environment of its own."""


class Paths:
    def __init__(self, subject, start, cli, cache, server):
        self.subject, self.start, self.cli = subject, start, cli
        self.cache, self.server = cache, server

    def job(self, *statements, **options):
        return self.start(*statements, **options).finish()

    def ran(self, statement=None, **options):
        self.done = self.job((statement or self.subject.search).format(8), **options)
        return self.subject.algorithm_in(*self.done.said)

    def block(self, algorithm):
        self.cli("block", "--everywhere", "--library", self.subject.library, "--name", algorithm)
        return algorithm

    def hit(self):
        return self.block(self.ran()), self.ran()

    def search_in_a_new_environment(self):
        return self.block(self.ran()), self.ran(CONVCACHE_NAMESPACE="new")

    def search_of_an_entry_with_nothing_left(self):
        first, [environment] = self.ran(), self.cache.environments()
        [entry] = (each for each in self.cache.entries(environment) if each.problem.kind)
        winner, problem = entry.candidates[0], Problem(entry.problem)
        alone = Measurement(winner.algorithm, name=winner.name, seconds=1e-6, workspace=0)
        self.cache.forget(environment, [problem])
        self.cache.record(environment, problem, [alone])
        blocked, second = self.block(first), self.ran()
        assert "1 search" in self.done.summary
        return blocked, second

    def own_guess(self):
        return self.block(self.ran(self.subject.own_guess)), self.ran(self.subject.own_guess)

    def suggestion(self):
        self.job(self.subject.search.format(9))
        blocked = self.block(self.ran(options=["--suggest"]))
        assert "1 guess" in self.done.summary
        return blocked, self.ran(options=["--suggest"])

    def later_process(self, statement=None, **options):
        """Both processes run under one `run`, as when torchrun restarts its workers."""
        step, twice = (statement or self.subject.search).format(8), '"$@" && "$@"'
        running = self.start(step, "wait()", under=["sh", "-c", twice, "sh"], **options)
        blocked = self.block(self.subject.algorithm_in(*running.until_it_waits()))
        eventually(lambda: "was just blocked" in running.stderr)
        running.resume()
        return blocked, self.subject.algorithm_in(*running.finish().said[:-1])

    def own_guess_of_a_later_process(self):
        """The first process already avoids one block, so it does not run the plain guess."""
        self.block(self.ran(self.subject.own_guess))
        return self.later_process(self.subject.own_guess)

    def suggestion_to_a_later_process(self):
        self.job(self.subject.search.format(9))
        return self.later_process(options=["--suggest"])

    def restricted(self):
        restriction = self.subject.restriction
        return self.block(self.ran(**restriction)), self.ran(**restriction)

    def frozen(self):
        first = self.ran()
        self.cache.freeze("frozen")
        blocked, second = self.block(first), self.ran(CONVCACHE_NAMESPACE="frozen")
        assert "overrides" in self.done.stderr
        return blocked, second

    def outage(self):
        with FaultyRelay(self.server.address) as relay:
            blocked = self.block(self.ran(CONVCACHE_SERVER=relay.address))
            self.job(command=["true"], CONVCACHE_SERVER=relay.address)
            relay.fault = "away"
            return blocked, self.ran(CONVCACHE_SERVER=relay.address)

    def snapshot(self):
        blocked = self.block(self.ran())
        self.cli("export", "--output", "image.jsonl")
        return blocked, self.ran(options=["--snapshot", "image.jsonl"])

    def files_alone(self):
        return self.block(self.ran()), self.ran(options=["--no-preload"])

    def system_database(self):
        """Debian's MIOpen reads none, so this shows the line that it gets in front of one."""
        first = self.ran()
        self.cli("export", "--format", "miopen", "--output", "system")
        [found] = Path("system").glob("*.ufdb.txt")
        found.rename("system/gfx90a68.HIP.fdb.txt")
        there = {"CONVCACHE_NAMESPACE": "new", "MIOPEN_SYSTEM_DB_PATH": "system"}
        blocked, second = self.block(first), self.ran(**there)
        assert self.done.said[0][0] == "hit"
        return blocked, second


PATHS = {
    "hit": "cudnn miopen xla",
    "search_in_a_new_environment": "cudnn miopen xla",
    "search_of_an_entry_with_nothing_left": "cudnn miopen",
    "own_guess": "cudnn miopen",
    "suggestion": "cudnn miopen",
    "later_process": "cudnn miopen xla",
    "own_guess_of_a_later_process": "cudnn miopen",
    "suggestion_to_a_later_process": "cudnn miopen",
    "restricted": "cudnn miopen",
    "frozen": "cudnn miopen xla",
    "outage": "cudnn miopen xla",
    "snapshot": "cudnn miopen xla",
    "files_alone": "miopen xla",
    "system_database": "miopen",
}


def paths_of(library):
    return [path for path, libraries in PATHS.items() if library in libraries.split()]


def play_the_incident(paths, work, times_launched):
    """`work` runs an idle worker. `times_launched` reads the stand-in's log, and clears it."""
    subject, start, cli, cache = paths.subject, paths.start, paths.cli, paths.cache
    step = subject.search.format(8)

    def launch(name, namespace):
        return start(step, "wait()", step, options=["--job", name], CONVCACHE_NAMESPACE=namespace)

    def state(namespace):
        listed = json.loads(cli("jobs", "--json", namespace=namespace).stdout)
        return [each["run"]["state"] for each in listed if each["name"] in namespaces]

    bad = paths.ran()
    cache.freeze("frozen")
    namespaces = {"live-job": cache.namespace, "frozen-job": "frozen"}
    jobs = [launch(*each) for each in namespaces.items()]
    assert [subject.algorithm_in(*each.until_it_waits()) for each in jobs] == [bad] * 2
    assert times_launched(bad)

    [environment] = cache.environments()
    [problem] = (Problem(each.problem) for each in cache.entries(environment) if each.problem.kind)
    served = json.loads(cli("list", "--json", "--algorithm", bad).stdout)[0]["algorithm"]
    cli("record", str(problem), "--name", served, "--failed", "--source", "witness")
    eventually(lambda: "reported to give a wrong result" in jobs[0].stderr)

    block = "block", "--everywhere", "--library", subject.library, "--name", bad, "--json"

    def affected():
        found = json.loads(cli(*block, "--dry-run").stdout)
        return found["frozen_copies"], {x["name"] for x in found["jobs"]} & namespaces.keys()

    eventually(lambda: affected() == ({"frozen": 1}, namespaces.keys()))
    cli(*block, "--reason", "NaN in layer 3")
    for job, namespace in zip(jobs, namespaces.values(), strict=True):
        eventually(lambda job=job: "was just blocked (NaN in layer 3)" in job.stderr)
        eventually(lambda namespace=namespace: state(namespace) == ["needs a restart"])
        job.resume()
        assert subject.algorithm_in(*job.finish().said) == bad  # It never changes by itself.

    times_launched(bad)
    for job in [launch(*each) for each in namespaces.items()]:
        job.finish()

    # Only one release of the library is at hand, so what it has stored becomes the older one's.
    old = cli("export", "--output", "-").stdout.replace(f'"{environment.version}"', '"1_0_old"')
    Path("old.jsonl").write_text(old)
    cache.forget(environment)
    cli("import", "old.jsonl")
    cli("wanted", "--like-version", "1_0_old", "--version", environment.version, "--queue")
    work()
    cache.freeze("upgraded")
    paths.ran(CONVCACHE_NAMESPACE="upgraded")
    assert "1 hit, 0 searches" in paths.done.summary
    assert times_launched(bad) == 0
