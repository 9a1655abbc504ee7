"""`rsrun store`, through PyTorch's client and through raw sockets."""

import contextlib
import random
import select
import socket
import struct
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from harness import PATIENCE, PYTHONS, RSRUN, rsrun, run, started

GREETING = struct.pack("=BI", 0, 0x3C85F7CE)
PING = b"\x0dping"
MIB = 1 << 20


class Server:
    def __init__(self, process):
        self.pid, self.stderr = process.pid, process.stderr
        self.port = int(process.stderr.readline().rsplit(":", 1)[1])

    def client(self):
        return connect(self.port)

    def raw(self, opening=GREETING):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        connection.sendall(opening)
        return connection

    def peak_memory(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10


@pytest.fixture
def server():
    with started(RSRUN, "store", "--listen", "127.0.0.1:0") as process:
        yield Server(process)
        assert process.poll() is None


def connect(port):
    return dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=30))


def sized(data):
    return struct.pack("=Q", len(data)) + data


def read_until_closed(connection):
    received = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while part := connection.recv(MIB):
            received += part
    return received


def random_request(rng):
    """A function of a store. Queues and barriers have keys of their own, clear of libuv's defects."""
    key, other = rng.choices(["a", "b", "c", "", "/x/" * 300], k=2)
    texts = [b"", b"7", b" -12xy", b"+3", b"0x10", b"x", b"9223372036854775807", b"9" * 20, rng.randbytes(70_000)]
    value, second = rng.choices(texts, k=2)
    amount, queue, brief = rng.choice([0, 1, -5, 2**62]), rng.choice("pq"), timedelta(milliseconds=5)
    return rng.choice(
        [
            lambda store: store.set(key, value),
            lambda store: store.compare_set(key, value, second),
            lambda store: store.check([key]) and store.get(key),
            lambda store: store.add(key, amount),
            lambda store: store.check([key, other, queue]),
            lambda store: store.wait([key, other], timedelta(seconds=30) if store.check([key, other]) else brief),
            lambda store: store.num_keys(),
            lambda store: store.delete_key(key),
            lambda store: store.append(key, value),
            lambda store: store.check([key, other]) and store.multi_get([key, other, key]),
            lambda store: store.multi_set([key, other], [value, second]),
            lambda store: store.queue_push(queue, value),
            lambda store: store.queue_pop(queue, block=False),
            lambda store: store.queue_len(queue),
            lambda store: sorted(store.list_keys()),
            lambda store: (store.barrier("barrier", 1), store.get("barrier")),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_random_requests_get_the_answers_of_pytorchs_server(server, seed):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    theirs = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    clients = {port: connect(port) for port in (server.port, theirs.port)}

    def answer(port, request):
        try:
            return request(clients[port])
        except dist.DistNetworkError:
            clients[port] = connect(port)
            return "closed"
        except dist.DistStoreError as error:
            return type(error)

    rng, seen = random.Random(seed), set()
    for step in range(700):
        request = random_request(rng)
        ours = answer(server.port, request)
        assert ours == answer(theirs.port, request), step
        seen.add(ours if ours == "closed" or isinstance(ours, type) else None)
    assert seen == {None, "closed", dist.DistStoreError, dist.QueueEmptyError}


def test_blocked_clients_are_released(server):
    results = []

    def consume(client):
        client.barrier("start", 5)
        results.append((client.get("late"), client.queue_pop("work")))

    threads = [threading.Thread(target=consume, args=[server.client()]) for _ in range(4)]
    for thread in threads:
        thread.start()
    client = server.client()
    client.barrier("start", 5)
    for item in "wxyz":
        client.queue_push("work", item)
    client.set("late", "value")
    for thread in threads:
        thread.join()
    assert sorted(results) == [(b"value", item) for item in (b"w", b"x", b"y", b"z")]


@pytest.mark.parametrize("version", ["2.1", "2.11"])
def test_older_clients(server, version):
    script = f"""
import datetime, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", {server.port})
store.set("a", "1"); store.append("a", "2"); store.multi_set(["b", "c"], ["x", "y"])
try:
    store.wait(["absent"], datetime.timedelta(milliseconds=50))
except RuntimeError:
    print(store.add("a", 1), store.compare_set("b", "x", "z"), store.delete_key("c"), store.num_keys())
    print(store.multi_get(["a", "b"]), store.get("b"))
"""
    assert run(PYTHONS[version], "-c", script).stdout == "13 b'z' True 2\n[b'13', b'z'] b'z'\n"


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b"\0\xce\xf7\x85\x3d\0\0\0\0",
        GREETING + GREETING,
        GREETING + b"\x13",
        GREETING + b"\x03" + struct.pack("=Q", 8193),
        GREETING + b"\x01" + sized(b"/k") + struct.pack("=Q", 8 * MIB + 1),
        GREETING + b"\x01" + sized(b"/k") + struct.pack("=Q", 2**64 - 1),
        GREETING + b"\x06" + struct.pack("=Q", 131073),
    ],
)
def test_bad_input_closes_that_connection_only(server, request_bytes):
    bystander = server.client()
    assert read_until_closed(server.raw(request_bytes)) == b""
    assert bystander.add("alive", 1) == 1


