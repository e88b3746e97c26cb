"""Timing a real all-reduce among some workers."""

import statistics
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raytrain.engine.group import RankInfo

PATIENCE = timedelta(seconds=120)


def _seconds(values: int, repeats: int, device: torch.device) -> float:
    """Return the median time of a sum over all ranks, after checking each sum."""
    size, times = dist.get_world_size(), []
    for _ in range(repeats + 1):
        tensor = torch.full((values,), dist.get_rank() + 1.0, device=device)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()  # waits for a GPU
        times.append(time.perf_counter() - start)
        if not (tensor == size * (size + 1) / 2).all():
            raise RuntimeError("the all-reduce gave a wrong sum")
    return statistics.median(times[1:])


def measure(workers: int, size: int, rank_info: RankInfo) -> dict[str, Any]:
    """Reduce one number, and `size` bytes. All ranks."""
    torch.set_num_threads(1)
    backend = "nccl" if (cuda := rank_info.device.type == "cuda") else "gloo"
    if cuda:
        torch.cuda.set_device(rank_info.device)
    dist.init_process_group(
        backend,
        store=rank_info.store,
        rank=rank_info.rank,
        world_size=workers,
        timeout=PATIENCE,
        device_id=rank_info.device if cuda else None,
    )
    nodes: list[Any] = [None] * workers
    dist.all_gather_object(nodes, rank_info.node)
    latency, seconds = _seconds(1, 20, rank_info.device), _seconds(size // 4, 5, rank_info.device)
    dist.destroy_process_group()
    return {
        **{"backend": backend, "workers": workers, "nodes": len(set(nodes)), "bytes": size},
        **{"latency_s": latency, "seconds": seconds, "bytes_per_s": size / seconds},
    }
