"""A search becomes an entry, and later jobs run its engine."""

import json
import re
import time
import uuid
from pathlib import Path

import pytest

from convcache import Problem
from convcache._session import Session
from support import cuda
from support.cuda.calls import chosen, names, number
from support.miopen import write_database

SHAPES = "--input", "8x64x28x28", "--filter", "64x64x3x3", "--padding", 1
OFF = "cudnn.benchmark = False"


def test_a_search_is_stored_with_every_engine_that_it_timed(job, stored, cli):
    cold = job("spy(forward)", "say(cudnn.version(), torch.cuda.get_device_name())")
    calls, (version, device) = cold.said
    assert cold.only_summary == "cuDNN: 0 hits, 1 search"
    assert (stored.environment.device, stored.environment.library) == (device, "cudnn")
    major, minor, patch = map(int, stored.environment.version.split("."))
    assert major * 10_000 + minor * 100 + patch == version

    assert stored.problem == Problem.convolution((8, 64, 28, 28), (64, 64, 3, 3), padding=1)
    assert sorted(stored.engines()) == sorted(names(calls, "timed"))
    assert len(stored.engines()) == 10
    assert all(
        1e-4 <= c.seconds < 1e-3 and c.HasField("workspace") for c in stored.entry.candidates
    )
    assert stored.entry.tuning_seconds > 0
    assert stored.served() == [chosen(calls)]
    assert chosen(calls) in cli("lookup", *SHAPES).stdout


def test_a_later_job_runs_the_served_engine_with_benchmark_on_or_off(job, searched):
    warm = job("spy(forward)", "spy(forward)", OFF, "in_threads(lambda: spy(forward))", SPY_SEED=2)
    first, later, unsearched = warm.said
    assert names(first, "ran") == [searched[0]] * 2
    assert names(later, "ran") == names(unsearched, "ran") == searched[:1]
    assert names(unsearched, "built", "compiled") == searched[:1]
    assert warm.only_summary == "cuDNN: 2 hits, 0 searches"


@pytest.mark.parametrize(
    ("depth", "dtype", "problems"), [(18, "float32", 32), (50, "bfloat16", 68)]
)
def test_a_warm_resnet_takes_one_more_run_a_problem_in_its_first_step(job, depth, dtype, problems):
    script = f"step = resnet({depth}, torch.{dtype})", "spy(step)", "spy(step)"
    cold, warm = job(*script), job(*script, SPY_SEED=2)
    assert cold.summary == f"cuDNN: 0 hits, {problems} searches"
    assert warm.summary == f"cuDNN: {problems} hits, 0 searches"
    first, later = (names(step, "ran") for step in warm.said)
    assert later == names(cold.said[1], "ran")
    assert len(first) == len(later) + problems


def test_each_kind_of_layer_is_stored_under_its_own_shapes(job, stored):
    script = (
        "train(nn.ConvTranspose2d(16, 8, 4, 2, 1), 2, 16, 10, 12)",
        "train(nn.Conv2d(32, 16, 3, groups=4, dilation=2), 2, 32, 9, 9, dtype=torch.float16)",
        "train(nn.Conv1d(8, 16, 5, stride=2), 2, 8, 50)",
        "train(nn.Conv3d(8, 8, 3, padding=(0, 1, 1)), 2, 8, 6, 7, 8)",
    )
    assert job(*script).only_summary == "cuDNN: 0 hits, 12 searches"
    shapes = [
        ((2, 8, 20, 24), (16, 8, 4, 4), {"stride": 2, "padding": 1}),
        ((2, 32, 9, 9), (16, 8, 3, 3), {"groups": 4, "dilation": 2, "dtype": "f16"}),
        ((2, 8, 1, 50), (16, 8, 1, 5), {"stride": (1, 2)}),
        ((2, 8, 6, 7, 8), (8, 8, 3, 3, 3), {"padding": (0, 1, 1)}),
    ]
    assert {Problem(entry.problem) for entry in stored.entries} == {
        Problem.convolution(x, w, kind=kind, **options)
        for x, w, options in shapes
        for kind in ("forward", "backward_data", "backward_filter")
    }
    assert job(*script, SPY_SEED=2).only_summary == "cuDNN: 12 hits, 0 searches"


