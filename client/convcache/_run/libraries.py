"""The libraries that `convcache run` serves. No other file imports their folders."""

import inspect
from pathlib import Path

from convcache._run.cudnn.library import Cudnn
from convcache._run.library import Library, Options
from convcache._run.miopen.library import Miopen
from convcache._run.pytorch.library import Pytorch
from convcache._run.xla.library import Xla

LIBRARIES: list[type[Library]] = [Xla, Miopen, Cudnn, Pytorch]


def hooks_for(options: Options) -> list[Path]:
    """Returns the folders whose C files make up the preloaded library."""
    return [Path(inspect.getfile(each)).parent for each in LIBRARIES if each.has_hook(options)]
