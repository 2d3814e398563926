"""`convcache-server migrate`, `backup`, `restore` and `copy`."""

from pathlib import Path

import click

from convcache_server.cli.options import database_option, opened
from convcache_server.store import back_up, copy, migrate, restore


@click.command("migrate")
@database_option
@click.option("--to", metavar="SCHEMA", help="An earlier schema to go back to: 0004 for 0.2.0.")
def migrate_command(url: str, to: str | None) -> None:
    """Bring the database up to this release's schema. `serve` does so too."""
    with opened(url) as database:
        click.echo(f"{database} has schema {migrate(database, to)}")


@click.command()
@click.argument("path", metavar="FILE", type=Path)
@database_option
def backup(url: str, path: Path) -> None:
    """Copy a SQLite database, which may be in use, into the new FILE."""
    # The file might be a live database, perhaps the one being backed up.
    if path.exists():
        raise click.ClickException(f"{path} exists; give a new name")
    with opened(url) as database:
        back_up(database, path)
        click.echo(f"Backed {database} up to {path}.")


@click.command("restore")
@click.argument("path", metavar="FILE", type=click.Path(True, dir_okay=False, path_type=Path))
@click.option("--yes", is_flag=True, help="Do not ask.")
@database_option
def restore_command(url: str, path: Path, yes: bool) -> None:
    """Replace a SQLite database, which may be in use, with the backup in FILE."""
    with opened(url) as database:
        if not yes:
            click.confirm(f"Replace everything in {database} with {path}?", abort=True, err=True)
        restore(database, path)
        click.echo(f"Restored {path} to {database}.")


@click.command("copy")
@click.argument("target_url", metavar="TARGET_URL")
@database_option
def copy_command(url: str, target_url: str) -> None:
    """Copy the whole database into an empty one, as from SQLite to PostgreSQL."""
    with opened(url) as source, opened(target_url) as target:
        click.echo(f"Copied {source} to {target}. Entries: {copy(source, target):,}")
