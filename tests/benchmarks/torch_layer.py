"""Forward and backward through the PyTorch layer, against the broadcast in eager PyTorch."""

import resource
import time

import torch

from rnnserve.torch import AdditiveAttention
from tests.benchmarks.server_rig import print_table


def broadcast(layer, s, h):
    scores = layer.v(torch.tanh(layer.w_s(s)[:, :, None] + layer.w_h(h)[:, None]))[..., 0]
    return scores.softmax(-1) @ h


def seconds(function, layer, s, h):
    started = time.perf_counter()
    function(layer, s, h).sum().backward()
    return time.perf_counter() - started


def setting(b, n, a):
    return AdditiveAttention(a, a, a), *(torch.randn(b, n, a, requires_grad=True) for _ in range(2))


def main():
    torch.set_num_threads(1)
    fused = AdditiveAttention.forward
    seconds(fused, *setting(1, 8, 64))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds(fused, *setting(1, 4096, 64))
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    small = setting(16, 50, 128)
    rounds = [[seconds(f, *small) for f in (broadcast, fused)] for _ in range(30)]
    eager, ours = (sorted(times)[15] * 1e3 for times in zip(*rounds, strict=True))
    rows = [
        ["16 × 50 × 50 × 128, median ms", f"{eager:.1f}", f"{ours:.1f} ({eager / ours:.1f}×)"],
        ["1 × 4096 × 4096 × 64, peak MB added", "4,096 for one tensor", f"{grown:.0f}"],
    ]
    print_table(["Forward and backward, one thread", "Broadcast", "rnnserve.torch"], rows)


if __name__ == "__main__":
    main()
