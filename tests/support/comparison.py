"""Runs a job alone and under `convcache run`, on a bad day drawn from a seed, and compares.

A library's own file draws the layers and the settings, and knows how to read what the job did.
"""

import json
import os
import random
import shutil
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field

from convcache import Problem
from convcache._core.answer import served_candidate
from convcache.v1 import cache_pb2 as pb
from support.faults import FaultyRelay, SmallDisk

# For a long run, give a range such as 100:400.
SEEDS = range(*map(int, os.environ.get("COMPARISON_SEEDS", "0:6").split(":")))
CACHES = "empty", "tuned", "pinned", "blocked", "cramped"
DISTURBANCES = None, None, None, "away", "silent", "slow", "full", "full at first", "killed"

# The start of each job. It forks its ranks, which pause after their first layer. `run_layer`
# returns the algorithms that ran, and must be defined before.
RANKS = """
def rank(name):
    begin_rank(name)
    for at, layer in enumerate(layers):
        try:
            say(name, at, run_layer(layer))
        except RuntimeError as error:
            say(name, at, None), os.write(2, f"layer {at}: {error}".encode())
        while not at and not os.path.exists(f"go-{host}"):
            open(f"paused-{name}", "w").close(), __import__("time").sleep(0.01)
children = [os.fork() or (rank(f"{host}.{n}"), os._exit(0)) for n in range(ranks)]
for child in children:
    assert os.waitpid(child, 0)[1] == 0
"""


@dataclass
class Day:
    """What is drawn for every library."""

    cache: str
    disturbance: str | None
    hosts: int
    ranks: int
    max_wait: int
    layers: list = field(default_factory=list)
    settings: dict = field(default_factory=dict)
    """The job's variables: its own settings, and the faults of its GPU."""
    is_reproducible: bool = False
    suggests: bool = False


def draw_layer(chance):
    """Returns a small convolution of any kind. Many of its sizes are 1."""
    while True:
        rank, groups = chance.choice([1, 2, 2, 2, 3]), chance.choice([1, 1, 2, 8])
        sizes, window, padding, stride, dilation = (
            chance.choices(values, k=rank)
            for values in ([1, 7, 12, 20], [1, 1, 2, 3, 3], [0, 1], [1, 1, 2], [1, 1, 1, 2])
        )
        spans = [d * (w - 1) + 1 for d, w in zip(dilation, window, strict=True)]
        is_transposed = chance.random() < 0.2
        if all(
            (size - 1) * step + span > 2 * pad if is_transposed else size + 2 * pad >= span
            for size, span, pad, step in zip(sizes, spans, padding, stride, strict=True)
        ):
            ins, outs = (groups * chance.choice([1, 1, 3, 8, 16]) for _ in range(2))
            return {
                "batch": chance.choice([1, 2, 32]),
                "ins": ins,
                "outs": outs,
                "groups": groups,
                "sizes": sizes,
                "window": window,
                "padding": padding,
                "stride": stride,
                "dilation": dilation,
                "transposed": is_transposed,
                "dtype": chance.choice(["f32", "f16", "bf16"]),
                "nhwc": chance.random() < 0.4,
            }


