"""Starts real processes quickly, by forking one that has already imported what they need.

Importing the server takes over a second, and the command half a second. The tests start
each more than a hundred times.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing.connection import Connection

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "convcache._cli",
        "convcache._transport.channel",
        "convcache_server.cli",
        "psycopg",
        "pytest",  # A child imports the main module.
        "sqlalchemy.dialects.postgresql",
    ]
)


class Fork:
    """Like `Popen([sys.executable, *arguments])` with text pipes, for `-m MODULE` or a script.

    The process skips the interpreter's shutdown, so a test of how one exits needs `Popen`.
    """

    def __init__(self, *arguments, stderr=2, env=os.environ, cwd=".", start_new_session=False):
        (its_stdin, stdin), (stdout, its_stdout) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(stdin, "w"), os.fdopen(stdout)
        theirs = [Connection(each) for each in (its_stdin, its_stdout, os.dup(stderr))]
        settings = list(map(str, arguments)), dict(env), cwd, start_new_session, theirs
        self._process = _context.Process(target=_run, args=settings)
        self._process.start()
        self.pid = self._process.pid
        for each in theirs:
            each.close()

    def send_signal(self, number):
        os.kill(self.pid, number)

    @property
    def returncode(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("fork", timeout)
        return self._process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.wait()
        self.stdout.close()


def _run(arguments, variables, folder, start_new_session, files):
    if start_new_session:
        os.setsid()
    os.chdir(folder)
    for number, file in enumerate(files):
        os.dup2(file.fileno(), number)
        file.close()
    sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w", 1)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
