"""Beside the real TensorFlow, in one process."""

import importlib
import os
import pickle
import warnings

import pytest

from convcache import Problem
from support.docs import code_blocks
from support.samples import algo_id, conv, timed


@pytest.fixture(scope="module")
def tf():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("tensorflow", reason="needs TensorFlow")


@pytest.fixture(scope="module")
def ours(tf):
    return importlib.import_module("convcache.tensorflow")


@pytest.fixture
def config(tf):
    return tf.compat.v1.ConfigProto


@pytest.fixture
def registered(tf):
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    return get_registered_kernels_for_op


@pytest.fixture
def on_cpu(tf, ours, registered):
    return ours.choose_kernel(registered("Conv2D"), "Conv2D", "CPU", {"T": tf.float32})


def test_a_real_convolution_is_tuned_and_served(tf, ours, config, on_cpu, connect):
    settings = config(operation_timeout_in_ms=60_000, rpc_options={"compression_algorithm": "gzip"})
    assert ours.connect_options(settings) == {"timeout": 60, "compression": "gzip"}
    assert ours.connect_options(config()) == {}
    cache, env = connect(**ours.connect_options(settings)), ours.environment(settings, on_cpu)
    problem = Problem.convolution((1, 2, 8, 8), (4, 2, 3, 3), layout="NHWC")

    def tune(_):
        output = tf.nn.conv2d(tf.ones((1, 8, 8, 2)), tf.ones((3, 3, 2, 4)), 1, "VALID")
        assert output.shape == (1, 6, 6, 4)
        return [timed(3, 1e-3)]

    assert algo_id(cache.get_or_tune(env, problem, tune)) == 3
    assert algo_id(pickle.loads(pickle.dumps(cache)).lookup(env, problem)) == 3
    assert cache.lookup(env, conv()) is None


@pytest.mark.parametrize(
    "op", ["Conv2D", "Conv3D", "Conv2DBackpropFilter", "DepthwiseConv2dNative"]
)
def test_there_is_a_kernel_just_where_tensorflow_finds_one(tf, ours, registered, op):
    from tensorflow.python.util._pywrap_kernel_registry import TryFindKernelClass

    outcomes = set()
    for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.string):
        node = tf.compat.v1.NodeDef(
            op=op, device="/CPU:0", attr={"T": {"type": dtype.as_datatype_enum}}
        )
        try:
            found = ours.choose_kernel(registered(op), op, "CPU", node.attr).op == op
        except ValueError:
            found = False
        assert found == bool(TryFindKernelClass(node.SerializeToString()))
        outcomes.add(found)
    assert outcomes == {True, False}


def test_priority_label_and_the_default_device(tf, ours, registered):
    def kernel(device_type, priority=0, label="", **allowed):
        constraint = [{"name": "A", "allowed_values": {"list": allowed}}] * bool(allowed)
        fields = {"device_type": device_type, "priority": priority, "label": label}
        return {"op": "Op", "constraint": constraint, **fields}

    kernels = type(registered("Conv2D"))(
        kernel=[
            kernel("GPU", 1, s=[b"x", b"y"]),
            kernel("GPU", 1, s=[b"y", b"z"]),
            kernel("GPU", 2, s=[b"z"]),
            kernel("GPU", 9, "special"),
            kernel("DEFAULT", 5, type=[1, 2]),
        ]
    )

    def choose(label="", **value):
        attrs = {"A": tf.compat.v1.AttrValue(**value)}
        return list(kernels.kernel).index(
            ours.choose_kernel(kernels, "Op", "GPU", attrs, label=label)
        )

    assert [choose(s=b"x"), choose(s=b"z"), choose("special", s=b"x")] == [0, 2, 3]
    assert choose(type=1) == choose(list={"type": [2, 1]}) == 4
    with pytest.raises(ValueError, match="several"):
        choose(s=b"y")
    for value in ({"i": 1}, {"f": 1.0}, {"list": {"type": [1, 3]}}):
        with pytest.raises(ValueError, match="no Op kernel"):
            choose(**value)
    with pytest.raises(ValueError, match="lacks 'A'"):
        ours.choose_kernel(kernels, "Op", "GPU", {})