class Comparison:
    """A subclass gives `draw`, `script`, `clock`, `measured` and `check_conditions`."""

    tuning = None
    """The settings under which a job searches."""
    takes_guesses = can_agree = True
    cramped = None
    """Those of a host with little room for workspace."""

    def __init__(self, seed, *, start, command, variables, cache, server, folder):
        self._start, self._command, self._variables = start, command, variables
        self._cache, self._server, self.folder = cache, server, folder
        self.chance = chance = random.Random(seed)
        self.day = Day(
            cache=chance.choice(CACHES),
            disturbance=chance.choice(DISTURBANCES),
            hosts=chance.choice([1, 2]),
            ranks=chance.choice([1, 2, 3]),
            max_wait=chance.choice([120, 120, 0]),
            layers=[draw_layer(chance) for _ in range(4)],
        )
        self.draw()
        self.day.suggests = self.takes_guesses and seed % 3 == 1
        print(self.day)

    def check(self):
        day = self.day
        alone = self._alone()
        self._fill_the_cache()
        before = self._samples()
        ran, jobs = self._under_run(range(1, day.hosts + 1), day.disturbance)

        for at, by_rank in ran.items():
            assert len(by_rank) == day.hosts * day.ranks
            assert alone[at] is None or None not in by_rank.values(), "it works alone"
            if day.disturbance in (None, "slow") and self.can_agree and alone[at] is not None:
                # One host may have searched a layer for which another has already guessed.
                groups = {(name[0] * day.suggests, str(each)) for name, each in by_rank.items()}
                assert len(groups) == (day.hosts if day.suggests else 1), f"they differ: {by_rank}"

        if day.disturbance:  # What waits on the hosts must be right too.
            for host in jobs:
                self._start(command=["true"], **self._host(host)).finish()
        for (environment, problem, name, source), sample in self._samples().items():
            if before.get((environment, problem, name, source)) != sample:
                host = int(source.removeprefix("host-"))
                assert self.measured(host, jobs[host], name, sample), f"{name}: {sample}"
                self.check_conditions(environment, problem)

        if day.is_reproducible:
            first = ran if not day.disturbance else self._under_run([1], None)[0]
            self._under_run([8], None, self.tuning)
            again, _ = self._under_run([9], None)
            for at, by_rank in first.items():
                assert by_rank["1.0"] == again[at]["9.0"], "a reproducible job has changed"
                assert by_rank["1.0"] == alone[at] or day.cache in ("pinned", "blocked")

    def _job(self, host, ranks, settings):
        layers = self.day.layers
        if self.day.suggests and host == 7:  # It fills the cache with other batch sizes, mostly.
            layers = [x | {"batch": x["batch"] + bool(at)} for at, x in enumerate(layers)]
        given = f"layers, host, ranks = {layers}, {host}, {ranks}"
        return (given, self.script, RANKS), self.day.settings | settings | self.clock(host)

    def _host(self, host):
        folder = self.folder / f"host-{host}"
        return {"CONVCACHE_SOURCE": f"host-{host}", "CONVCACHE_FOLDER": folder} | self._address

    def _alone(self):
        (self.folder / "go-0").touch()
        statements, settings = self._job(0, 1, {})
        settings["HOME"] = self.folder / "alone"  # Or `run` would inherit what it has found.
        variables = self._variables | {name: str(value) for name, value in settings.items()}
        done = subprocess.run(
            self._command(*statements),
            env=variables,
            cwd=self.folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return {at: ran for _, at, ran in map(json.loads, done.stdout.splitlines())}

    def _fill_the_cache(self):
        state, cache = self.day.cache, self._cache
        if state != "empty":
            self._under_run([7], None, self.tuning | (self.cramped if state == "cramped" else {}))
        for environment in cache.environments():
            for entry in list(cache.entries(environment)):
                # XLA's opaque candidates have no name by which to pin or block them.
                named = [x for x in entry.candidates if x.name or x.HasField("algorithm")]
                if (served := served_candidate(entry)) not in named or not served.seconds:
                    continue
                chosen = self.chance.choice(named) if state == "pinned" else served
                selector = chosen.name or chosen.algorithm
                if state == "pinned":
                    cache.pin(environment, Problem(entry.problem), selector)
                elif state == "blocked" and self.chance.random() < 0.4:
                    cache.block(
                        environment, chosen.name or type(selector)(algo_id=selector.algo_id)
                    )

    def _under_run(self, hosts, disturbance, settings=None):
        """Returns what each rank ran for each layer, and each host's finished job."""
        day, ranks = self.day, 1 if min(hosts) >= 7 else self.day.ranks
        with ExitStack() as stack:
            relay = self.relay
            jobs, disks = {}, []
            for host in hosts:
                folder = self._host(host)["CONVCACHE_FOLDER"]
                if not folder.exists():
                    if disturbance in ("full", "full at first"):
                        disks.append(self.cleanup.enter_context(SmallDisk(folder)))
                    folder.mkdir(exist_ok=True)
                    for library in self.libraries:
                        shutil.copy(library, folder)
                (self.folder / f"go-{host}").unlink(missing_ok=True)
            for disk in disks if disturbance == "full at first" else ():
                disk.fill()
            for host in hosts:
                statements, variables = self._job(host, ranks, settings or {})
                options = ["--max-wait", str(day.max_wait)]
                options += ["--suggest"] * (day.suggests and host != 7)
                jobs[host] = self._start(
                    *statements, options=options, **variables | self._host(host)
                )
            for host, job in jobs.items():
                while len(list(self.folder.glob(f"paused-{host}.*"))) < ranks:
                    assert job.process.returncode is None, job.stderr
                    time.sleep(0.01)

            relay.fault = disturbance
            stack.callback(setattr, relay, "fault", None)
            for disk in disks:
                disk.fill()
                stack.callback(disk.free)
            for host in hosts:
                (self.folder / f"go-{host}").touch()
            if disturbance == "killed":
                time.sleep(self.chance.random() / 10)
                jobs[min(hosts)].process.kill()

            ran = defaultdict(dict)
            for job in jobs.values():
                lines, status = job.process.stdout.readlines(), job.process.wait()
                print(job.stderr[-3000:])
                assert status == 0 or disturbance == "killed"
                assert "a convolution runs without the cache" not in job.stderr
                for rank, at, algorithms in map(json.loads, lines):
                    ran[at][rank] = algorithms
            for path in self.folder.glob("paused-*"):
                path.unlink()
        assert len(ran) == len(day.layers)
        return ran, jobs

    def _samples(self):
        return {
            (environment, Problem(entry.problem), self.name_of(candidate), sample.source): sample
            for environment in self._cache.environments()
            for entry in self._cache.entries(environment)
            for candidate in entry.candidates
            for sample in candidate.samples
            if sample.seconds or sample.outcome == pb.OUTCOME_FAILED
        }

    def __enter__(self):
        self.cleanup = ExitStack()
        self.relay = self.cleanup.enter_context(FaultyRelay(self._server.address))
        self._address = {"CONVCACHE_SERVER": self.relay.address}
        self.libraries = list(
            (self.folder / self._variables["CONVCACHE_FOLDER"]).glob("libconvcache*")
        )
        return self

    def __exit__(self, *_):
        self.cleanup.close()
