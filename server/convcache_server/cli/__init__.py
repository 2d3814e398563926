"""The `convcache-server` command."""

import click

from convcache_server.cli import databases, serve, tokens


@click.group()
@click.version_option(package_name="convcache")
def cli() -> None:
    """Keeps convolution autotuning results in SQL, and serves them over gRPC."""


for _command in (
    serve.serve,
    tokens.token,
    databases.migrate_command,
    databases.backup,
    databases.restore_command,
    databases.copy_command,
):
    cli.add_command(_command)
