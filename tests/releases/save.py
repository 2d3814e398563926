"""Saves what this release stores, for later ones to open. `make save-release` runs it."""

import gzip
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from servers import find_postgres
from support import xla
from support.miopen import FIND_LINES, KEY, PERF_LINES, write_database
from support.postgres import Postgres, dump
from support.processes import CONVCACHE, Server, administer, new_token, run


def fill(address, scratch):
    def convcache(*arguments):
        return run(*CONVCACHE, "--server", address, *arguments, check=True).stdout

    queue = "--like-version", "3_2_0_abc", "--queue"
    old = xla.write(
        scratch / "old.pb", xla.legacy(xla.engine(28)), xla.legacy({"gemm": {}}, xla.FUSION)
    )
    new = xla.write(scratch / "new.pb", xla.new(xla.engine(1, tuning_knobs={2: 4})))
    convcache("import", write_database(scratch, lines=FIND_LINES + PERF_LINES), old, new)
    for command in (
        ["record", KEY, "--name", "Crashes", "--failed", "--source", "host"],
        ["pin", KEY, "--name", "GemmFwdRest"],
        ["block", "--name", "ConvBinWinogradRxSf3x2"],
    ):
        convcache(*command, "--library", "miopen")
    convcache("block", "--source", "broken")
    convcache("wanted", "--library", "miopen", "--version", "next", *queue)
    convcache("block", "--everywhere", "--library", "xla", "--algo-id", "99", "--reason", "NaN")
    convcache("run", "--job", "saved", "--folder", scratch / "run", "--no-preload", "--", "true")
    convcache("jobs")  # That makes the server save the job's report.
    convcache("freeze", "frozen")
    return convcache("export", "--output", "-")


if __name__ == "__main__":
    folder = Path(__file__).with_name(version("convcache"))
    folder.mkdir()
    build = "build", "--path", "protos/convcache/v1", "--exclude-source-info"
    run(Path(sys.executable).with_name("buf"), *build, "-o", folder / "protos.binpb", check=True)
    with tempfile.TemporaryDirectory() as name:
        scratch, url = Path(name), f"sqlite:///{name}/live.db"
        (folder / "reader.token").write_text(new_token(url, "read", name="reader") + "\n")
        with Server(url, "--http", "off") as server:
            (folder / "export.jsonl").write_text(fill(server.address, scratch))
        administer("backup", scratch / "saved.db", "--database", url)
        (folder / "sqlite.db.gz").write_bytes(gzip.compress((scratch / "saved.db").read_bytes()))
        postgres = Postgres(find_postgres())
        try:
            administer("copy", target := postgres.new_database(), "--database", url)
            (folder / "postgresql.sql").write_text(dump(postgres, target))
        finally:
            postgres.close()
