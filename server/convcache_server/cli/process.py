"""Sets up the process of a server: its log, its signals and its interpreter."""

import gc
import json
import logging
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime, timezone


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


LOG_FORMATS = {
    "text": logging.Formatter("%(asctime)s %(levelname)s %(message)s"),
    "json": _JsonLines(),
}


def set_up_process(format_name: str) -> None:
    """Starts the log, and has SIGINT and SIGTERM raise KeyboardInterrupt."""
    handler = logging.StreamHandler()
    handler.setFormatter(LOG_FORMATS[format_name])
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("convcache_server").setLevel(logging.INFO)
    # A background job ignores SIGINT, so that needs its handler too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def tune_python() -> None:
    # Each worker has a connection, and the usual soft limit on open files is 1,024.
    with suppress(ValueError):  # macOS may refuse.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A batch allocates thousands of objects and no cycles, so most collections would be wasted.
    gc.freeze()
    gc.set_threshold(50_000)
    # A look-up takes the GIL several times. During a bulk import it waits this long each time.
    sys.setswitchinterval(0.001)
