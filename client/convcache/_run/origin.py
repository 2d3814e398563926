"""Opens the cache that a job is served from: a server's, the local one, or a snapshot."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from convcache._client import default_source
from convcache._core import local_cache
from convcache._run.host_copy.mirror import Mirror
from convcache._snapshot import read_export
from convcache._transport.rpc_client import RpcClient


def open_server(
    server: RpcClient, folder: Path, began: float, say: Callable[[str], None]
) -> Mirror:
    """Opens the host copy of a server's cache, which lies in `folder`, or of the local cache."""
    if not (local := server.local) or not local.is_ours:
        return Mirror(server, default_source(), folder / "copy", began)
    # Without a server the copy is all that there is, so it must survive a reboot.
    mirror = Mirror(server, default_source(), local.folder.path / "copy", began)
    if not local.is_installed:
        mirror.session.fail_open.go_offline()
        say(
            "results are kept for this host's later jobs. For the other commands, and for jobs that"
            f" start together to tune once: {local_cache.INSTALL_SERVER}"
        )
    return mirror


def open_snapshot(path: Path) -> Mirror:
    """Reads a native export into a copy in memory, which never calls a server."""
    entries, digest = read_export(path), hashlib.sha256()
    # The name decides the job's paths, so jobs with other snapshots must not share it.
    for key in entries:
        digest.update(ascii(key).encode() + entries[key].SerializeToString(deterministic=True))
    digest.update(ascii(entries.blocks).encode())
    mirror = Mirror.offline(f"snapshot-{digest.hexdigest()}")
    mirror.fill(entries)
    return mirror


def send_local_results(server: RpcClient) -> None:
    """Gives the local cache's server what jobs have tuned and counted while there was none."""
    local = server.local
    if local and local.is_ours and local.is_installed and (local.folder.path / "copy").exists():
        with closing(Mirror(server, default_source(), local.folder.path / "copy")) as mirror:
            mirror.session.fail_open.flush(threading.Event())
            mirror.usage.send(older_than=0)
