"""Runs what the docs show."""

import os
import re
import signal
import subprocess
from contextlib import suppress

from support.samples import ROOT


def code_blocks(page, heading=None):
    """Returns the language and text of each code block in a page, or in one section of it."""
    text = (ROOT / page).read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands_in(page, heading=None):
    """Returns all the shell commands of a page, or of one section, as one script."""
    return "".join(code for language, code in code_blocks(page, heading) if language == "sh")


def run_sdk_example(programs, folder):
    """Runs the first example of the SDK's page, and returns what it printed.

    Only the port differs from what a user gets: the server picks a free one.
    """
    blocks = code_blocks("docs/sdk.md", "A first example")
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "CONVCACHE_LISTEN": "127.0.0.1:0",
    }
    options = {"cwd": folder, "env": environment, "text": True, "stdout": subprocess.PIPE}
    (_, start), *rest = blocks
    with subprocess.Popen(["sh", "-ec", start], start_new_session=True, **options) as shell:
        try:
            environment["CONVCACHE_SERVER"] = shell.stdout.readline().split()[-1]
            runners = {"python": ["python", "-c"], "sh": ["sh", "-ec"]}
            return "".join(
                subprocess.run([*runners[language], code], check=True, **options).stdout
                for language, code in rest
                if language in runners
            )
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
