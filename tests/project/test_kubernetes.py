"""The chart and the examples: a real API server takes them, and their commands run as processes."""

import base64
import json
import os
import re
import secrets
import shlex
from importlib.metadata import version

import pytest
import trustme
import yaml

import convcache
from support import kubernetes
from support.containers import PATH, Pod
from support.docs import code_blocks
from support.processes import Server, new_token, run
from support.samples import ENV, ROOT, conv, timed

CHART, EXAMPLES = ROOT / "deploy/helm/convcache", ROOT / "deploy/examples"
ADDRESS = "convcache.default.svc:7411"
FLEET = yaml.safe_load(next(code for kind, code in code_blocks("docs/deploy.md") if kind == "yaml"))
# It stands in for the Prometheus Operator's definition, and checks no field.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def helm_template(values):
    kubernetes.require("helm")
    return run("helm", "template", "convcache", CHART, "--values", "-", input=json.dumps(values))


def by_kind(resources):
    return {resource["kind"]: resource for resource in resources if resource}


def render(values):
    done = helm_template(values)
    assert done.returncode == 0, done.stderr
    return by_kind(yaml.safe_load_all(done.stdout))


def pod_of(resource):
    return resource["spec"].get("jobTemplate", resource)["spec"]["template"]["spec"]


def generated_secret(rendered):
    secret = rendered["Secret"]
    keys = {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
    return {secret["metadata"]["name"]: keys}


@pytest.fixture
def fleet_secrets(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pems = authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem
    names = "ca.crt", "tls.crt", "tls.key"
    return {
        "convcache-tls": {
            name: pem.bytes().decode() for name, pem in zip(names, pems, strict=True)
        },
        "convcache-jobs": {"token": f"cct_{secrets.token_urlsafe(32)}\n"},
        "convcache-admin": {"token": f"cct_{secrets.token_urlsafe(32)}"},
    }


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replicas": 2}, "SQLite takes one server"),
        ({"replicas": "two"}, "replicas"),
        ({"tls": {"secretName": "a"}}, "secretName"),
        ({"tokens": [{"name": "a", "role": "read", "secret": "a", "namespace": "a"}]}, "namespace"),
        ({"env": {"CONVCACHE_HTTP": "off"}}, "env cannot set"),
        ({"auth": ""}, "auth must be token or"),
        ({"auth": False}, "auth must be token or"),
        ({"env": {"CONVCACHE_AUTH": "none"}}, "env cannot set"),
        ({"auth": "none", "tokens": FLEET["tokens"]}, "would protect nothing"),
        ({"tokens": [{"name": "a", "role": "read"}]}, "each token needs a secret"),
        ({"prune": {"schedule": "@daily"}}, "prune needs prune.tokenSecret"),
        ({"prune": FLEET["prune"], "tls": {"generate": False}}, "admin token in clear text"),
    ],
)
def test_what_would_lose_data_or_open_the_cache_is_refused(values, cause):
    assert cause in helm_template(values).stderr


@pytest.mark.parametrize("auth", ["token", "none"])
@pytest.mark.parametrize(
    "tls", [{}, {"generate": True}, {"secret": "a"}, {"secret": "a", "privateAuthority": False}]
)
def test_prune_gets_its_token_only_together_with_tls(auth, tls):
    rendered = render({"auth": auth, "tls": tls, "prune": FLEET["prune"]})
    server, prune = (
        {each["name"] for each in pod_of(rendered[kind])["containers"][0]["env"]}
        for kind in ("Deployment", "CronJob")
    )
    has_tls = auth == "token" or bool(tls)
    assert ("CONVCACHE_SERVER_TLS_CERT" in server) == has_tls
    assert bool(prune & {"CONVCACHE_TLS", "CONVCACHE_TLS_CA"}) == has_tls
    assert ("CONVCACHE_TOKEN" in prune) == (auth == "token")
    assert "CONVCACHE_CLEARTEXT_TOKEN" not in prune


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("convcache")


