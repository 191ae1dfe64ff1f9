"""Times PyTorch and FlashInfer on the GPU benchmark's workloads, softmax included,
and PyTorch on the filters.

Usage: peers.py LOGITS.safetensors

Each line of the output is a workload, a batch, a peer and its median microseconds,
with tabs between. The method is that of benches/sampling/gpu.rs.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor
from torch_filters import filters

WIDTH = 131_072
BATCHES = (1, 32, 256)
FILTER_BATCHES = (1, 32)
ROUNDS = 21
FLUSH_BYTES = 256 << 20
FLUSHES = 8


@dataclass(frozen=True)
class Workload:
    """As in benches/sampling/workloads.rs. The defaults are off."""

    name: str
    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    is_penalized: bool = False


WORKLOADS = (
    Workload("greedy", temperature=0.0),
    Workload("T 0.8"),
    Workload("T 0.8, top-k 40, top-p 0.95", top_k=40, top_p=0.95),
    Workload("T 0.8, top-p 0.95", top_p=0.95),
    Workload("T 0.8, min-p 0.05", min_p=0.05),
    Workload("chat", top_k=40, top_p=0.95, min_p=0.05, is_penalized=True),
)

Peer = Callable[[Workload, Tensor, Tensor], Tensor]


def penalized(workload: Workload, logits: Tensor, history: Tensor) -> Tensor:
    """In f32. Each token of the history counts once, which spares the peers a count."""
    logits = logits.to(torch.float32, copy=True)
    if not workload.is_penalized:
        return logits
    seen = logits.gather(1, history)
    repeated = torch.where(seen > 0, seen / 1.1, seen * 1.1)
    return logits.scatter_(1, history, repeated - 0.2)


def pytorch(workload: Workload, logits: Tensor, history: Tensor) -> Tensor:
    """Sorts only what top-k leaves, and draws by a race, which needs no read-back."""
    if workload.temperature == 0:
        return logits.argmax(1)
    values, ids = penalized(workload, logits, history), None
    if workload.top_k:
        values, ids = values.topk(workload.top_k)
    elif workload.top_p < 1:
        values, ids = values.sort(descending=True)
    weights = (values / workload.temperature).softmax(1)
    if workload.top_p < 1:
        weights = weights * (weights.cumsum(1) - weights < workload.top_p)
    if workload.min_p:
        weights = weights * (weights >= workload.min_p * weights.amax(1, keepdim=True))
    places = (weights / torch.empty_like(weights).exponential_()).argmax(1, True)
    return (places if ids is None else ids.gather(1, places)).squeeze(1)


def flashinfer(workload: Workload, logits: Tensor, history: Tensor) -> Tensor:
    """It has no greedy kernel, and no min-p after top-k, so it is spared that."""
    from flashinfer import sampling

    if workload.temperature == 0:
        return logits.argmax(1)
    values = penalized(workload, logits, history)
    if workload.top_k:
        return sampling.top_k_top_p_sampling_from_logits(
            values / workload.temperature, workload.top_k, workload.top_p
        )
    probabilities = sampling.softmax(values, workload.temperature)
    if workload.top_p < 1:
        return sampling.top_p_sampling_from_probs(probabilities, workload.top_p)
    if workload.min_p:
        return sampling.min_p_sampling_from_probs(probabilities, workload.min_p)
    return sampling.sampling_from_probs(probabilities)


def microseconds(work: Callable[[], Tensor], flush: Tensor) -> float:
    """By device events on CUDA. On Metal by the host's clock, as ours is there."""
    for _ in range(FLUSHES):
        flush.max()
    if flush.is_cuda:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return 1e3 * float(start.elapsed_time(end))
    torch.mps.synchronize()
    started = time.perf_counter()
    work()
    torch.mps.synchronize()
    return 1e6 * (time.perf_counter() - started)


def read_logits(path: Path) -> Tensor:
    """The file holds one bf16 tensor. The safetensors package may not be there."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    shape = json.loads(data[8:start])["logits"]["shape"]
    values = torch.frombuffer(bytearray(data[start:]), dtype=torch.bfloat16)
    return values.reshape(shape)[:, :WIDTH]


def inputs(real: Tensor, batch: int, device: str) -> tuple[Tensor, Tensor]:
    """The logits, and a history of the first row's 64 best tokens and 448 others."""
    history = torch.cat([real[0].topk(64).indices, torch.randint(WIDTH, (448,))])
    logits = real[torch.arange(batch) % len(real)]
    return logits.to(device), history.repeat(batch, 1).to(device)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    device = "mps" if sys.platform == "darwin" else "cuda"
    real = read_logits(Path(sys.argv[1]))
    flush = torch.zeros(FLUSH_BYTES // 4, device=device)
    peers: dict[str, Peer] = {"PyTorch": pytorch}
    # It goes last, as its first calls compile, and may run out of time.
    if device == "cuda" and find_spec("flashinfer"):
        peers["FlashInfer"] = flashinfer
    print(f"timing {' and '.join(peers)}, on torch", torch.__version__, file=sys.stderr)

    def report(
        workload: str, batch: int, peer: str, work: Callable[[], Tensor]
    ) -> None:
        times = [microseconds(work, flush) for _ in range(1 + ROUNDS)]
        print(workload, batch, peer, statistics.median(times[1:]), sep="\t")

    for batch in FILTER_BATCHES:
        logits, history = inputs(real, batch, device)
        for name, function in filters(history).items():
            report(name, batch, "PyTorch filter", partial(function, logits))

    for name, peer in peers.items():
        for batch in BATCHES:
            logits, history = inputs(real, batch, device)
            for workload in WORKLOADS:
                work = partial(peer, workload, logits, history)
                report(workload.name, batch, name, work)


if __name__ == "__main__":
    main()
