"""The library's log lines as records of `logging`."""

import atexit
import functools
import logging
import os
import socket
import threading

from . import _native

MAX_LINE_BYTES = 1 << 20


@functools.cache
def use_logging() -> logging.Logger:
    """Sends the library's log lines to the logger `ccl_rs` instead of stderr, and gives that logger."""
    logger = logging.getLogger("ccl_rs")
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    writer.setblocking(False)
    _native.log_to_socket(writer.detach())

    def forward() -> None:
        while line := reader.recv(MAX_LINE_BYTES):
            logger.log(line[0], "%s", line[1:].decode(errors="replace"))

    thread = threading.Thread(target=forward, name="ccl-log", daemon=True)
    thread.start()
    owner = os.getpid()

    @atexit.register
    def finish() -> None:
        # The thread still reads what has been sent, and later lines go to stderr.
        if os.getpid() == owner:
            reader.shutdown(socket.SHUT_RD)
            thread.join()

    return logger
