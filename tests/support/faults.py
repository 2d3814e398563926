"""Faults for a test to inflict on its own server and its own folder."""

import asyncio
import subprocess
import threading
from contextlib import suppress

import pytest


class SmallDisk:
    """A file system of its own, which a test can fill."""

    def __init__(self, path, megabytes=8):
        self.path, self._size = path, megabytes

    def __enter__(self):
        self.path.mkdir()
        mount = "mount", "-t", "tmpfs", "-o", f"size={self._size}m,mode=711", "tmpfs", self.path
        if subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("needs the right to mount a file system")
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def fill(self):
        with suppress(OSError), (self.path / "filler").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def free(self):
        (self.path / "filler").unlink()


class FaultyRelay:
    """A loopback TCP relay in front of a server, which can lag, go silent or hang up."""

    def __init__(self, target):
        self.fault = None
        self.relayed_bytes = 0
        self._port = int(target.rpartition(":")[2])
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    def __enter__(self):
        self._thread.start()
        self._ready.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self):
        self._loop, self._stop, self._writers = asyncio.get_running_loop(), asyncio.Event(), []
        async with await asyncio.start_server(self._relay, "127.0.0.1", 0) as server:
            self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
            self._ready.set()
            await self._stop.wait()
            self.fault = None
            # A client connects again as soon as it is cut off. Closing the server would stop that
            # too, but asyncio leaks a connection that it is then in the middle of accepting.
            self._loop.remove_reader(server.sockets[0].fileno())
            for _ in range(10):  # In turns of the loop, which a busy machine cannot cut short.
                for writer in self._writers:
                    writer.transport.abort()
                await asyncio.sleep(0.01)

    async def _relay(self, from_client, to_client):
        self._writers.append(to_client)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers.append(to_server)
        await asyncio.gather(
            self._pump(from_client, to_server, is_reply=False),
            self._pump(from_server, to_client, is_reply=True),
        )

    async def _pump(self, reader, writer, is_reply):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                while self.fault == "silent":
                    await asyncio.sleep(0.02)
                if self.fault == "away":
                    break
                if self.fault == "slow":
                    await asyncio.sleep(0.1)
                if is_reply and self.fault == "cut" and _holds_data_frame(data):
                    writer.write(data[: len(data) // 2])
                    break
                self.relayed_bytes += len(data)
                writer.write(data)
        writer.close()


def _holds_data_frame(data):
    """Whether these HTTP/2 frames carry a reply, so that the handshake and the call get through."""
    while len(data) >= 9:
        if data[3] == 0:
            return True
        data = data[9 + int.from_bytes(data[:3], "big") :]
    return False
