"""Loads the server's TLS certificate, and the authority that signs client certificates."""

import ssl
from pathlib import Path

import grpc

from convcache_server.errors import StartupError


def server_credentials(cert: Path, key: Path, client_ca: Path | None) -> grpc.ServerCredentials:
    # gRPC reports a bad file only as a failure to bind the port, so let `ssl` name the cause.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password=b"")
    except OSError as error:
        raise StartupError(
            f"{cert} and {key} must be a PEM certificate and its unencrypted key: {error}"
        ) from None
    try:
        if client_ca:
            context.load_verify_locations(cadata=client_ca.read_text())
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"{client_ca} must hold PEM certificates: {error}") from None
    return grpc.ssl_server_credentials(
        [(key.read_bytes(), cert.read_bytes())],
        root_certificates=client_ca.read_bytes() if client_ca else None,
        require_client_auth=client_ca is not None,
    )
