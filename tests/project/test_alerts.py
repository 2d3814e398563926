"""promtool runs the alert rules on series that a real server exports."""

import json
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.kubernetes import require
from support.processes import run
from support.samples import ENV, ROOT, conv

RULES = ROOT / "deploy/alerts.yml"
ALERTS = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
STEADY = "0+600x240"


@pytest.fixture
def healthy(server, cache):
    """Four hours of each series that the server has now. Its calls succeed quickly, and hit."""
    require("promtool")
    cache.lookup(ENV, conv())
    series = {'up{job="convcache"}': "1x240"}
    for family in text_string_to_metric_families(server.get("/metrics")[1]):
        for name, labels, *_ in family.samples:
            is_good = labels.get("code", "OK") == "OK" and labels.get("result", "hit") == "hit"
            pairs = "".join(f',{key}="{value}"' for key, value in labels.items())
            values = "1x240" if family.type == "gauge" else STEADY if is_good else "0x240"
            series[f'{name}{{job="convcache"{pairs}}}'] = values
    return series


def firing(series, folder):
    """Returns the alerts that fire at the end."""
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        # It expects none, and prints those that it gets.
        "promql_expr_test": [{"expr": 'ALERTS{alertstate="firing"}', "eval_time": "4h"}],
    }
    (folder / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    done = run("promtool", "test", "rules", folder / "test.yml")
    found = set(re.findall(r'alertname="(\w+)"', done.stdout + done.stderr))
    assert bool(found) == bool(done.returncode), done.stdout + done.stderr
    return found


def test_the_rules_are_valid_and_a_healthy_server_sets_off_none(healthy, tmp_path):
    assert run("promtool", "check", "rules", RULES).returncode == 0
    assert firing(healthy, tmp_path) == set()


def test_each_fault_sets_off_its_alert(healthy, tmp_path):
    def changed(pattern, values, code="OK"):
        matching = [name for name in healthy if re.search(pattern, name)]
        assert matching
        return healthy | {name.replace('"OK"', f'"{code}"'): values for name in matching}

    faults = [
        (changed("^convcache_ready", "0x240"), {"ConvcacheDown", "ConvcacheReplicaNotReady"}),
        ({'up{job="convcache"}': "0x240"}, {"ConvcacheDown", "ConvcacheReplicaNotReady"}),
        (changed('"OK".*"Record"', STEADY, "UNAVAILABLE"), {"ConvcacheCallsFailing"}),
        (changed('"OK".*"Lookup"', "0+1x240", "RESOURCE_EXHAUSTED"), {"ConvcacheOverloaded"}),
        (changed(r'_bucket.*le="(0\.\d+|1\.0)".*"Lookup"', "0x240"), {"ConvcacheSlowLookups"}),
        (changed('result="miss"', "0+900x240"), {"ConvcacheMostlyMisses"}),
    ]
    assert [firing(series, tmp_path) for series, _ in faults] == [alerts for _, alerts in faults]
    assert set().union(*(alerts for _, alerts in faults)) == set(ALERTS)
