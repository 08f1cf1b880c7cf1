"""A TCP proxy in front of one of the test's own servers, which fails at an exact statement."""

import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from stocktake.local.home import HOST

END_OF_STREAM = b"\x05"  # The last packet of ClickHouse's answer.


@dataclass
class Trap:
    marker: bytes
    reply_ends_with: bytes | None = None
    answer: bytes | None = None
    fired: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    forward: bool = False

    def wait(self):
        assert self.fired.wait(120), f"nothing sent {self.marker}"

    def release(self, *, forward=True):
        self.forward = forward
        self.released.set()


class Proxy:
    def __init__(self, url):
        self._server_port = urlsplit(url).port
        self._listener = socket.create_server((HOST, 0))
        self.url = url.replace(f":{self._server_port}/", f":{self._listener.getsockname()[1]}/")
        self._armed, self._traps, self._sockets = [], [], []
        self._lock = threading.Lock()
        _in_background(self._accept)

    def stall(self, marker):
        """Hold back the next request that contains `marker`, until the trap is released."""
        return self._arm(Trap(marker.encode()))

    def lose_reply(self, marker, ends_with=b""):
        """Let the next such request through, and cut the connection in place of the end of its reply."""
        return self._arm(Trap(marker.encode(), ends_with))

    def refuse(self, marker, code, message):
        """Answer the next such request with one of ClickHouse's exceptions."""
        texts = b"".join(bytes([len(text)]) + text for text in (b"DB::Exception", message.encode(), b""))
        return self._arm(Trap(marker.encode(), answer=b"\x02" + struct.pack("<i", code) + texts + b"\x00"))

    def cut(self):
        """Drop every open connection, and return how many there were."""
        with self._lock:
            sockets, self._sockets = self._sockets, []
        live = sum(each.fileno() >= 0 for each in sockets) // 2
        _shut(*sockets)
        return live

    def close(self):
        _shut(self._listener)
        self._listener.close()
        for trap in self._traps:
            trap.release(forward=False)
        self.cut()

    def _arm(self, trap):
        self._armed.append(trap)
        self._traps.append(trap)
        return trap

    def _spring(self, data):
        with self._lock:
            for trap in self._armed:
                if trap.marker in data:
                    self._armed.remove(trap)
                    return trap
        return None

    def _accept(self):
        with suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection((HOST, self._server_port)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._lock:
                self._sockets += [client, server]
            doomed = []
            _in_background(_pass_replies, server, client, doomed)
            try:
                while data := client.recv(1 << 20):
                    if (trap := self._spring(data)) and trap.reply_ends_with is not None:
                        doomed.append(trap)
                    elif trap and trap.answer:
                        client.sendall(trap.answer)
                        trap.fired.set()
                        continue
                    elif trap:
                        trap.fired.set()
                        if trap.released.wait() and not trap.forward:
                            return
                    server.sendall(data)
            finally:
                _shut(client, server)


def _pass_replies(server, client, doomed):
    with suppress(OSError):
        while data := server.recv(1 << 20):
            if doomed and data.endswith(doomed[0].reply_ends_with):
                doomed[0].fired.set()
                break
            client.sendall(data)
    _shut(client, server)


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


def _in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()