def test_a_value_that_is_too_large_is_named(server):
    read_until_closed(server.raw(GREETING + b"\x01" + sized(b"/k") + struct.pack("=Q", 9 * MIB)))
    assert select.select([server.stderr], [], [], PATIENCE)[0]
    assert server.stderr.readline().endswith(f"a value size of {9 * MIB} is over the limit of {8 * MIB}\n")


def test_a_tls_client_gets_an_alert(server):
    assert read_until_closed(server.raw(b"\x16\x03\x01")) == bytes.fromhex("15030300020246")


def test_random_bytes_harm_no_one(server):
    rng, bystander = random.Random(1), server.client()
    for _ in range(500):
        noise = bytes(rng.choices([0, 0, 0, 0, 1, 2, 4, 6, 11, 18, 255], k=rng.randrange(1, 80)))
        server.raw(rng.choice([b"", GREETING]) + noise).close()
    assert bystander.add("alive", 1) == 1


def test_a_close_keeps_whole_requests_and_drops_a_truncated_one(server):
    whole = b"\x01" + sized(b"/whole") + sized(b"v")
    truncated = b"\x0b" + struct.pack("=Q", 2) + sized(b"/first") + sized(b"v") + sized(b"/second")
    connection = server.raw(GREETING + whole + truncated)
    connection.shutdown(socket.SHUT_WR)
    read_until_closed(connection)
    assert server.client().list_keys() == ["whole"]


def test_the_longest_list_is_served(server):
    pairs = b"".join(sized(b"/%d" % index) + sized(b"v") for index in range(131072))
    with server.raw(GREETING + b"\x0b" + struct.pack("=Q", 131072) + pairs + PING) as connection:
        assert connection.recv(4) == b"ping"
    assert server.client().num_keys() == 131072


def test_clients_that_never_read_cannot_grow_the_server(server):
    client = server.client()
    client.set("big", bytes(8 * MIB))
    assert len(client.get("big")) == 8 * MIB
    before = server.peak_memory()
    floods = [
        (b"\x03" + sized(b"/big")) * 2000,
        b"\x0a" + struct.pack("=Q", 2000) + sized(b"/big") * 2000,
        PING * 100_000,
        b"".join(b"\x06" + struct.pack("=Q", 1) + sized(b"/%01000d" % index) for index in range(1000)),
    ]
    with contextlib.ExitStack() as connections:
        for flood in floods:
            connection = connections.enter_context(server.raw())
            connection.settimeout(0.5)
            with contextlib.suppress(TimeoutError):
                for _ in range(100):
                    connection.sendall(flood)
        assert client.add("alive", 1) == 1
        assert server.peak_memory() - before < 8 * MIB


def test_a_taken_port_is_named(server):
    address = f"127.0.0.1:{server.port}"
    assert f"cannot listen on {address}" in rsrun("store", "--listen", address, code=1).stderr