def test_only_what_changes_timings_is_in_the_environment(tf, ours, config, on_cpu, monkeypatch):
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    env, cores = ours.environment(config(), on_cpu), len(os.sched_getaffinity(0))
    assert (env.library, env.version) == ("tensorflow", tf.__version__)
    assert env.tags == {"kernel": "Conv2D T=float32", "device_type": "CPU", "threads": str(cores)}
    named = {"session_metadata": {"name": "job"}}
    same = config(intra_op_parallelism_threads=cores, log_device_placement=True, experimental=named)
    assert ours.environment(same, on_cpu) == env
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "77")
    assert ours.environment(config(), on_cpu).tags["threads"] == "77"
    assert ours.environment(same, on_cpu) == env


def test_an_accelerator_needs_its_name_and_no_thread_count(ours, config, on_cpu):
    on_cpu.device_type = "GPU"
    with pytest.raises(ValueError, match="device must name"):
        ours.environment(config(), on_cpu)
    env = ours.environment(config(), on_cpu, device="H100", tags={"cudnn": "9.23.0"})
    assert env.tags.keys() == {"kernel", "device_type", "tf32", "cudnn"}
    with pytest.raises(ValueError, match="config must be ConfigProto"):
        ours.environment(on_cpu, config())


def test_a_tpu_goes_by_its_mesh_and_not_by_who_holds_which_core(ours, config, on_cpu):
    from tensorflow.core.protobuf.tpu.topology_pb2 import TopologyProto

    def environment(tasks, coordinates):
        topology = TopologyProto(
            mesh_shape=[1, 1, 1, 2],
            num_tasks=tasks,
            num_tpu_devices_per_task=2 // tasks,
            device_coordinates=coordinates,
            tpu_hardware_feature={"embedding_feature": "V2"},
        )
        return ours.environment(config(), on_cpu, topology, device="TPU v5p")

    on_cpu.device_type = "TPU"
    env = environment(1, [0, 0, 0, 0, 0, 0, 0, 1])
    assert (env.tags["mesh"], env.tags["embedding"]) == ("1x1x1x2", "V2")
    assert environment(2, [0, 0, 0, 1, 0, 0, 0, 0]) == env
    with pytest.raises(ValueError, match="device_coordinates has 4 numbers"):
        environment(1, [0, 0, 0, 0])


def test_the_workspace_limit(ours, config):
    def limit(fraction=0, splits=(), **options):
        virtual = {"virtual_devices": [{"memory_limit_mb": sizes} for sizes in splits]}
        gpu_options = {"per_process_gpu_memory_fraction": fraction, "experimental": virtual}
        return ours.max_workspace(config(gpu_options=gpu_options), **options)

    assert limit() is limit(device_memory=1000) is limit(splits=[[]]) is None
    assert (limit(0.25, device_memory=1000), limit(4, device_memory=1000)) == (250, 1000)
    assert limit(splits=[[1], [2, 3]], gpu=1, virtual_device=1) == 3 << 20
    with pytest.raises(ValueError, match="device_memory is required"):
        limit(0.5)
    with pytest.raises(ValueError, match="gpu must be at most 0"):
        limit(splits=[[1]], gpu=1)


def test_the_docs_example_runs(tf, server, namespace, monkeypatch):
    monkeypatch.setenv("CONVCACHE_SERVER", server.address)
    monkeypatch.setenv("CONVCACHE_NAMESPACE", namespace)
    names = {}
    exec(code_blocks("docs/sdk.md", "TensorFlow's messages")[0][1], names)
    assert (names["env"].tags["threads"], names["cache"].stats.misses) == ("8", 1)
