import inspect
import json
import re
import shutil
import sqlite3
import sys
from contextlib import closing
from functools import cached_property
from pathlib import Path

import pytest

from convcache import Environment
from convcache._cli import main
from convcache_server.cli import cli as server_main
from support.docs import code_blocks, run_sdk_example
from support.processes import Server, run
from support.samples import ENV, ROOT, conv, timed


def test_the_sdks_first_example_runs_as_written(tmp_path):
    printed = run_sdk_example(Path(sys.executable).parent, tmp_path)
    [_, (_, code)] = code_blocks("docs/sdk.md", "A first example")
    assert printed.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_the_reference_has_every_command_every_option_of_run_and_every_variable():
    reference = (ROOT / "docs/reference.md").read_text()
    options = [*main.params, *main.commands["run"].params, *server_main.commands["serve"].params]
    names = [*main.commands, *server_main.commands, *(x.envvar for x in options if x.envvar)]
    names += [x.opts[0].replace("--preload", "--no-preload") for x in options if "--" in x.opts[0]]
    source = "".join(path.read_text() for path in ROOT.glob("client/**/*.py"))
    set_by_run = {"CONVCACHE_" + x for x in ("CHANNEL", "RUN", "TUNE_BUDGET", "TUNE_SUGGESTS")}
    names += set(re.findall(r"CONVCACHE_[A-Z_]+", source)) - set_by_run
    assert [name for name in names if not re.search(rf"[`\[]{name}\b", reference)] == []


def test_grpcurl_records_and_looks_up_through_reflection(sqlite_url, connect):
    if not shutil.which("grpcurl"):
        pytest.skip("needs grpcurl")
    (_, calls), (_, promised) = code_blocks("docs/api.md", "From any language")
    with Server(sqlite_url) as server:
        done = run("sh", "-ec", calls.replace("127.0.0.1:7411", server.address), check=True)
        _, end = json.JSONDecoder().raw_decode(done.stdout)
        assert json.loads(done.stdout[end:]) == json.loads(promised)

        cache = connect(server.address, namespace="default")
        answer = cache.lookup(
            Environment("H100", "cudnn", "9.23.0"), conv(dtype="f16", layout="NHWC")
        )
        assert answer.config.algorithm.algo_id == 28


def test_the_documented_query_runs(sqlite_url, connect):
    [query] = [code for language, code in code_blocks("docs/server.md") if language == "sql"]
    with Server(sqlite_url) as server:
        connect(server.address, namespace="default").record(
            ENV, conv(dtype="f16"), [timed(7, 1.5, 9)]
        )
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as database:
            [row] = database.execute(query)
    assert row[-3:] == ("7", 1.5, 9)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_to_a_page_and_one_heading():
    links = [
        (page.parent / (to or page.name), anchor)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for to, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]
    assert links
    assert [path for path, _ in links if not path.exists()] == []
    assert [(p, anchor) for p, anchor in links if anchor and anchors(p).count(anchor) != 1] == []


def public_names(module):
    """Yields each public name of a module, and each public member of its classes."""
    for name in module.__all__:
        yield name, (value := getattr(module, name))
        if inspect.isclass(value):
            for member in {*dir(value), *inspect.get_annotations(value)} - {*dir(Exception)}:
                if not member.startswith("_"):
                    yield f"{name}.{member}", getattr(value, member, None)


@pytest.mark.parametrize("module", ["convcache", "convcache.tensorflow", "convcache.torch"])
def test_every_public_function_documents_its_arguments(module):
    for name, value in public_names(pytest.importorskip(module)):
        if callable(value) or isinstance(value, property | cached_property):
            assert value.__doc__, name
        if (inspect.isfunction(value) or inspect.ismethod(value)) and not re.search(
            "those of `", value.__doc__
        ):
            arguments = inspect.signature(value).parameters.keys() - {"self", "env", "problem"}
            assert [each for each in arguments if each not in value.__doc__] == [], name


def test_the_demo_tunes_once():
    done = run(sys.executable, ROOT / "examples" / "demo.py", check=True)
    counts, answers = zip(
        *re.findall(r"tuned (\d+) of 6 layers, .*: (.*)", done.stdout), strict=True
    )
    assert counts == ("6", "0")
    assert len(set(answers)) == 1
    assert "withheld" not in done.stdout
