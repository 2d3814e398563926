"""Starts `convcache-server`, or names the extra to install if a dependency is missing."""

import sys

from convcache._core.local_cache import INSTALL_SERVER, SERVER_MODULES


def main() -> None:
    try:
        from convcache_server.cli import cli
    except ModuleNotFoundError as error:
        if error.name not in SERVER_MODULES:
            raise
        sys.exit(f"Error: convcache-server needs the extra 'server': {INSTALL_SERVER}")
    cli(prog_name="convcache-server")


if __name__ == "__main__":
    main()