def test_whatever_else_changes_the_choice_is_in_the_key(job, stored):
    script = (
        "forward()",
        "forward(x=torch.randn(8 * 64 * 28 * 28 + 1).cuda()[1:].view(8, 64, 28, 28))",
        "forward(x=torch.randn(8, 64, 28, 28).cuda().to(memory_format=torch.channels_last))",
        "cudnn.allow_tf32 = False",
        "forward(), forward(dtype=torch.float16)",
        "cudnn.allow_tf32 = cudnn.deterministic = True",
        "forward()",
        "cudnn.deterministic = False; torch.use_deterministic_algorithms(True)",
        "forward(9)",
        "torch.use_deterministic_algorithms(False); cudnn.benchmark_limit = 3",
        "forward(10)",
    )
    assert job(*script).only_summary == "cuDNN: 0 hits, 8 searches"
    assert sorted(entry.problem.variant for entry in stored.entries) == [
        *("", "", "", "alignment=4,32,32", "benchmark_limit=3"),
        *("deterministic", "deterministic", "tf32=off"),
    ]
    assert job(*script).only_summary == "cuDNN: 8 hits, 0 searches"


def test_a_variable_that_restricts_cudnn_makes_another_environment(job, searched, cache):
    assert job("forward()", CUDNN_CONV_WSCAP_DBG=1).summary == "cuDNN: 0 hits, 1 search"
    restrictions = {each.tags.get("restricted") for each in cache.environments()}
    assert restrictions == {None, "CUDNN_CONV_WSCAP_DBG=1"}


def test_a_pin_is_run_even_if_no_search_would_time_it(job, searched, cli):
    assert "0" not in searched
    cli("pin", *SHAPES, "--algo-id", 0, "--workspace", 0)
    pinned = job("spy(forward)", OFF, "in_threads(lambda: spy(forward))")
    assert list(map(chosen, pinned.said)) == ["0", "0"]
    assert pinned.summary == "cuDNN: 2 hits, 0 searches"


def test_a_running_job_keeps_the_engine_that_it_was_served(start, searched, cli):
    running = start("forward()", "wait()", "in_threads(lambda: spy(forward))")
    running.until_it_waits()
    cli("pin", *SHAPES, "--name", searched[3])
    running.resume()
    assert chosen(*running.finish().said) == searched[0]


def test_blocked_engines_are_left_out_of_hits_misses_and_searches(job, searched, cli):
    script = "spy(forward)", "spy(lambda: forward(9))", OFF, "spy(lambda: forward(10))"
    blocked = {number(searched[0]), number(chosen(*job(OFF, "spy(lambda: forward(10))").said))}
    for engine in blocked:
        cli("block", "--algo-id", engine)
    for calls in job(*script).said:
        assert names(calls, "ran")
        assert not blocked & set(map(number, names(calls, "ran")))


@pytest.mark.parametrize("benchmark", [True, False])
def test_a_blocked_engine_runs_if_nothing_else_works(job, searched, cli, benchmark):
    engine = number(searched[0])
    cli("block", "--algo-id", engine)
    script = f"cudnn.benchmark = {benchmark}", "spy(lambda: forward(9))"
    done = job(*script, SPY_NO_BUILD=f"!({engine}|{engine}{{*)")
    assert number(chosen(*done.said)) == engine
    assert "only blocked engines work for forward f32 NCHW 9x64x28x28" in done.stderr


def test_the_commands_take_the_entries(job, searched, cli):
    cli("freeze", before := uuid.uuid4().hex)
    job("forward()", "forward(16)")
    [stats] = json.loads(cli("stats", "--json").stdout)["environments"]
    assert (stats["entries"], stats["hits"]) == (2, 1)
    assert searched[0] in cli("list").stdout
    assert "16x64x28x28" in cli("diff", "--to-namespace", before, status=None).stdout
    assert re.search(r"\d+{k", cli("suggest", "--input", "12x64x28x28", *SHAPES[2:]).stdout)


def test_two_unlike_gpus_in_one_process_each_get_their_own(job, cache, on_stand_in):
    script = "spy(forward)", "spy(lambda: forward(device='cuda:1'))"
    cold = job(*script, STAND_IN_GPUS="01", **on_stand_in)
    assert [each.device.split()[1][:4] for each in cache.environments()] == ["A100", "H100"]
    swapped = job(*script, STAND_IN_GPUS="10", SPY_SEED=2, **on_stand_in)
    assert swapped.summary == "cuDNN: 2 hits, 0 searches"
    assert list(map(chosen, swapped.said)) == list(map(chosen, cold.said))[::-1]


