"""Times jobs under `convcache run`, and then servers on SQLite and PostgreSQL against Redis."""

import argparse
import gc
import os
import platform
import shutil
import sqlite3
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import version
from pathlib import Path

from convcache._processor import processor_name
from servers import Postgres, convcache_server, find_postgres, redis_server
from speed import crowds, data, fleet, growth, imports, jobs, lookups
from speed.sides import Ours, Redis

_PARTS = ("jobs", "module", "lookups", "cold", "fleet", "growth", "load")
_AMD_FILE = Path(__file__).parents[3] / "shared" / "data" / "miopen" / data.NAME


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--find-db", type=Path, help=f"AMD's {data.NAME}. Without it, keys are made up")
    add("--keys", type=int, help="make up so many keys, even where AMD's file is at hand")
    add("--only", nargs="*", choices=_PARTS, default=_PARTS, help="the parts to time")
    add("--rounds", type=int, default=60)
    add("--workers", type=int, default=2000, help="of the fleet")
    add("--clients", type=int, default=64, help="of the mixed load")
    add("--seconds", type=float, default=60, help="of the mixed load")
    return parser.parse_args()


def choose_file(options: argparse.Namespace, folder: Path) -> Path:
    if options.find_db or (_AMD_FILE.exists() and not options.keys):
        print(f"Data: {data.NAME}")
        return Path(shutil.copy(options.find_db or _AMD_FILE, folder / data.NAME))
    print("Data: made up")
    return data.generate(folder, options.keys or 193_590)


def run(options: argparse.Namespace, folder: Path, stack: ExitStack) -> None:
    path = choose_file(options, folder)
    if "jobs" in options.only:
        jobs.run(path, folder / "jobs", options.rounds)
    if options.only == ["jobs"]:
        return
    new_url: dict[str, Callable[[], str]] = {"SQLite": lambda: f"sqlite:///{folder}/{uuid.uuid4()}"}
    if programs := find_postgres():
        new_url["PostgreSQL"] = stack.enter_context(closing(Postgres(programs))).new_database
    else:
        print("PostgreSQL is not installed, so it is left out")
    urls = {name: new() for name, new in new_url.items()}
    servers = {name: stack.enter_context(convcache_server(url)) for name, url in urls.items()}
    imports.load_file(servers, path)

    problems = data.problems_in(path)
    ours = {name: Ours(server.address, urls[name]) for name, server in servers.items()}
    redis_address = stack.enter_context(redis_server()).address
    redis = Redis(redis_address)
    redis.fill(ours["SQLite"], problems)
    # Otherwise whichever side triggers a collection would pay to walk all the problems.
    gc.freeze()

    if "module" in options.only:
        imports.load_module(options.rounds // 3 + 1)
    if "lookups" in options.only:
        lookups.remembered(ours["SQLite"], redis, problems, options.rounds)
        for side in ours.values():
            side.warm_server(problems)
        for first in (False, True):
            lookups.remote(ours, redis, problems, options.rounds, first=first)
    if "cold" in options.only:
        addresses = {name: server.address for name, server in servers.items()}
        crowds.cold_start(addresses, problems, options.rounds // 15 + 1)
    if "fleet" in options.only:
        fleet.start_together(
            {name: new() for name, new in new_url.items()}, problems, options.workers
        )
    if "growth" in options.only:
        for name, url in urls.items():
            growth.run(name, url, new_url[name](), problems, options.rounds)
    if "load" in options.only:
        print(f"\n{options.clients} clients, 9 reads to 1 write, for {options.seconds:g} s")
        with crowds.crowd_of(options.clients) as crowd:
            load = partial(crowds.mixed_load, crowd, problems=problems, seconds=options.seconds)
            load("Redis", partial(Redis, redis_address))
            for name, server in servers.items():
                ours[name].warm_server(problems)  # As Redis is.
                load(name, partial(Ours, server.address))
                with crowds.importing(server.address, path):
                    load(f"{name}, during an import", partial(Ours, server.address))


if __name__ == "__main__":
    options = parse_options()
    if sys.platform != "linux" or not shutil.which("redis-server"):
        sys.exit("This needs Linux, and redis-server: on Debian, `apt-get install redis-server`")
    # A developer's own token or namespace is not for these servers.
    for variable in [name for name in os.environ if name.startswith("CONVCACHE_")]:
        del os.environ[variable]
    packages = [f"{name} {version(name)}" for name in ("grpcio", "protobuf", "redis", "hiredis")]
    print(f"{processor_name()}, {os.cpu_count()} cores; Python {platform.python_version()}")
    print(f"SQLite {sqlite3.sqlite_version}", *packages, sep=", ")
    with ExitStack() as stack:
        run(options, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
