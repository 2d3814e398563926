"""Runs `convcache-server` with one failing SQL statement. The file $FAULT counts down to it."""

import os
import threading
from pathlib import Path

from sqlalchemy.engine.default import DefaultDialect

from convcache_server.__main__ import main

COUNTDOWN = Path(os.environ["FAULT"])


def failing(method):
    def wrapper(dialect, *arguments):
        if threading.current_thread().name.startswith(("write", "lease")):
            left = int(COUNTDOWN.read_text()) - 1
            COUNTDOWN.write_text(str(left))
            if left == 0:
                raise dialect.loaded_dbapi.OperationalError("injected")
        return method(dialect, *arguments)

    return wrapper


for name in ("do_execute", "do_executemany", "do_execute_no_params", "do_commit"):
    setattr(DefaultDialect, name, failing(getattr(DefaultDialect, name)))
main()
