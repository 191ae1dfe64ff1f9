"""Starts the `serve` example, and gives the other files here a client of it."""

import contextlib
import dataclasses
import re
import subprocess
import sys
import threading
from collections.abc import Iterator

import openai


@dataclasses.dataclass
class Server:
    pid: int
    port: int
    client: openai.OpenAI
    model: str


@contextlib.contextmanager
def running(program: str) -> Iterator[Server]:
    """Runs `program` with its default model, on a free port of loopback."""
    command = [program, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            for line in process.stderr:
                if found := re.fullmatch(
                    r"listening on (http://127\.0\.0\.1:(\d+))\n", line
                ):
                    break
                sys.stderr.write(line)
            else:
                raise SystemExit("the server ended before it listened")
            threading.Thread(
                target=sys.stderr.writelines, args=[process.stderr], daemon=True
            ).start()
            client = openai.OpenAI(
                base_url=f"{found[1]}/v1",
                api_key="unused",
                max_retries=0,
                # A proxy in the environment must not take the traffic off loopback.
                http_client=openai.DefaultHttpxClient(trust_env=False),
            )
            yield Server(
                process.pid, int(found[2]), client, client.models.list().data[0].id
            )
            assert process.poll() is None, "the server has ended"
        finally:
            process.kill()
