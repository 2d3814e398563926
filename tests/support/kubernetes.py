"""A real kube-apiserver on loopback. It has no nodes, so it admits pods and runs none."""

import json
import os
import shutil
import subprocess
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import pytest
import trustme

from support.containers import free_ports
from support.processes import run
from support.samples import eventually


def require(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.skip(f"needs {', '.join(missing)}")


class Cluster:
    def __init__(self, folder):
        self._variables = os.environ | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}

    def run(self, *command, input=None, check=True):
        done = run(*command, env=self._variables, input=input and json.dumps(input))
        assert not (check and done.returncode), done.stderr
        return done

    def create(self, resource, **options):
        return self.run("kubectl", "create", "--filename", "-", input=resource, **options)

    def get(self, kinds):
        return json.loads(self.run("kubectl", "get", kinds, "--output", "json").stdout)["items"]

    def admits(self, spec):
        """Returns why the pod policy refuses a pod, or an empty string."""
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "p"}, "spec": spec}
        return self.create(pod, check=False).stderr


@contextmanager
def cluster(folder):
    """Yields a cluster whose default namespace enforces the restricted pod policy."""
    require("etcd", "kube-apiserver", "kubectl", "helm")
    store, peer, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := folder / "pem"
    )
    (folder / "tokens").write_text("secret,admin,1,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        # Other tests keep the disk busy, and the API server exits if etcd is slow to answer.
        "unsafe-no-fsync": "true",
        "initial-cluster": f"default=http://{peer}",
        **dict.fromkeys(("listen-client-urls", "advertise-client-urls"), f"http://{store}"),
        **dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), f"http://{peer}"),
    }
    apiserver = {
        "etcd-servers": f"http://{store}",
        **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
        "secure-port": api.partition(":")[2],
        "endpoint-reconciler-type": "none",
        "token-auth-file": folder / "tokens",
        **dict.fromkeys(("tls-cert-file", "tls-private-key-file"), pem),
        **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), pem),
        "service-account-issuer": f"https://{api}",
        # No controller is there to make a namespace's default account.
        "disable-admission-plugins": "ServiceAccount",
    }
    made = Cluster(folder)
    for setting in (
        f"set-cluster c --server=https://{api} --certificate-authority={folder / 'ca'}",
        "set-credentials u --token=secret",
        "set-context x --cluster=c --user=u",
        "use-context x",
    ):
        made.run("kubectl", "config", *setting.split())

    def is_healthy():
        with suppress(OSError), closing(HTTPConnection(store, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200

    def has_the_policy():
        label = "kubectl label namespace default pod-security.kubernetes.io/enforce=restricted"
        done = made.run(*label.split(), check=False)
        print(done.stderr, end="")
        return not done.returncode

    with _running("etcd", etcd, is_healthy), _running("kube-apiserver", apiserver, has_the_policy):
        yield made


@contextmanager
def _running(program, flags, is_ready):
    """Starts a server, and waits until it is ready. If the test fails, pytest shows its log."""
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: process.poll() is not None or is_ready())
            assert process.returncode is None, f"{program} has exited"
            yield
        finally:
            process.kill()
