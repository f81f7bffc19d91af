"""A proxy between a trainer and an engine. It listens on the same ports of another address."""

import contextlib
import re
import select
import socket
import threading


class Wire:
    """`tap(event, data)` sees all that passes, and returns what goes on.

    The events are ("ask", call), ("answer", call), and ("data", how many bytes have passed).
    """

    def __init__(self, outer, inner, tap):
        self._inner, self._tap = inner, tap
        self._open = set()
        self._doors = [socket.create_server((outer, 0)) for _ in range(2)]
        self.port, self.data_port = (door.getsockname()[1] for door in self._doors)
        self.passed = 0
        for door, serve in zip(self._doors, (self._control, self._data), strict=True):
            _start(self._accept, door, serve)

    def cut(self):
        for each in list(self._open):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        for door in self._doors:
            door.shutdown(socket.SHUT_RDWR)
            door.close()
        self.cut()

    def _accept(self, door, serve):
        with contextlib.suppress(OSError):
            while True:
                _start(self._connect, door.accept()[0], door.getsockname()[1], serve)

    def _connect(self, caller, port, serve):
        with (
            contextlib.suppress(OSError),
            caller,
            socket.create_connection((self._inner, port)) as engine,
        ):
            for each in (caller, engine):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open |= {caller, engine}
            try:
                serve(caller, engine)
            finally:
                self._open -= {caller, engine}

    def _control(self, caller, engine):
        # Between two calls, the engine's end becomes readable only if it has closed.
        while engine not in select.select([caller, engine], [], [])[0]:
            request = _message_from(caller)
            call = request.split(b" ", 2)[1].decode().removeprefix("/v1/weights").strip("/")
            engine.sendall(self._tap(("ask", call), request))
            caller.sendall(self._tap(("answer", call), _message_from(engine)))

    def _data(self, caller, engine):
        def pump(source, sink, is_tapped):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    if is_tapped:
                        self.passed += len(data)
                        data = self._tap(("data", self.passed), data)
                    sink.sendall(data)
            for each in (source, sink):
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

        back = _start(pump, engine, caller, False)
        pump(caller, engine, True)
        back.join()


def _start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _message_from(source):
    data = b""
    while True:
        head, is_whole, body = data.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
        if is_whole and len(body) >= (int(length[1]) if length else 0):
            return data
        if not (more := source.recv(1 << 16)):
            raise ConnectionError
        data += more
