"""Choosing the checks for this machine, and running them within the time limit."""

import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from raytrain.engine.devices import find_gpus
from raytrain.launch.resources import cores
from raytrain.selftest import cases
from raytrain.selftest.promises import TOLERANCES, Check, Trial
from raytrain.selftest.speed import Speed, time_step
from raytrain.testing.commands import Commands

LIMIT_S = {False: 480.0, True: 120.0}
"""By whether it is quick, as are the next two."""
FOR_PROMISES = {False: 0.72, True: 0.5}
"""The share of the limit that the promises may take."""
WINDOW_S = {False: 3.0, True: 1.0}
SPARE_S = 6.0
"""For ending processes, removing files and printing."""
MOST_RANKS = 8
RANK_BYTES = 2 << 30
"""What a rank of a check is taken to need, of the host's memory and of a GPU's."""


class Suite:
    def __init__(self, folder: Path, quick: bool, started: float) -> None:
        """`started` is the command's start, in seconds since the epoch."""
        self.folder, self.quick, self.gpus = folder, quick, find_gpus()
        self.device = "cuda" if self.gpus.usable else "cpu"
        self.ranks = min(max(2, self.gpus.usable), MOST_RANKS)
        self.cases = cases.built_in()
        self._start = time.monotonic() - (time.time() - started)

    def groups(self) -> str:
        """Say which ranks are compared."""
        if self.device == "cpu":
            return f"1 rank and {self.ranks}, with DDP over gloo on the CPU"
        if self.gpus.usable == 1:
            return f"1 rank with DDP over NCCL, and {self.ranks} that share the GPU over gloo"
        return f"1 rank and {self.ranks}, with DDP over NCCL and a GPU each"

    def _commands(self, share: float) -> Commands:
        deadline = self._start + share * LIMIT_S[self.quick] - SPARE_S
        return Commands(self.folder / "home", self.folder, deadline)

    def planned(self) -> list[Check]:
        """The checks that matter most come first, in case the time runs out."""
        cuda, tasks = self.device == "cuda", self.cases.values()
        usual = {e.task: "bf16" if e.mixed_precision and self.gpus.bf16 else "fp32" for e in tasks}
        wanted = [(task, precision, False) for task, precision in usual.items()]
        sharded = [(e.task, usual[e.task]) for e in tasks if e.shards and not self.quick]
        if not self.quick:
            wanted += [(e.task, usual[e.task], True) for e in tasks if cuda or e.compile_on_cpu]
        if cuda and not self.quick:
            precisions = ["fp32", *(["bf16", "tf32"] if self.gpus.bf16 else []), "fp16", "fp64"]
            wanted += [(e.task, p, False) for p in precisions for e in tasks if p not in e.refuses]
        checks = [Check(*each, TOLERANCES[each[1]]) for each in dict.fromkeys(wanted)]
        checks[len(usual) : len(usual)] = [
            Check(*each, False, TOLERANCES[each[1]], sharded=True) for each in sharded
        ]
        return checks

    def _ranks_of(self, check: Check) -> int:
        """FSDP needs NCCL on a GPU, and NCCL refuses two ranks on one."""
        return 1 if check.sharded and self.gpus.usable == 1 else self.ranks

    def _at_once(self) -> int:
        room = psutil.virtual_memory().total // (RANK_BYTES * self.ranks)
        if self.gpus.usable:
            sharing = -(-self.ranks // self.gpus.usable)
            memory = torch.cuda.get_device_properties(0).total_memory
            room = min(room, memory // (RANK_BYTES * sharing))
        return max(1, min(room, max(2, cores() // self.ranks)))

    def promises(self) -> Generator[Check]:
        share = FOR_PROMISES[self.quick]
        trials = [
            Trial(each, self.cases[each.task].settings, self.device, self._ranks_of(each), commands)
            for each in self.planned()
            for commands in [self._commands(share)]
        ]
        with ThreadPoolExecutor(self._at_once()) as pool:
            try:
                # On a CPU, compiling takes most of the time, so it begins beside the others.
                early = (t for t in trials if t.check.compiled and self.device == "cpu")
                running = {
                    trial: pool.submit(trial.run) for trial in dict.fromkeys([*early, *trials])
                }
                yield from (running[trial].result() for trial in trials)
            finally:  # after an interrupt, the threads find their time over
                for trial in trials:
                    trial.commands.deadline = 0.0

    def speeds(self) -> Iterator[Speed]:
        """One at a time, so that each has the machine to itself."""
        for each in self.cases.values():
            for timed in each.timed:
                speed, settings = Speed(each.task, timed.name), getattr(timed, self.device)
                yield time_step(speed, settings, WINDOW_S[self.quick], self._commands(1.0))
