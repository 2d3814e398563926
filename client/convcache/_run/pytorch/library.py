"""Has `import torch` start `convcache.torch.tuning` in a job, and sums up what that did."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from convcache import Client
from convcache._display.units import plural
from convcache._run.pytorch import autoload
from convcache._run.tally import Outcome, Tally

_MODULE = "_convcache_autoload"
_NEVER_STARTED = (
    "--tune-torch did nothing: no process imported PyTorch with our folder on its PYTHONPATH, and"
    " with TORCH_DEVICE_BACKEND_AUTOLOAD on"
)


class Loader:
    def __init__(
        self, slot: Path, cache: Client, budget: float, warn: Callable[[str], None]
    ) -> None:
        self._folder, self._cache, self._budget, self._warn = slot / "python", cache, budget, warn
        self._began = time.time()

    def prepare(self, variables: dict[str, str]) -> None:
        """Installs a distribution in a folder. PyTorch calls its entry point, as for a backend."""
        if os.pathsep in str(self._folder):
            raise OSError(f"PYTHONPATH cannot name {self._folder}; give another --folder")
        info = self._folder / f"{_MODULE[1:]}-0.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_MODULE[1:]}\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[torch.backends]\nconvcache = {_MODULE}:start\n")
        shutil.copyfile(autoload.__file__, self._folder / f"{_MODULE}.py")
        (self._folder / autoload.EVENTS).write_bytes(b"")
        paths = filter(None, (variables.get("PYTHONPATH"), str(self._folder)))
        variables |= {
            "PYTHONPATH": os.pathsep.join(paths),
            "CONVCACHE_SERVER": self._cache.address,
            "CONVCACHE_NAMESPACE": self._cache.namespace,
            autoload.BUDGET: str(self._budget),
        }

    def summary(self) -> str:
        """Returns what became of the job's problems, or an empty string if it had none."""
        counts, last_change = Counter[str](), 0.0
        with (self._folder / autoload.EVENTS).open(errors="replace") as lines:
            for when, _, event in (line.rstrip().partition(" ") for line in lines):
                counts[event] += 1
                last_change = float(when) - self._began if event == "change" else last_change
        for event in counts:
            if event.startswith("failed "):
                self._warn(f"--tune-torch {event.replace(' ', ' in the job: ', 1)}")
        if not counts:
            self._warn(_NEVER_STARTED)

        tally = Tally("PyTorch")
        tally.counts += {
            Outcome.HIT: counts["hit"] + counts["late hit"],
            Outcome.SEARCH: counts["search"],
            Outcome.MISS: counts["miss"] - counts["late hit"] - counts["search"],
        }
        changes = plural(counts["change"], "change")
        last = f", {changes} of algorithm, the last after {last_change:,.0f} s"
        return f"{tally}{last if counts['change'] else ''}"
