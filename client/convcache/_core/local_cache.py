"""What the local cache's server and its clients agree on."""

import json
from typing import NamedTuple

from convcache.v1 import service_pb2 as rpc

ADDRESS = "local"

DATABASE, LISTINGS = "convcache.db", "listings.json"
"""Files in the data folder, which is the server's working directory."""
SOCKET = "convcache-local.sock"
USERS = "users"
"""A file beside the socket. Clients lock and touch it, and the server stops once none does."""

SERVER_MODULES = (
    *("alembic", "flask", "grpc_health", "grpc_reflection"),
    *("prometheus_client", "sqlalchemy", "waitress"),
)
"""What the extra 'server' installs."""
INSTALL_SERVER = "pip install 'convcache[server]'"


def is_local(address: str) -> bool:
    """Returns whether an address is "local", or the socket of a local cache's server."""
    return address == ADDRESS or (address.startswith("unix:") and address.endswith(f"/{SOCKET}"))


class Listings(NamedTuple):
    """What the server would list, saved as it stops, so that a job need not wait for its start."""

    written_ns: int
    """When the database was last written. The listings hold for as long as that is so."""
    namespaces: rpc.ListNamespacesResponse
    environments: dict[str, rpc.ListEnvironmentsResponse]

    def to_json(self) -> str:
        listed = {name: each.SerializeToString().hex() for name, each in self.environments.items()}
        return json.dumps([self.written_ns, self.namespaces.SerializeToString().hex(), listed])

    @classmethod
    def from_json(cls, text: str) -> "Listings":
        written_ns, namespaces, listed = json.loads(text)
        environments = {
            name: rpc.ListEnvironmentsResponse.FromString(bytes.fromhex(each))
            for name, each in listed.items()
        }
        names = rpc.ListNamespacesResponse.FromString(bytes.fromhex(namespaces))
        return cls(written_ns, names, environments)
