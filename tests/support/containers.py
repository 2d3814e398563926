"""Reads the Dockerfile, and runs a pod's containers as plain processes."""

import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from servers import free_port
from support.processes import run
from support.samples import ROOT, eventually

PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"


def stages():
    """For each stage of the Dockerfile, the arguments of each kind of instruction."""
    found = []
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        instruction, _, arguments = line.partition(" ")
        if instruction == "FROM":
            found.append(defaultdict(list))
        found[-1][instruction].append(arguments)
    return found


def free_ports(count):
    return [free_port() for _ in range(count)]


class Pod:
    """A pod's spec, with its volumes in a folder and its ports on loopback.

    `secrets` has each Secret's keys, and `moves` any other text to replace, such as a DNS name.
    """

    def __init__(self, spec, folder, secrets=None, moves=None):
        self._spec, self._folder, self._secrets = spec, folder, secrets or {}
        self.ports = dict(zip(("grpc", "http"), free_ports(2), strict=True))
        self.address = f"127.0.0.1:{self.ports['grpc']}"
        self._moves = (moves or {}) | {
            "0.0.0.0:7411": self.address,
            "0.0.0.0:7412": f"127.0.0.1:{self.ports['http']}",
        }
        for volume in spec.get("volumes", ()):
            (folder / volume["name"]).mkdir(parents=True, exist_ok=True)
            if secret := volume.get("secret"):
                keys = self._secrets[secret["secretName"]]
                for item in secret.get("items") or ({"key": k, "path": k} for k in keys):
                    (folder / volume["name"] / item["path"]).write_text(keys[item["key"]])

    def run(self, containers):
        """Runs each of the "containers" or "initContainers" to its end."""
        done = [run(*command, env=env) for command, env in map(self._start, self._spec[containers])]
        assert [each.stderr for each in done if each.returncode] == []
        return "".join(each.stdout for each in done)

    def exec(self, *command):
        return run(*command, env=self._start(self._spec["containers"][0])[1], check=True).stdout

    @contextmanager
    def running(self, ready=None):
        """Yields once `ready`, or else the probes, pass. At the end, the process gets SIGTERM."""
        self.run("initContainers") if "initContainers" in self._spec else None
        [container] = self._spec["containers"]
        command, variables = self._start(container)
        probes = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
        with subprocess.Popen(command, env=variables) as self.process:
            try:
                eventually(lambda: self.process.poll() or (ready or self._all_pass)(probes))
                assert self.process.poll() is None
                yield self
            finally:
                self.process.terminate()

    def _all_pass(self, probes):
        for probe in probes:
            connection = HTTPConnection("127.0.0.1", self.ports[probe["port"]])
            try:
                connection.request("GET", probe["path"])
                if connection.getresponse().status != 200:
                    return False
            except OSError:
                return False
            finally:
                connection.close()
        return bool(probes)

    def _start(self, container):
        mounts = {m["mountPath"]: m["name"] for m in container.get("volumeMounts", ())}

        def moved(text):
            for path, name in mounts.items():
                if f"{path}/" in text:
                    return text.replace(f"{path}/", f"{self._folder / name}/")
            return self._moves.get(text, text)

        def value(variable):
            if key := variable.get("valueFrom", {}).get("secretKeyRef"):
                return self._secrets[key["name"]][key["key"]]
            return "node-1" if "valueFrom" in variable else moved(variable["value"])

        variables = {each["name"]: value(each) for each in container["env"]}
        return list(map(moved, container["command"])), variables | {"PATH": PATH}
