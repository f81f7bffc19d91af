"""Simulates a slow link, by forwarding two ports to another loopback address."""

import contextlib
import socket
import threading
import time

OUTER, INNER = "127.0.0.1", "127.0.0.2"
_BURST_SECONDS = 0.002


class Throttle:
    """Limits all traffic towards the engine to one shared rate, in bytes a second.

    With a `server`, it forwards to that address instead, and limits the answers too.
    """

    def __init__(self, rate: float, server: tuple[str, int] | None = None) -> None:
        self._server = server
        self._rate, self._free_at, self._lock = rate, 0.0, threading.Lock()
        listeners = [socket.create_server((OUTER, 0)) for _ in range(2)]
        self.port, self.data_port = (int(listener.getsockname()[1]) for listener in listeners)
        for listener in listeners:
            threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, caller: socket.socket) -> None:
        address = self._server or (INNER, caller.getsockname()[1])
        with contextlib.suppress(OSError), caller, socket.create_connection(address) as engine:
            answers = engine, caller, self._server is not None
            back = threading.Thread(target=self._pump, args=answers, daemon=True)
            back.start()
            self._pump(caller, engine, True)
            back.join()

    def _pump(self, source: socket.socket, sink: socket.socket, is_slow: bool) -> None:
        buffer = memoryview(bytearray(256 << 10))
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while size := source.recv_into(buffer):
                if is_slow:
                    self._wait_for(size)
                sink.sendall(buffer[:size])
            sink.shutdown(socket.SHUT_WR)

    def _wait_for(self, size: int) -> None:
        with self._lock:
            start = max(self._free_at, time.perf_counter() - _BURST_SECONDS)
            self._free_at = due = start + size / self._rate
        time.sleep(max(0.0, due - time.perf_counter()))
