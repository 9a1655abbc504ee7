"""Stands in for train.py in a pod without PyTorch. The ranks meet in the store, and go on until one gets an order."""

import os
import socket
import struct
import time

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
store.sendall(struct.pack("=BI", 0, 0x3C85F7CE))


def add(key, amount):
    store.sendall(struct.pack("=BQ", 4, len(key)) + key + struct.pack("=q", amount))
    return struct.unpack("=q", store.recv(8, socket.MSG_WAITALL))[0]


add(b"arrived", 1)
while add(b"arrived", 0) < WORLD_SIZE:
    time.sleep(0.2)
print(f"rank {RANK} of {WORLD_SIZE} has met the others", flush=True)

while not add(b"finish", int(os.path.exists("/tmp/finish"))):
    if os.path.exists("/tmp/fail"):
        raise ValueError("the loss is not a number")
    if os.path.exists("/tmp/grow"):
        hoard = b"x" * (1 << 30)
    time.sleep(0.5)