def test_an_environment_that_the_options_leave_out_is_left_alone(job, searched):
    done = job("spy(forward)", options=["--library", "miopen"])
    assert len(names(*done.said, "timed")) == 10
    assert "cuDNN" not in done.summary


def test_anything_but_one_convolution_passes_through(job, cache):
    script = (
        "x, w, b = (torch.randn(s).cuda().half() for s in [(8, 64, 28, 28), (64, 64, 3, 3), 64])",
        "spy(lambda: torch.cudnn_convolution_relu(x, w, b, (1, 1), (1, 1), (1, 1), 1))",
        "from torch.nn.attention import sdpa_kernel, SDPBackend",
        "q = torch.randn(2, 4, 128, 64).cuda().half()",
        "del os.environ['SPY_NO_COMPILE']",
        "with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):",
        "    spy(lambda: nn.functional.scaled_dot_product_attention(q, q, q))",
    )
    ours, stock = job(*script), job(*script, CONVCACHE_CUDNN=0)
    assert all(names(calls, "ran") for calls in stock.said)
    assert ours.said == stock.said
    assert cache.environments() == []


def test_an_operator_with_settings_of_its_own_is_not_recorded(job, cache):
    done = job(
        "x, w = torch.randn(8, 64, 28, 28).cuda(), torch.randn(64, 64, 3, 3).cuda()",
        "spy(lambda: torch.cudnn_convolution(x, w, (1, 1), (1, 1), (1, 1), 1, True, False, False))",
    )
    assert names(*done.said, "timed")
    assert [entry for each in cache.environments() for entry in cache.entries(each)] == []


def test_a_job_with_benchmark_off_is_told_how_to_fill_the_cache(job, cache):
    ours, stock = job(OFF, "spy(forward)"), job(OFF, "spy(forward)", CONVCACHE_CUDNN=0)
    assert ours.said == stock.said
    assert ours.stderr == (
        "convcache: cuDNN: 0 hits, 0 searches, 1 miss."
        " To fill the cache, run once with torch.backends.cudnn.benchmark = True.\n"
    )


def test_a_miss_counts_once_though_pytorch_makes_its_graph_again(job):
    done = job(OFF, "cudnn.allow_tf32 = False", "forward(6)")
    assert done.summary == "cuDNN: 0 hits, 0 searches, 1 miss"


@pytest.mark.parametrize(("option", "is_told"), [("", True), (0, False)])
def test_a_job_without_the_option_is_told_of_it(start, option, is_told):
    running = start("forward()", "wait()", CONVCACHE_CUDNN=option)
    running.until_it_waits()
    time.sleep(3)  # `run` looks at a process once a second, and at its libraries less often.
    running.resume()
    assert ("add --cudnn to cache its engines" in running.finish().last_line) == is_told


REPRODUCIBLE = OFF, "cudnn.deterministic = True", "spy(forward)"


def test_a_reproducible_job_gets_only_pins_and_frozen_namespaces(
    job, stored, cache, cli, namespace
):
    alone = chosen(*job(*REPRODUCIBLE, CONVCACHE_CUDNN=0).said)
    assert job(*REPRODUCIBLE).summary == "cuDNN: 0 hits, 0 searches, 1 miss"
    assert Session.of(cache).bulk().environments_with_misses() == []

    tuned = chosen(*job("cudnn.deterministic = True", "spy(forward)").said)
    assert chosen(*job(*REPRODUCIBLE).said) == alone != tuned
    cli("freeze", frozen := f"{namespace}-frozen")
    assert chosen(*job(*REPRODUCIBLE, CONVCACHE_NAMESPACE=frozen).said) == tuned
    cli("block", "--algo-id", number(alone))
    assert number(chosen(*job(*REPRODUCIBLE).said)) != number(alone)
    cache.pin(stored.environment, stored.problem, stored.candidates()[tuned].algorithm)
    assert chosen(*job(*REPRODUCIBLE).said) == tuned


def test_a_restricted_job_hits_after_a_block(job, cli, cache):
    script, restricted = "spy(lambda: forward(6, torch.half))", {"CUDNN_CONV_WSCAP_DBG": 256}
    winner = number(chosen(*job(script, **restricted).said))
    job(script)
    cli("block", "--algo-id", winner)
    done = job(script, **restricted)
    assert done.summary == "cuDNN: 1 hit, 0 searches"
    assert number(chosen(*done.said)) != winner


