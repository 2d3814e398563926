"""The Docker files, without an engine: Compose reads them, and their commands run as processes."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from urllib.parse import urlsplit

import pytest
import trustme

from support.processes import run
from support.samples import ENV, ROOT, conv, eventually, timed

BASE, FLEET = "docker-compose.yml", "docker-compose.fleet.yml"


def compose(*names):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    files = (f"--file={name}" for name in names)
    done = run("docker-compose", *files, "config", "--format", "json", cwd=ROOT, check=True)
    return json.loads(done.stdout)["services"]


def stages():
    """For each stage of the Dockerfile, the arguments of each kind of instruction."""
    found = []
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        instruction, _, arguments = line.partition(" ")
        if instruction == "FROM":
            found.append(defaultdict(list))
        found[-1][instruction].append(arguments)
    return found


def test_by_default_only_loopback_is_published_and_nothing_runs_as_root():
    services = compose(BASE)
    assert {port["host_ip"] for port in services["server"]["ports"]} == {"127.0.0.1"}
    assert "ports" not in services["database"]
    assert [volume["type"] for volume in services["database"]["volumes"]] == ["volume"]
    assert stages()[-1]["USER"] == ["10001:10001"]


def test_what_is_open_to_the_network_has_tls_and_tokens():
    server = compose(BASE, FLEET)["server"]
    assert {port["target"] for port in server["ports"] if "host_ip" not in port} == {7411}
    assert server["environment"]["CONVCACHE_AUTH"] == "token"
    assert server["environment"]["CONVCACHE_SERVER_TLS_CERT"]
    assert server["deploy"]["replicas"] == 2


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """What the first stage installs, from just the files that it copies."""
    source, prefix = tmp_path_factory.mktemp("src"), tmp_path_factory.mktemp("opt")
    build, sent = stages()[0], (ROOT / ".dockerignore").read_text().split()
    for *names, target in map(str.split, build["COPY"]):
        assert all(f"!{name}" in sent for name in names)
        run("cp", "-r", *(ROOT / name for name in names), target, cwd=source, check=True)
    python = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}  # noqa: PTH120
    python["PIP_COMPILE"] = "false"
    for command in build["RUN"]:
        run(
            "sh",
            "-c",
            command.replace("/opt/convcache", str(prefix)),
            cwd=source,
            env=python,
            check=True,
        )
    shutil.rmtree(source)
    return prefix


@pytest.mark.slow
def test_the_files_own_commands_serve(prefix, postgres, connect, tmp_path_factory):
    """One test for the image alone, Compose and the fleet, so that only one worker installs."""
    for files in (), (BASE,), (BASE, FLEET):
        serve_with(files, prefix, postgres, connect, tmp_path_factory.mktemp("container"))


def serve_with(files, prefix, postgres, connect, tmp_path):
    image, services = stages()[-1], compose(*files) if files else None
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        grpc_port, http_port = (str(each.getsockname()[1]) for each in (a, b))
    # A container's own paths and ports, and their places here.
    moves = {
        "/opt/convcache": prefix,
        "/data/": f"{tmp_path}/",
        "/tls/": f"{tmp_path}/",
        "$PATH": "/usr/bin:/bin",
    }
    moves |= {"0.0.0.0": "127.0.0.1", ":7411": f":{grpc_port}", ":7412": f":{http_port}"}

    def moved(text):
        for theirs, ours in moves.items():
            text = text.replace(theirs, str(ours))
        return text

    variables = dict(each.split("=", 1) for each in image["ENV"])
    entrypoint, arguments = (json.loads(image[name][0]) for name in ("ENTRYPOINT", "CMD"))
    if services:
        variables |= services["server"]["environment"]
        database = services["database"]["environment"]
        url = urlsplit(variables["CONVCACHE_DATABASE"])
        assert (url.hostname, url.username, url.path[1:], variables["PGPASSWORD"]) == (
            "database",
            *(database[f"POSTGRES_{name}"] for name in ("USER", "DB", "PASSWORD")),
        )
    else:
        refusal = run(
            *entrypoint,
            *arguments,
            env=variables | {"PATH": moved(variables["PATH"])},
            cwd=tmp_path,
        )
        assert "--auth token" in refusal.stderr
        variables["CONVCACHE_AUTH"] = "none"
    variables = {name: moved(value) for name, value in variables.items()}
    if services:
        variables["CONVCACHE_DATABASE"] = postgres.new_database()

    options = {}
    if FLEET in files:
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(tmp_path / "server.pem")
        issued.private_key_pem.write_to_path(tmp_path / "server.key")
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        token = run(*entrypoint, "token", "create", "jobs", "--role", "write", env=variables).stdout
        options = {"tls_ca": tmp_path / "ca.pem", "token": token}

    health_check = json.loads(moved(image["HEALTHCHECK"][0].partition("CMD ")[2]))
    assert run(*health_check, env=variables).returncode == 1
    with subprocess.Popen([*entrypoint, *arguments], env=variables, cwd=tmp_path) as server:
        try:
            eventually(lambda: run(*health_check, env=variables).returncode == 0)
            assert connect(f"127.0.0.1:{grpc_port}", **options).record(ENV, conv(), [timed(1, 1.0)])
        finally:
            server.terminate()
    assert server.returncode == 0
