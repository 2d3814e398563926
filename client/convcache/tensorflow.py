"""Derives environments, workspace limits and client options from TensorFlow's own messages."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.kernel_def_pb2 import KernelDef, KernelList
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.tpu.topology_pb2 import TopologyProto, TPUHardwareFeature

from convcache._core import checks
from convcache._core.checks import InvalidInputError
from convcache._core.environment import Environment
from convcache._core.limits import MiB
from convcache._core.summary import format_shape
from convcache._processor import processor_name

__all__ = ["choose_kernel", "connect_options", "environment", "max_workspace"]

# The kinds of value that a kernel can constrain.
_KINDS = ("type", "s", "i", "b")


def choose_kernel(
    kernels: KernelList,
    op: str,
    device_type: str,
    attrs: Mapping[str, AttrValue | tf.DType],
    *,
    label: str = "",
) -> KernelDef:
    """Returns the kernel that TensorFlow would run for a node.

    Args:
        kernels: The registered kernels to choose from.
        op: The operation's name, such as "Conv2D".
        device_type: "CPU", "GPU" or another. Kernels registered for "DEFAULT" are the fallback.
        attrs: The node's `attr`, or a mapping such as `{"T": tf.float32}`.
        label: The kernel's label, if the node asks for one.

    Raises:
        ValueError: No kernel matches, or several share the highest priority.
    """
    checks.instance("kernels", kernels, KernelList)
    _check_mapping("attrs", attrs)
    for wanted in (device_type, "DEFAULT"):
        matching = [
            kernel
            for kernel in kernels.kernel
            if (kernel.op, kernel.device_type, kernel.label) == (op, wanted, label)
            and all(_allows(constraint, attrs) for constraint in kernel.constraint)
        ]
        if matching:
            highest = max(kernel.priority for kernel in matching)
            best, *tied = (kernel for kernel in matching if kernel.priority == highest)
            if tied:
                raise InvalidInputError(f"several {op} kernels match at priority {highest}")
            return best
    raise InvalidInputError(f"no {op} kernel on {device_type} has that label and those attrs")


def environment(
    config: ConfigProto,
    kernel: KernelDef,
    topology: TopologyProto | None = None,
    *,
    device: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> Environment:
    """Returns the environment that a kernel runs in, tagged only with what changes timings.

    Args:
        config: The session's config, which sets the number of threads.
        kernel: The kernel, as `choose_kernel` returns it.
        topology: The TPU topology, if any.
        device: The hardware's name, which no message holds. Optional for a CPU kernel.
        tags: Tags to add or override.

    Raises:
        ValueError: `device` is missing, or the topology is inconsistent.
    """
    checks.instance("config", config, ConfigProto)
    checks.instance("kernel", kernel, KernelDef)
    _check_mapping("tags", tags or {})
    found = {"kernel": _describe(kernel), "device_type": kernel.device_type}
    if kernel.device_type == "CPU":
        device = device or processor_name()
        found["threads"] = str(_threads(config))
    if kernel.device_type == "GPU":
        found["tf32"] = str(tf.config.experimental.tensor_float_32_execution_enabled()).lower()
    if topology is not None:
        found |= _topology_tags(checks.instance("topology", topology, TopologyProto))
    if not device:
        raise InvalidInputError(f"device must name the hardware of a {kernel.device_type} kernel")
    return Environment(device, "tensorflow", tf.__version__, {**found, **(tags or {})})


def max_workspace(
    config: ConfigProto, *, device_memory: int | None = None, gpu: int = 0, virtual_device: int = 0
) -> int | None:
    """Returns the bytes that a config lets TensorFlow use on a GPU, or None if it sets no limit.

    Args:
        config: The session's config.
        device_memory: The GPU's memory in bytes. Required if the config sets a fraction of it.
        gpu: The GPU's index among the visible ones.
        virtual_device: The virtual device's index within that GPU.

    Raises:
        ValueError: `device_memory` is required but missing, or an index is out of range.
    """
    options = checks.instance("config", config, ConfigProto).gpu_options
    if splits := options.experimental.virtual_devices:
        sizes = splits[checks.integer("gpu", gpu, maximum=len(splits) - 1)].memory_limit_mb
        index = checks.integer("virtual_device", virtual_device, maximum=max(len(sizes) - 1, 0))
        if sizes:
            return int(checks.duration("memory_limit_mb", sizes[index]) * MiB)
    field = "per_process_gpu_memory_fraction"
    if not (fraction := checks.duration(field, options.per_process_gpu_memory_fraction)):
        return None
    if device_memory is None:
        raise InvalidInputError(f"device_memory is required, since the config sets {field}")
    # A fraction above 1 pages memory from the host, which is too slow for a workspace.
    return int(min(fraction, 1) * checks.integer("device_memory", device_memory))


def connect_options(config: ConfigProto) -> dict[str, Any]:
    """Returns the `timeout` and `compression` that `config` sets, for `convcache.connect(**...)`.

    Raises:
        ValueError: `config` is not a `ConfigProto`.
    """
    checks.instance("config", config, ConfigProto)
    options = {}
    if config.operation_timeout_in_ms > 0:
        options["timeout"] = config.operation_timeout_in_ms / 1000
    if config.rpc_options.compression_algorithm:
        options["compression"] = config.rpc_options.compression_algorithm
    return options


def _check_mapping(field: str, value: object) -> None:
    if not isinstance(value, Mapping):
        raise InvalidInputError(f"{field} must be a mapping")


def _allows(constraint: KernelDef.AttrConstraint, attrs: Mapping[str, Any]) -> bool:
    if constraint.name not in attrs:
        raise InvalidInputError(f"attrs lacks {constraint.name!r}, which a kernel constrains")
    given = attrs[constraint.name]
    if isinstance(given, tf.DType):
        given = AttrValue(type=given.as_datatype_enum)
    checks.instance(f"attrs[{constraint.name!r}]", given, AttrValue)
    if given.WhichOneof("value") not in (*_KINDS, "list"):
        return False
    return set(_values(given)) <= set(_values(constraint.allowed_values))


def _values(attr: AttrValue) -> Iterator[tuple[str, Any]]:
    for kind in _KINDS:
        for value in [getattr(attr, kind)] if attr.HasField(kind) else getattr(attr.list, kind):
            yield kind, value


def _describe(kernel: KernelDef) -> str:
    """Returns a kernel's name, such as `Conv2D T=float32`, with its constraints sorted."""
    words = sorted(f"{each.name}={_spell(each.allowed_values)}" for each in kernel.constraint)
    return " ".join([kernel.op + (f":{kernel.label}" if kernel.label else ""), *words])


