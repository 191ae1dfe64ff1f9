"""Bad and vanishing clients leave the other answers unchanged, and the server's memory level."""

import concurrent.futures
import json
import os
import pathlib
import re
import socket
import time

from server import Server

REQUESTS = 200
CLIENTS = 16
# Every tenth request is a bad one. The others repeat these many different requests.
KINDS = 7
# The memory that the allocator may keep after a round. The dropped requests' caches alone would be several times this.
MOST_GROWTH = 48 << 20


def good(server: Server, kind: int) -> list[str]:
    """The text of each choice of one of the good requests."""
    texts = [""] * (1 + kind % 2)
    extras: list[dict[str, object]] = [
        {"top_k": 40},
        {"guided_regex": "[a-z ]+"},
        {"repetition_penalty": 1.3},
    ]
    response = server.client.completions.create(
        model=server.model,
        prompt="Once upon a time" + " long" * (kind % 3),
        n=len(texts),
        seed=kind,
        max_tokens=5,
        stream=kind < 3,
        extra_body=extras[kind % 3],
    )
    for chunk in response if kind < 3 else [response]:
        for choice in chunk.choices:  # type: ignore[union-attr]
            texts[choice.index] += choice.text
    return texts


def bad(server: Server, kind: int) -> None:
    """Sends a request that is malformed or oversized, or that its client drops midway."""
    endless = {"prompt": "Count: " + "1 " * 100, "max_tokens": 7000, "ignore_eos": True}
    body, missing, status = [
        (b'{"prompt": "cut sho', 0, b"400"),
        (json.dumps({"prompt": "a" * 6_000_000}).encode(), 0, b"413"),
        (json.dumps({**endless, "stream": True}).encode(), 0, b"200"),
        (json.dumps(endless).encode(), 0, None),
        (b'{"prompt": "the rest never comes', 100, None),
    ][kind % 5]
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body) + missing}\r\n\r\n"
        connection.sendall(head.encode() + body)
        if status is None:
            time.sleep(1)
        else:
            assert connection.makefile("rb").readline().split()[1] == status


def idle_memory(server: Server) -> int:
    """The server's resident bytes, once it has stopped working. A dropped request that ran on would keep it busy."""
    folder = pathlib.Path(f"/proc/{server.pid}")

    def busy_seconds() -> float:
        user_ticks, system_ticks = (
            (folder / "stat").read_text().rsplit(")", 1)[1].split()[11:13]
        )
        return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")

    for _ in range(30):
        before = busy_seconds()
        time.sleep(1)
        if busy_seconds() - before < 0.05:
            return (
                int(
                    re.findall(r"VmRSS:\s*(\d+) kB", (folder / "status").read_text())[0]
                )
                << 10
            )
    raise AssertionError("the server is still working, although no client is left")


def under_load(server: Server) -> None:
    alone = [good(server, kind) for kind in range(KINDS)]

    def send(number: int) -> None:
        if number % 10 == 0:
            bad(server, number // 10)
        else:
            assert good(server, number % KINDS) == alone[number % KINDS], number

    memory = []
    # The first round brings the allocator and the sampler's buffers to their working size.
    for count in [50, REQUESTS]:
        with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(send, range(count)))
        memory.append(idle_memory(server))
    print(
        f"resident memory: {memory[0] >> 20} MiB before {REQUESTS} requests, and {memory[1] >> 20} MiB after"
    )
    assert memory[1] - memory[0] < MOST_GROWTH


CHECKS = [under_load]
