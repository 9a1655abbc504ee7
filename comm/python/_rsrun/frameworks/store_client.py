"""Passes a value through the job's store, for a program that has no torch."""

from __future__ import annotations

import os
import socket
import struct

VALIDATE = b"\x00\xce\xf7\x85\x3c"
SET, GET, WAIT = b"\x01", b"\x03", b"\x06"
LENGTH = struct.Struct("=Q")


def put(key: bytes, value: bytes) -> None:
    # The answer shows that the store has taken the value.
    request(SET + counted(key) + counted(value), key, timeout=None)


def wait_for(key: bytes, timeout: float) -> bytes:
    return request(b"", key, timeout)


def request(first: bytes, key: bytes, timeout: float | None) -> bytes:
    address = os.environ["RSRUN_MASTER_ADDR"], int(os.environ["RSRUN_MASTER_PORT"])
    with socket.create_connection(address, timeout) as store, store.makefile("rb") as answers:
        store.sendall(VALIDATE + first + WAIT + LENGTH.pack(1) + counted(key))
        if not answers.read(1):
            raise ConnectionError(f"the job's store at {address[0]}:{address[1]} has closed the connection")
        store.sendall(GET + counted(key))
        return answers.read(LENGTH.unpack(answers.read(LENGTH.size))[0])


def counted(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data
