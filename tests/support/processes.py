"""Real server processes, and the commands as a user runs them."""

import os
import re
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import grpc
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from convcache_server.cli import cli as server_cli
from servers import free_port
from support.forks import Fork

SERVER = [sys.executable, "-m", "convcache_server"]
CONVCACHE = [sys.executable, "-m", "convcache"]


def patched_server(*statements):
    """Returns the command of a server in which these statements have changed some constants."""
    imports = "import convcache_server.__main__, convcache_server.cli, convcache_server as s"
    return [sys.executable, "-c", "\n".join([imports, *statements, "s.__main__.main()"])]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def administer(*arguments, status=0):
    """Runs `convcache-server` in this process, which saves a second."""
    result = CliRunner().invoke(server_cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def new_token(database_url, role, *namespaces, name=None):
    limits = [f"--namespace={namespace}" for namespace in namespaces]
    options = ["--database", database_url, "--role", role, *limits]
    return administer("token", "create", name or uuid.uuid4().hex, *options).splitlines()[0]


def plain_channel(address):
    """Returns a channel with none of the SDK's retries."""
    options = {"grpc.enable_http_proxy": 0, "grpc.use_local_subchannel_pool": 1}
    return grpc.insecure_channel(address, list(options.items()))


def status_of(method, request, token=None):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    try:
        method(request, metadata=metadata, timeout=60)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


class Server:
    """A server process. It is forked, unless it is given the `command` that starts it."""

    def __init__(self, database_url, *options, listen=None, command=None):
        self._command = command
        self._arguments = ["serve", "--database", database_url, *options]
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 - closed by close().
        # Port 0 would let another test's server take the port while this one is down.
        self.address = listen or f"127.0.0.1:{free_port()}"
        self.start()

    def start(self):
        """Starts the server, on the same port as before."""
        arguments, log = [*self._arguments, "--listen", self.address], self._log.fileno()
        if self._command:
            pipes = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
            self.process = subprocess.Popen([*self._command, *arguments], **pipes)
        else:
            self.process = Fork(*SERVER[1:], *arguments, stderr=log)
            self.process.stdin.close()
        with self.process.stdout as stdout:
            ready = re.fullmatch(r"listening on (\S+)\n", stdout.readline())
        assert ready, self.log
        self.address = ready[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        self._log.close()

    @property
    def log(self):
        """The log so far, read without a seek, since the server shares the file's position."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode()

    @property
    def http(self):
        return re.findall(r"HTTP on ([\d.:]+)", self.log)[-1]

    def get(self, path, method="GET", **headers):
        """Returns the status and text of a page on the HTTP port."""
        with closing(HTTPConnection(self.http, timeout=60)) as connection:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    @property
    def metrics(self):
        """Each sample, by its name and then its labels' values in the order of their names."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return Counter({(s.name, *s.labels.values()): s.value for s in samples})

    @property
    def peak_megabytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) / 1000

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def fail_to_serve(*arguments):
    """Runs `convcache-server`, and returns its status, output and errors once it has exited."""
    with tempfile.TemporaryFile("w+") as errors:
        with Fork(*SERVER[1:], *arguments, stderr=errors.fileno()) as process:
            try:
                status = process.wait(60)
            finally:
                process.kill()
            output = process.stdout.read()
        errors.seek(0)
        return subprocess.CompletedProcess(arguments, status, output, errors.read())


def build_preloaded(folder, *, with_cudnn):
    """Compiles the library that `run` preloads."""
    from convcache._run.libraries import hooks_for
    from convcache._run.library import Options
    from convcache._run.preload import build

    return build.build(folder, hooks_for(Options(cudnn=with_cudnn)))
