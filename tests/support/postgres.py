"""A PostgreSQL server of the tests' own, and its tools."""

import re
import subprocess

import servers


class Postgres(servers.Postgres):
    def listen(self):
        """Restarts it with a port on loopback, and returns that address."""
        port = servers.free_port()
        options = f"-c listen_addresses=127.0.0.1 -p {port} -k {self._home}"
        self._run("pg_ctl", "restart", "-D", "data", "-w", "-l", "log", "-o", options)
        return f"127.0.0.1:{port}"

    def promote(self):
        self._run("pg_ctl", "promote", "-D", "data", "-w")

    def check(self, name):
        options = "--install-missing", "--heapallindexed"
        self._run("pg_amcheck", "-h", self._home, "-U", "tests", *options, name)

    def tool(self, program, url, *arguments, **options):
        command = [self._programs / program, "--dbname", url, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def dump(postgres, url):
    """Returns a database as SQL, without the lines that differ from one pg_dump to the next."""
    sql = postgres.tool("pg_dump", url, "--no-owner", "--inserts")
    return re.sub(r"(?m)^(--|\\|SET ).*\n|^\n", "", sql)