def test_an_errata_file_counts_by_its_rules_and_not_by_its_path(job, tmp_path):
    def run_with(path, engine, indent=None):
        rule = {"rule_id": path, "operation": "ConvFwd", "engine": engine}
        rules = [rule | {"cudnn_version_start": 9000, "cudnn_version_end": -1}]
        (tmp_path / path).write_text(json.dumps({"version": 1, "rules": rules}, indent=indent))
        return job("spy(forward)", CUDNN_ERRATA_JSON_FILE=path)

    winner = int(number(chosen(*run_with("a.json", 900).said)))
    assert run_with("b.json", 900, indent=2).summary == "cuDNN: 1 hit, 0 searches"
    assert run_with("a.json", winner).only_summary == "cuDNN: 0 hits, 1 search"
    assert run_with(str(tmp_path / "c.json"), winner).only_summary == "cuDNN: 1 hit, 0 searches"


def test_a_plan_that_pytorchs_own_errata_drop_does_not_count_as_lacking_room(job, stored):
    script = "train(nn.Conv3d(64, 64, 3, padding=1), 2, 64, 16, 32, 32, dtype=torch.bfloat16)"
    assert job(script).summary == "cuDNN: 0 hits, 3 searches"
    assert [entry.tuned_under.HasField("widest") for entry in stored.entries] == [False] * 3
    assert job(script, SPY_SEED=2).summary == "cuDNN: 3 hits, 0 searches"


@pytest.mark.skipif(not cuda.HAS_GPU, reason="needs a GPU")
def test_cuda_graphs_and_compiled_models_are_served(job, searched):
    done = job(
        "x, w = torch.randn(8, 64, 28, 28).cuda(), torch.randn(64, 64, 3, 3).cuda()",
        "conv = lambda: nn.functional.conv2d(x, w, padding=1)",
        "in_threads(lambda: spy(torch.compile(conv, backend='aot_eager')))",
        OFF,
        "forward(9)",
        "graph = torch.cuda.CUDAGraph()",
        "with torch.cuda.graph(graph):",
        "    spy(lambda: globals().update(y=conv()))",
        "graph.replay()",
        "check(y, nn.functional.conv2d(x.cpu(), w.cpu(), padding=1))",
    )
    assert list(map(chosen, done.said)) == searched[:1] * 2


def test_the_last_line_names_the_setting_that_caused_a_search(searched, job):
    done = job("cudnn.allow_tf32 = False", "forward()")
    assert done.last_line.endswith("Stored 1 result. Main cause: stored with TF32 on.")


def test_the_last_line_says_nothing_of_another_vendors_entries(job, cli, tmp_path):
    cli("import", write_database(tmp_path))
    assert re.fullmatch(
        r"cuDNN: 0 hits, 1 search. Spent [\d.]+ s searching. Stored 1 result.",
        job("forward()").last_line,
    )


def test_cudnns_old_interface_is_warned_of(job):
    done = job("pass", TORCH_CUDNN_V8_API_DISABLED=1)
    assert "warning: TORCH_CUDNN_V8_API_DISABLED=1" in done.stderr


def test_an_operator_with_its_own_benchmark_argument_gets_its_own_advice(job):
    tensors = "x, w = (torch.empty(n, 24, 3, 3, 3, device='cuda') for n in (2, 24))"
    done = job(tensors, "torch.cudnn_convolution(x, w, *[(1, 1, 1)] * 3, 1, False, False, True)")
    assert "that operator's own benchmark argument" in done.last_line
    assert "Saved" not in done.last_line


def test_cards_of_one_name_are_told_apart_by_their_sms_and_older_entries_still_hit(
    job, searched, cli, cache, stored, on_stand_in
):
    whole, text = stored.environment, cli("export", "--output", "-").stdout
    assert job("forward()", STAND_IN_SMS=60, **on_stand_in).summary == "cuDNN: 0 hits, 1 search"
    assert {each.tags["sms"] for each in cache.environments()} == {whole.tags["sms"], "60"}

    Path("old.jsonl").write_text(re.sub(r',"sms":"\d+"', "", text))
    cli("import", "old.jsonl", namespace=(old := f"{cache.namespace}-old"))
    assert job("forward()", CONVCACHE_NAMESPACE=old).summary == "cuDNN: 1 hit, 0 searches"
