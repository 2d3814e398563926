"""Starts `convcache-server`, or names the extra to install if a dependency is missing."""

import sys

_FROM_THE_EXTRA = {
    "alembic",
    "flask",
    "prometheus_client",
    "waitress",
    "grpc_health",
    "grpc_reflection",
    "sqlalchemy",
}


def main() -> None:
    try:
        from convcache_server.cli import cli
    except ModuleNotFoundError as error:
        if error.name not in _FROM_THE_EXTRA:
            raise
        sys.exit(
            "Error: convcache-server needs the extra 'server'."
            " In a checkout of convcache, run: pip install '.[server]'"
        )
    cli(prog_name="convcache-server")


if __name__ == "__main__":
    main()
