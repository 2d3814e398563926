"""Recognizes loopback addresses."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Returns whether `host` is localhost or a loopback IP.

    It resolves no name, as DNS can change.
    """
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
