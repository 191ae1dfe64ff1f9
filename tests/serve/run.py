"""run.py PROGRAM: drives a build of the `serve` example with OpenAI's own client. It downloads SmolLM2."""

import sys
import time

import answers
import load
from server import running

with running(sys.argv[1]) as server:
    for check in answers.CHECKS + load.CHECKS:
        started = time.monotonic()
        check(server)
        print(
            f"{check.__name__}: ok, in {time.monotonic() - started:.0f} s", flush=True
        )