@pytest.mark.slow
def test_the_api_server_takes_it_all_under_the_restricted_policy(
    postgres, fleet_secrets, connect, tmp_path
):
    def check_the_move(before, after):
        fleet_secrets["convcache-database"] = {"url": postgres.new_database()}
        (volume := tmp_path / "pod" / "sqlite").mkdir(parents=True)
        claims = (
            x["persistentVolumeClaim"]
            for each in (before, after)
            for x in pod_of(each)["volumes"]
            if "persistentVolumeClaim" in x
        )
        assert next(claims) == next(claims)
        with Server(f"sqlite:///{volume}/convcache.db") as old:
            connect(old.address).block(ENV, "bad")
        admin = {"tls_ca": tmp_path / "ca.pem", "token": fleet_secrets["convcache-admin"]["token"]}
        for later in ("first", "second"):  # A restart does not copy again.
            with Pod(pod_of(after), tmp_path / "pod", fleet_secrets).running() as pod:
                connect(pod.address, **admin).block(ENV, later)
                blocks = connect(pod.address, **admin).blocks(ENV)
        assert [each.name for each in blocks] == ["bad", "first", "second"]

    def install(values):
        done = cluster.run(
            "helm", "upgrade", "--install", "convcache", CHART, "-f", "-", input=values
        )
        assert (f"CONVCACHE_SERVER={ADDRESS}" in done.stdout, done.stderr) == (True, "")
        return by_kind(cluster.get("deployments,pvc,pdb,cronjobs,servicemonitors"))

    with kubernetes.cluster(tmp_path) as cluster:
        assert "violates PodSecurity" in cluster.admits(
            {"containers": [{"name": "a", "image": "a"}]}
        )
        cluster.create(yaml.safe_load(SERVICE_MONITORS))
        alone = install({"env": {}})
        assert alone.keys() == {"Deployment", "PersistentVolumeClaim", "PodDisruptionBudget"}
        assert alone["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}

        moving = install(FLEET)["Deployment"]
        assert (moving["spec"]["replicas"], moving["spec"]["strategy"]["type"]) == (1, "Recreate")
        assert pod_of(install(FLEET)["Deployment"]) == pod_of(moving)  # Until a pod has made it.
        check_the_move(alone["Deployment"], moving)
        ready = json.dumps({"status": {"replicas": 1, "readyReplicas": 1}})
        patch = "kubectl patch deployment convcache --subresource=status --type=merge --patch"
        cluster.run(*patch.split(), ready)

        fleet = install(FLEET)
        assert fleet.keys() - alone.keys() == {"CronJob", "ServiceMonitor"}
        assert "PersistentVolumeClaim" in fleet  # Moving to PostgreSQL deletes no data.
        deployment = fleet["Deployment"]["spec"]
        assert (
            deployment["replicas"],
            deployment["strategy"]["rollingUpdate"]["maxUnavailable"],
        ) == (2, 0)
        [service] = (s for s in cluster.get("services") if s["metadata"]["name"] == "convcache")
        assert service["spec"]["clusterIP"] == "None"
        labels = deployment["template"]["metadata"]["labels"]
        assert service["spec"]["selector"] == labels
        watched = fleet["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
        assert watched.items() <= service["metadata"]["labels"].items()

        for example in EXAMPLES.glob("*.yaml"):
            cluster.run("kubectl", "apply", "--filename", example)
        workloads = [alone["Deployment"], *cluster.get("deployments,jobs,cronjobs")]
        assert [cluster.admits(pod_of(each)) for each in workloads] == [""] * 5


@pytest.mark.slow
def test_an_upgrade_neither_turns_tls_on_by_itself_nor_changes_the_certificate(tmp_path):
    def upgrade(*options, check=True):
        command = "helm", "upgrade", "--install", "convcache", CHART, "--reset-values", *options
        return cluster.run(*command, check=check)

    def authority(notes):
        return cluster.run(*shlex.split(re.search("kubectl .* get secret .*", notes)[0])).stdout

    with kubernetes.cluster(tmp_path) as cluster:
        assert "CLEARTEXT" in upgrade("--set", "tls.generate=false").stdout
        [before] = cluster.get("deployments")
        assert "Set tls.generate=true" in upgrade(check=False).stderr
        assert cluster.get("deployments") == [before]

        first = authority(upgrade("--set", "tls.generate=true").stdout)
        assert first.startswith("-----BEGIN CERTIFICATE-----")
        assert authority(upgrade().stdout) == first
        cluster.run("helm", "uninstall", "convcache")
        assert authority(upgrade().stdout) == first


def test_with_no_values_it_wants_tls_and_a_token_and_keeps_its_data(connect, tmp_path):
    rendered = render({"env": {"CONVCACHE_MAX_STREAMS": 1_000_000}})
    pod = Pod(pod_of(rendered["Deployment"]), tmp_path, generated_secret(rendered))
    tls = {"tls_ca": tmp_path / "tls/ca.crt", "tls_server_name": ADDRESS.partition(":")[0]}
    with pod.running():
        with pytest.raises(convcache.Error, match="needs a token"):
            connect(pod.address, **tls).lookup(ENV, conv())
        token = pod.exec("convcache-server", "token", "create", "jobs", "--role", "write")
        with pytest.raises(convcache.UnavailableError):
            connect(pod.address, token=token, timeout=5).lookup(ENV, conv())
        connect(pod.address, token=token, **tls).record(ENV, conv(), [timed(1, 1.0)])
    assert pod.process.returncode == 0
    with pod.running():
        assert connect(pod.address, token=token, **tls).lookup(ENV, conv())


def test_prune_uses_the_generated_certificate_and_a_restart_revives_no_token(
    fleet_secrets, connect, tmp_path
):
    rendered = render({"tokens": FLEET["tokens"], "prune": FLEET["prune"]})
    stored = fleet_secrets | generated_secret(rendered)
    server = Pod(pod_of(rendered["Deployment"]), tmp_path / "server", stored)
    prune = Pod(pod_of(rendered["CronJob"]), tmp_path / "prune", stored, {ADDRESS: server.address})
    job = {"token": stored["convcache-jobs"]["token"], "tls_ca": tmp_path / "prune/tls/ca.crt"}
    with server.running():
        assert connect(server.address, namespace="default", **job).record(ENV, conv(), [])
        server.exec("convcache-server", "token", "revoke", "jobs")
    with server.running():
        assert prune.run("containers") == "Deleted 0 entries.\n"
        with pytest.raises(convcache.Error, match="was revoked"):
            connect(server.address, **job).lookup(ENV, conv())


def test_open_access_can_be_asked_for(connect, tmp_path):
    with Pod(pod_of(render({"auth": "none"})["Deployment"]), tmp_path).running() as pod:
        assert connect(pod.address).record(ENV, conv(), [timed(1, 1.0)])


@pytest.mark.slow
def test_a_fleets_replicas_prune_and_workers_run(postgres, fleet_secrets, connect, tmp_path):
    pytest.importorskip("torch", reason="needs PyTorch")
    fleet_secrets["convcache-database"] = {"url": postgres.new_database()}
    rendered = render(FLEET | {"prune": FLEET["prune"] | {"unusedFor": "0.001s"}})
    one, other = (Pod(pod_of(rendered["Deployment"]), tmp_path / n, fleet_secrets) for n in "ab")
    with one.running(), other.running():
        as_a_job = {
            "tls_ca": tmp_path / "ca.pem",
            "token": fleet_secrets["convcache-jobs"]["token"],
        }
        writer, reader = (connect(p.address, namespace="default", **as_a_job) for p in (one, other))
        writer.record(ENV, conv(), [timed(1, 1.0)])
        assert reader.lookup(ENV, conv())
        with pytest.raises(convcache.ForbiddenError):
            writer.forget(ENV)

        def client(resource, **moves):
            return Pod(
                pod_of(resource), tmp_path / "c", fleet_secrets, {ADDRESS: one.address} | moves
            )

        assert client(rendered["CronJob"]).run("containers") == "Deleted 1 entry.\n"

        (script := tmp_path / "train.py").write_text(
            "import torch, convcache.torch\n"
            "with convcache.torch.tuning(): torch.conv1d(torch.ones(1, 1, 9), torch.ones(1, 1, 3))"
        )
        job = yaml.safe_load((EXAMPLES / "training-job.yaml").read_text())
        idle = by_kind(yaml.safe_load_all((EXAMPLES / "idle-workers.yaml").read_text()))[
            "Deployment"
        ]
        for each in (job, idle):
            pod_of(each)["containers"][0]["env"].append({"name": "OMP_NUM_THREADS", "value": "1"})
        client(job, **{"train.py": str(script), "8": "1"}).run("containers")
        with client(idle).running(ready=lambda _: reader.sources()):
            assert [source.name for source in reader.sources()] == ["node-1"]


def test_the_slurm_script_runs_a_job_on_the_cache(sqlite_url, fleet_secrets, tmp_path):
    (settings := tmp_path / ".config/convcache").mkdir(parents=True)
    (settings / "ca.pem").write_text(fleet_secrets["convcache-tls"]["ca.crt"])
    (settings / "token").write_text(new_token(sqlite_url, "write") + "\n")
    (pem := tmp_path / "pem").write_text(
        "".join(map(fleet_secrets["convcache-tls"].get, ("tls.crt", "tls.key")))
    )
    (tmp_path / "train.py").write_text("print('trained')")
    (tmp_path / "srun").symlink_to("/usr/bin/env")  # No Slurm: one task, here.
    with Server(sqlite_url, "--auth", "token", "--tls-cert", pem, "--tls-key", pem) as server:
        variables = {"PATH": f"{tmp_path}:{PATH}", "HOME": os.fspath(tmp_path)}
        variables |= {"CONVCACHE_SERVER": server.address, "CONVCACHE_FOLDER": f"{tmp_path}/run"}
        done = run("bash", EXAMPLES / "train.sbatch", env=variables, cwd=tmp_path)
    assert (done.stdout, done.stderr.splitlines()[-1]) == (
        "trained\n",
        "convcache: no library was seen to use the cache.",
    )
