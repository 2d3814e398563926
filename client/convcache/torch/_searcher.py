"""Races problems for `convcache tune --wanted`."""

from convcache._core.measurement import Measurement
from convcache._core.problem import Problem
from convcache._errors import CannotTuneError
from convcache.torch._conv import Conv
from convcache.torch._environment import device_or_default, environment
from convcache.torch._faults import BUSY, HostBusyError, is_out_of_memory
from convcache.torch._race import race


class TorchSearcher:
    def __init__(self, device: str | None, max_workspace: int | None) -> None:
        self._device = device_or_default(device)
        self._limit, self.environment = max_workspace, environment(self._device)

    def search(self, problem: Problem) -> list[Measurement]:
        if (conv := Conv.from_problem(problem, self._device)) is None:
            raise CannotTuneError("it is not one plain convolution in floating point")
        try:
            return race(conv, self._limit)
        except HostBusyError:
            raise CannotTuneError(BUSY) from None
        except RuntimeError as error:
            cause = "it does not fit in memory" if is_out_of_memory(error) else repr(error)
            raise CannotTuneError(cause) from None
