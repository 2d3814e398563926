"""Sets up logging to standard error, as text or as JSON lines."""

import json
import logging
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


FORMATS = {"text": logging.Formatter("%(asctime)s %(levelname)s %(message)s"), "json": _JsonLines()}


def start_logging(format_name: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS[format_name])
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("convcache_server").setLevel(logging.INFO)
