"""Decides whether a job under `--require-hits` ran on cached algorithms alone."""

import logging
from collections.abc import Callable

from convcache._run.ledger import unserved

NOT_ALL_HITS = 90
"""The exit status. Shells, sysexits.h and schedulers give this number no meaning."""


class Verdict(logging.Handler):
    """Gathers all that is logged as `unserved`."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say, self.reasons = say, dict[str, None]()
        unserved.setLevel(logging.INFO)
        unserved.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.reasons[record.getMessage()] = None

    def fails(self, heading: str) -> bool:
        """Lists the reasons against the job under a heading. Returns whether there are any."""
        if self.reasons:
            self._say(f"--require-hits: {heading}:")
        for reason in list(self.reasons):
            self._say(f"  {reason}")
        return bool(self.reasons)
