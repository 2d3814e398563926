"""Scratch servers on loopback. Each ends with its `with` block, and leaves nothing behind."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Running(NamedTuple):
    address: str
    pid: int


@contextmanager
def convcache_server(database_url: str = "", http_port: int = 0) -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as folder:
        url = database_url or f"sqlite:///{folder}/bench.db"
        http = f"127.0.0.1:{http_port}" if http_port else "off"
        options = "--database", url, "--listen", "127.0.0.1:0", "--http", http
        with announcing(sys.executable, "-m", "convcache_server", "serve", *options) as server:
            yield server


@contextmanager
def redis_server() -> Iterator[Running]:
    """Runs a Redis that, like convcache, syncs each write to disk before acknowledging it."""
    port = free_port()  # To Redis, port 0 means no TCP.
    with tempfile.TemporaryDirectory() as folder:
        place = "--bind", "127.0.0.1", "--port", str(port), "--dir", folder
        durable = "--save", "", "--appendonly", "yes", "--appendfsync", "always"
        with announcing("redis-server", *place, *durable, ready="(Ready) to accept") as server:
            yield server._replace(address=f"127.0.0.1:{port}")


def free_port() -> int:
    """Returns a port that the kernel gives to nobody else for a minute, unless they ask for it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as probe,
        socket.create_connection(probe.getsockname()),
    ):
        probe.accept()[0].close()  # The side that closes first stays in TIME_WAIT.
        return int(probe.getsockname()[1])


@contextmanager
def announcing(*command: str, ready: str = r"listening on (\S+)") -> Iterator[Running]:
    """Runs a server that says on standard output when it is ready."""
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            found = next(filter(None, map(re.compile(ready).search, process.stdout or ())), None)
            if found is None:
                log.seek(0)
                raise RuntimeError(f"{command[0]} did not start:\n{log.read()}")
            yield Running(found[1], process.pid)
        finally:
            process.terminate()


def find_postgres() -> Path | None:
    """Returns the folder that holds initdb and pg_ctl. Debian keeps it off the PATH."""
    debian = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    initdb = shutil.which("initdb") or debian
    return Path(initdb).resolve().parent if initdb else None


class Postgres:
    """A scratch PostgreSQL cluster with default settings, on a Unix socket."""

    def __init__(self, programs: Path, *, standby_of: str = "") -> None:
        """`standby_of` is the address of a primary to follow."""
        self._programs = programs
        # PostgreSQL refuses to run as root, and so needs a folder that another user can reach.
        self._home = Path(tempfile.mkdtemp(prefix="convcache-pg-"))
        self._as_user = []
        if os.geteuid() == 0:
            shutil.chown(self._home, "nobody")
            # Not subprocess's own `user`, which would fork this process, and its gRPC threads.
            self._as_user = [shutil.which("setpriv") or "setpriv", "--reuid=nobody"]
        if standby_of:
            self._run(
                "pg_basebackup", "-D", "data", "-d", f"postgresql://tests@{standby_of}", "-Rcfast"
            )
        else:
            self._run(
                "initdb", "-D", "data", "-U", "tests", "-A", "trust", "-E", "UTF8", "--no-sync"
            )
        self.start()

    def start(self) -> None:
        options = f"-c listen_addresses='' -k {self._home}"
        self._run("pg_ctl", "start", "-D", "data", "-w", "-l", "log", "-o", options)

    def stop(self) -> None:
        self._run("pg_ctl", "stop", "-D", "data", "-w", "-m", "fast")

    def new_database(self) -> str:
        name = f"test_{uuid.uuid4().hex}"
        self._run("createdb", "-h", self._home, "-U", "tests", name)
        return f"postgresql://tests@/{name}?host={self._home}"

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self._home)

    def _run(self, program: str, *arguments: str | Path) -> None:
        done = subprocess.run(
            [*self._as_user, self._programs / program, *arguments],
            cwd=self._home,
            env={"LC_ALL": "C"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr}")
