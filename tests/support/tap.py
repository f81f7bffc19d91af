"""A proxy on loopback that records, damages, slows or stalls what passes."""

import contextlib
import math
import socket
import threading
import time

TAP = "127.0.0.2"


class Tap:
    """Forwards ports of another loopback address, and keeps all that passes in each direction."""

    def __init__(self, stack, bytes_a_second=math.inf, stalls_after=math.inf):
        self._stack, self.streams, self.damages = stack, [], False
        self._bytes_a_second, self._stalls_after = bytes_a_second, stalls_after
        self._is_closed = threading.Event()
        stack.callback(self._is_closed.set)

    def forward(self, port, to=None):
        server = self._stack.enter_context(socket.create_server((TAP, port)))
        self._stack.callback(server.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=(server, to or port), daemon=True).start()

    def url_of(self, engine, *data_ports):
        for port in (int(engine.url.rsplit(":")[-1]), *data_ports):
            self.forward(port)
        return engine.url.replace("127.0.0.1", TAP)

    def has_seen(self, text):
        return any(text in stream for stream in self.streams)

    def _accept(self, server, port):
        with contextlib.suppress(OSError):
            while True:
                ends = server.accept()[0], socket.create_connection(("127.0.0.1", port))
                threading.Thread(target=self._join, args=ends, daemon=True).start()

    def _join(self, near, far):
        with near, far:
            (back := threading.Thread(target=self._copy, args=(far, near), daemon=True)).start()
            self._copy(near, far)
            back.join()

    def _copy(self, source, target):
        self.streams.append(stream := bytearray())
        with contextlib.suppress(OSError):
            while piece := bytearray(source.recv(1 << 16)):
                if self.damages and len(stream) > 100_000:
                    piece[-1] ^= 1
                    self.damages = False
                stream += piece
                time.sleep(len(piece) / self._bytes_a_second)
                if len(stream) > self._stalls_after:
                    self._is_closed.wait()
                target.sendall(piece)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)