def _spell(allowed: AttrValue) -> str:
    names = (tf.as_dtype(v).name if kind == "type" else repr(v) for kind, v in _values(allowed))
    return "|".join(sorted(names))


def _threads(config: ConfigProto) -> int:
    """Returns the intra-op thread count: the config's, else the variable's, else the cores."""
    variable = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    given = config.intra_op_parallelism_threads
    return int(given or (variable.isdecimal() and int(variable)) or cores or 1)


def _topology_tags(topology: TopologyProto) -> dict[str, str]:
    """Returns a topology's tags. Device coordinates change no timing, so they are only checked."""
    expected = topology.num_tasks * topology.num_tpu_devices_per_task * len(topology.mesh_shape)
    if not topology.mesh_shape or min(topology.mesh_shape) < 1:
        raise InvalidInputError("topology.mesh_shape needs sizes from 1 up")
    if len(topology.device_coordinates) != expected:
        raise InvalidInputError(
            f"topology.device_coordinates has {len(topology.device_coordinates)} numbers,"
            f" but its tasks, devices and mesh need {expected}"
        )
    feature = topology.tpu_hardware_feature.embedding_feature
    names = {number: name for name, number in TPUHardwareFeature.EmbeddingFeature.items()}
    return {
        "mesh": format_shape(topology.mesh_shape),
        "embedding": names.get(feature, f"#{feature}"),
    }
