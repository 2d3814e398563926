"""Derives an environment from the PyTorch settings that change a convolution's speed or results."""

import os
from typing import Any

import torch
from torch import backends

from convcache._core.checks import InvalidInputError
from convcache._core.environment import OUR_TUNER, Environment
from convcache._processor import processor_name

DEVICE_TYPES = ("cpu", "cuda")


def environment(device: torch.device | str = "cpu") -> Environment:
    """Returns the environment that `tune` uses, given this process's current settings.

    It covers the processor or GPU, library versions, precision, determinism and thread count.

    Args:
        device: "cpu", "cuda" or "cuda:N".

    Raises:
        ValueError: torch has no such device.
    """
    device = usable_device(device)
    conv, matmul = float32_precisions(device)
    deterministic = torch.are_deterministic_algorithms_enabled()
    tags: dict[str, object] = {"conv_precision": conv, "matmul_precision": matmul}
    if device.type == "cpu":
        name = processor_name()
        tags |= {
            "threads": torch.get_num_threads(),
            "isa": backends.cpu.get_cpu_capability(),
            "onednn": os.environ.get("ONEDNN_MAX_CPU_ISA", "on")
            if backends.mkldnn.enabled
            else "off",
            "deterministic": deterministic or backends.mkldnn.deterministic,
        }
    else:
        name = torch.cuda.get_device_name(device)
        if torch.version.hip:  # The name may be just "AMD Radeon Graphics".
            properties = torch.cuda.get_device_properties(device)
            tags |= {
                "arch": properties.gcnArchName,
                "compute_units": properties.multi_processor_count,
            }
        tags |= {
            "runtime": torch.version.hip or torch.version.cuda,
            "dnn": backends.cudnn.enabled and backends.cudnn.version(),
            "benchmark": backends.cudnn.benchmark,
            "deterministic": deterministic or backends.cudnn.deterministic,
        }
    spelled = {key: str(value).lower() for key, value in tags.items()}
    return Environment(name, OUR_TUNER, str(torch.__version__), spelled)


def settings(is_cpu: bool) -> tuple[object, ...]:
    """Returns, within a microsecond or so, a value that changes whenever `environment` does."""
    flags: Any = torch._C
    precision = flags._get_fp32_precision_getter
    deterministic = flags._get_deterministic_algorithms()
    if is_cpu:
        onednn = flags._get_mkldnn_enabled(), flags._get_mkldnn_deterministic()
        precisions = precision("mkldnn", "conv"), precision("mkldnn", "matmul")
        return deterministic, onednn, precisions, torch.get_num_threads()
    cudnn = (
        flags._get_cudnn_enabled(),
        flags._get_cudnn_deterministic(),
        flags._get_cudnn_benchmark(),
    )
    return deterministic, cudnn, precision("cuda", "conv"), precision("cuda", "matmul")


def is_reproducible(is_cpu: bool) -> bool:
    """Returns whether the job has asked PyTorch for the same results in every run."""
    flags: Any = torch._C
    # Scripts set cuDNN's flags whatever their device, so those count on a CPU too.
    return bool(
        flags._get_deterministic_algorithms()
        or (flags._get_cudnn_deterministic() and not flags._get_cudnn_benchmark())
        or (is_cpu and flags._get_mkldnn_deterministic())
    )


def device_or_default(name: str | None) -> torch.device:
    return usable_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def usable_device(given: torch.device | str) -> torch.device:
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in DEVICE_TYPES:
        raise InvalidInputError(f"device must be 'cpu', 'cuda' or 'cuda:N'; got {given!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InvalidInputError(f"device is {device}, but torch sees no such GPU")
    return device


def convolves_in_tf32(device: torch.device) -> bool:
    """Returns whether a GPU's default convolution can round to TF32, where that is allowed.

    The setting is on by default, even without cuDNN and on GPUs that have no such mode.
    """
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        has_tf32 = properties.gcnArchName.startswith(("gfx94", "gfx95"))
    else:
        has_tf32 = properties.major >= 8 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return bool(has_tf32 and backends.cudnn.enabled)


def float32_precisions(device: torch.device) -> tuple[str, str]:
    """Returns the float32 precision of convolutions and matmuls: "ieee", "tf32" or "bf16"."""
    any_backends: Any = backends  # Their stubs lack these.
    if device.type == "cpu":
        settings = any_backends.mkldnn.conv, any_backends.mkldnn.matmul
    else:
        settings = any_backends.cudnn.conv, any_backends.cuda.matmul
    conv, matmul = (setting.fp32_precision.replace("none", "ieee") for setting in settings)
    return conv, matmul
