"""XLA's keys and files, written for these tests."""

import json

from google.protobuf import text_format

from convcache._xla import autotuning_pb2 as xla

H100 = "CUDA: 9.0, Cores: 132, GPU clock: 1.98 GHz, Memory bandwidth: 3352 GB/s, L2 cache: 50 MB"
H100_HASH = "699b92c0fb30cb16"
FUSION = "{\n  tmp_0 = f32[8,8]{1,0} parameter(0)\n  ROOT tmp_1 = f32[8,8]{0,1} copy(tmp_0)\n}"


def key(
    result="f32[8,28,30,32]{3,2,1,0}",
    operands="f32[8,28,30,16]{3,2,1,0}, f32[32,3,3,16]{3,2,1,0}",
    attributes="window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_o01i->b01f",
    target="Forward",
    **config,
):
    """Returns an HLO key. By default it is the one that JAX prints for support/jax_job.py."""
    scales = {"conv_result_scale": 1, "leakyrelu_alpha": 0, "side_input_scale": 0}
    backend_config = {
        "cudnn_conv_backend_config": {"activation_mode": "kNone", **scales, **config},
        "device_type": "DEVICE_TYPE_INVALID",
        "force_earliest_schedule": False,
        "operation_queue_id": "0",
        "reification_cost": [],
    }
    return (
        f"({result}, u8[0]{{0}}) custom-call({operands}), {attributes},"
        f' custom_call_target="__cudnn$conv{target}",'
        f" backend_config={json.dumps(backend_config, separators=(',', ':'))}"
    )


KEY = key()
KEY_HASH = "292f259dbc9ae52a3b6a81602a3c248a"


def batch_key(batch):
    return KEY.replace("[8,", f"[{batch},")


def engine(algo_id, workspace=4096, **more):
    size = None if workspace is None else {"value": workspace}
    return {"algorithm": {"algo_id": algo_id, "workspace_size": size, **more}}


def legacy(result, hlo=KEY, version=45, cudnn="9.23.0"):
    device = f"{H100}, DNN version: {cudnn}" if cudnn else H100
    return xla.AutotuneResults.Entry(device=device, hlo=hlo, result=result, version=version)


def new(config, fingerprint=KEY_HASH, version="9.23.0", codegen="c0de", backend="CUDNN", **target):
    return xla.AutotuneEntry(
        key={
            "target": {"device": H100_HASH, "hlo_fingerprint": fingerprint, **target},
            "environment": {"codegen_version": codegen} if codegen else None,
        },
        value={
            "optimal_config": {"backend": backend, "backend_config": config},
            "optimal_backend_version": version,
        },
    )


def write(path, *entries):
    """Writes entries as XLA dumps them: all in one format, and as text if the name says so."""
    if entries and isinstance(entries[0], xla.AutotuneEntry):
        message = xla.AutotuneCache(entries=entries)
    else:
        message = xla.AutotuneResults(version=3, results=entries)
    is_binary = path.suffix == ".pb"
    path.write_bytes(
        message.SerializeToString() if is_binary else text_format.MessageToBytes(message)
    )
    return path


def load(path):
    """Returns a file's legacy entries and its new ones, as each kind of JAX reads them."""
    results, cache = xla.AutotuneResults(), xla.AutotuneCache()
    if path.suffix == ".pb":
        results.ParseFromString(path.read_bytes())
        cache.ParseFromString(path.read_bytes())
    else:
        text = path.read_text()
        text_format.Parse(text, results if text.startswith("version") else cache)
    assert results.version == 3 or not results.results
    return list(results.results), list(cache.entries)


def engine_of(entry):
    if isinstance(entry, xla.AutotuneEntry):
        return entry.value.optimal_config.backend_config.algorithm
    return entry.result.algorithm


def ids(entries):
    return [engine_of(entry).algo_id for entry in entries]
