"""What the ranks of a profile have measured, taken together, and the settings that may help."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypeAlias

from raytrain.driver.plan import RunPlan
from raytrain.engine.monitor.data_wait import loaders_needed
from raytrain.engine.monitor.stragglers import Spent, slowest
from raytrain.engine.profiling.timeline import PHASES, Phase, Seconds
from raytrain.engine.profiling.trainer import RankProfile
from raytrain.launch.resources import count
from raytrain.settings import registry

Cause: TypeAlias = Literal["data", "slow_rank", "saving", "validation", "communication", "compute"]
COMPUTE: tuple[Phase, ...] = ("forward", "backward", "optimizer")
NOTABLE = 0.15
"""The share of a step from which time outside the model is worth a change."""
AFFORDABLE = 0.03
"""The share that a suggested interval leaves to checkpoints or validations."""


class Change(NamedTuple):
    setting: str
    value: int | str
    why: str


@dataclass(frozen=True)
class Advice:
    cause: Cause
    share: float
    """Of a step's time."""
    finding: str
    setting: str
    value: int | str
    why: str
    rank: int | None = None


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f}"


def _round_up(steps: float) -> int:
    """To 1, 2 or 5 times a power of ten."""
    power: int = 10 ** int(math.log10(max(1, steps)))
    return next(each * power for each in (1, 2, 5, 10) if each * power >= steps)


@dataclass(frozen=True)
class Profile:
    plan: RunPlan
    ranks: Sequence[RankProfile]
    gpus: int = 0
    """That workers could have."""
    cores: int | None = None
    """Of the machine, if there is only this one."""

    @cached_property
    def _measured(self) -> list[Seconds]:
        return [
            {phase: fmean(step[phase] for step in rank.seconds) for phase in PHASES}
            for rank in self.ranks
        ]

    @cached_property
    def saves(self) -> int:
        """How many of the timed steps followed a checkpoint."""
        return sum(step["saving"] > 0 for step in self.ranks[0].seconds)

    @cached_property
    def save_every(self) -> int:
        """The steps between two checkpoints, by `checkpoint.every` or `.minutes`."""
        config, step_s = self.plan.task.config.checkpoint, sum(self._measured[0].values())
        by_clock = config.minutes * 60 / step_s or math.inf
        return max(1, round(min(self.plan.batches.in_steps(config.every), by_clock)))

    def _pause(self, rank: RankProfile) -> float:
        """A checkpoint also waits for what the steps have left of the last one's write."""
        hidden = self.save_every * sum(self._measured[rank.rank].values())
        return rank.pause_s + max(0.0, rank.write_s - hidden)

    @cached_property
    def seconds(self) -> list[Seconds]:
        """Each rank's mean step. Where no checkpoint fell due, each step has its part of one."""
        if self.saves or self.save_every >= self.plan.batches.steps:
            return self._measured
        pairs = zip(self.ranks, self._measured, strict=True)
        return [own | {"saving": self._pause(rank) / self.save_every} for rank, own in pairs]

    @cached_property
    def step_s(self) -> float:
        return max(sum(each.values()) for each in self.seconds)

    def _by_step(self, phase: Phase) -> Iterator[list[float]]:
        for steps in zip(*(rank.seconds for rank in self.ranks), strict=True):
            yield [each[phase] for each in steps]

    @cached_property
    def _compute_s(self) -> list[float]:
        return [sum(each[phase] for phase in COMPUTE) for each in self.seconds]

    @property
    def _passes(self) -> int:
        """That a rank makes in a step."""
        return -(-(self.plan.task.config.train.micro_batches or 1) // len(self.ranks))

    @property
    def _gpu_memory(self) -> float | None:
        """The largest share of its GPU that a rank has used."""
        found = [each.peak_memory_mb for each in self.ranks if "gpu" in each.peak_memory_mb]
        return max((each["gpu"] / each["gpu_total"] for each in found), default=None)

    def advice(self) -> list[Advice]:
        """Return each notable loss of time, the largest first, or else what suits the model."""
        slow = self._slow_rank() if len(self.ranks) > 1 else None
        found = [slow, self._data(slow), self._saving(), self._validation(), self._communication()]
        notable = [each for each in found if each and each.share >= NOTABLE]
        return sorted(notable, key=lambda each: -each.share) or [self._compute()]

    def _more_loaders(self, share: float) -> Change:
        value = loaders_needed(self.ranks[0].loaders, share)
        why = "More processes load ahead. Each needs a free core, unless it waits for storage."
        return Change("train.loaders", value, why)

    def _data(self, slow: Advice | None) -> Advice:
        """All ranks wait for the last batch of a step, whichever rank loads it."""
        share = fmean(map(max, self._by_step("data"))) / self.step_s
        if slow and slow.setting == "train.loaders" and slow.share >= max(NOTABLE, share / 2):
            share -= slow.share
        finding = f"Waiting for data takes {share:.0%} of the time."
        return Advice("data", share, finding, *self._more_loaders(share))

    def _slow_rank(self) -> Advice:
        workers, pairs = len(self.ranks), zip(self.seconds, self._compute_s, strict=True)
        rank, cause, own, usual = slowest([Spent(each["data"], rest) for each, rest in pairs])
        share = (sum(own) - sum(usual)) / self.step_s
        what, mine, theirs = "computes", own.compute, usual.compute
        cuts = self.plan.task.config.train.micro_batches or workers
        if cause == "data":
            what, mine, theirs = "waits for its data", own.data, usual.data
            change = self._more_loaders(own.data / self.step_s)
        elif rank < cuts % workers and not self.plan.prepared.own_steps:
            why = f"It now gets more of a batch's {cuts} micro-batches than others do."
            change = Change("train.micro_batches", self._passes * workers, why)
        elif self.cores and not self.gpus and workers > self.cores:
            change = self._one_for_each_core()
        else:
            where = "GPU, and leave it out of CUDA_VISIBLE_DEVICES" if self.gpus else "cores"
            where = where if self.cores else "node, and leave that out of the cluster"
            why = f"Look first for other work or throttling on its {where}."
            change = Change("--workers", workers - 1, why)
        finding = (
            f"Rank {rank} on {self.ranks[rank].node} keeps the others waiting for {share:.0%} of "
            f"the time: it {what} for {milliseconds(mine)} ms a step, and they for "
            f"{milliseconds(theirs)} ms."
        )
        return Advice("slow_rank", share, finding, *change, rank)

    def _one_for_each_core(self) -> Change:
        assert self.cores
        why = f"{len(self.ranks)} workers now share {count(self.cores, 'core')}."
        return Change("--workers", self.cores, why)

    def _interval(self, cost_s: float, every: float) -> int:
        """Return the steps over which this cost becomes affordable."""
        own = self.seconds[0]
        rest = sum(own.values()) - own["saving"] - own["validation"]
        wanted = _round_up(max(cost_s / AFFORDABLE / rest, 2 * every))
        return min(wanted, self.plan.batches.steps)

    def _saving(self) -> Advice:
        spent, first = max(each["saving"] for each in self.seconds), self.ranks[0]
        config, timed = self.plan.task.config.checkpoint, first.steps["timed"]
        every = len(timed) / self.saves if self.saves else self.save_every
        value = self._interval(max(first.pause_s, spent * every), every)
        change = Change("checkpoint.every", value, "A crash then loses more steps.")
        after = [step for step, own in zip(timed, first.seconds, strict=True) if own["saving"]]
        planned = sum(self.plan.batches.due(config.every, step - 1) for step in after)
        validated = sum(bool(own["saving"] and own["validation"]) for own in first.seconds)
        if validated > 2 * planned:
            why = "Each validation that is among the best saves a checkpoint."
            change = Change("train.eval_every", value, why)
        elif self.save_every < self.plan.batches.in_steps(config.every):
            minutes = math.ceil(value * self.step_s / 60)
            change = change._replace(setting="checkpoint.minutes", value=minutes)
        share, often = spent / self.step_s, f"{every:,.0f} steps" if every >= 1.5 else "step"
        finding = f"Saving a checkpoint every {often} takes {share:.0%} of the time."
        return Advice("saving", share, finding, *change)

    def _validation(self) -> Advice:
        costs = list(filter(None, map(max, self._by_step("validation"))))
        every = self.plan.batches.in_steps(self.plan.task.config.train.eval_every)
        share = max(each["validation"] for each in self.seconds) / self.step_s
        value = self._interval(max(costs, default=0), every)
        why = "The best checkpoint is then chosen among fewer, and train.patience counts longer."
        finding = f"Validating every {count(every, 'step')} takes {share:.0%} of the time."
        return Advice("validation", share, finding, "train.eval_every", value, why)

    def _communication(self) -> Advice:
        """The rank that comes last waits for no other, so its time is that of the exchange."""
        train, workers = self.plan.task.config.train, len(self.ranks)
        spent, memory = fmean(map(min, self._by_step("communication"))), self._gpu_memory
        sharded, nodes = train.strategy != "ddp", len({each.node for each in self.ranks})
        if self.cores and not self.gpus and workers > self.cores:
            change = self._one_for_each_core()
        elif sharded and memory is not None and memory * workers < 0.8:
            change = Change("train.strategy", "ddp", "The whole model fits on one GPU.")
        elif train.strategy == "fsdp" and 1 < nodes < workers and (memory or 0) * nodes < 0.8:
            change = Change("train.strategy", "hsdp", "Weights then travel only within a node.")
        elif sharded and self._passes > 1 and (memory or 0) < 0.5:
            why = "Each pass gathers the weights again. Fewer passes need more memory."
            change = Change("train.micro_batches", self._passes // 2 * workers, why)
        elif sharded and memory is None:
            change = Change("train.strategy", "ddp", "It sends less, if the whole model fits.")
        elif not sharded and workers > 1 and spent > max(self._compute_s):
            why = "The workers spend longer on the exchange than on the model."
            change = Change("--workers", workers // 2, why)
        else:
            change = self._larger_batch("There are then fewer exchanges for the same examples.")
        share = spent / self.step_s
        finding = f"Communication that no computing hides takes {share:.0%} of the time."
        return Advice("communication", share, finding, *change)

    def _larger_batch(self, why: str) -> Change:
        train, why = self.plan.task.config.train, f"{why} It changes the training."
        if train.batch_tokens:
            return Change("train.batch_tokens", 2 * train.batch_tokens, why)
        return Change("train.batch_size", 2 * train.batch_size, why)

    def _compute(self) -> Advice:
        spent, first = max(self._compute_s), self.ranks[0]
        share = spent / self.step_s
        finding = f"The model and its optimizer take {share:.0%} of the time."
        busy = first.kernel_s and min(1.0, first.kernel_s / self._compute_s[0])
        if launch_bound := bool(busy and busy < 0.5):
            finding += f" The GPU runs kernels for only {busy:.0%} of that, and waits for Python."
        return Advice("compute", share, finding, *next(self._for_the_model(launch_bound)))

    def _for_the_model(self, launch_bound: bool) -> Iterator[Change]:
        """Yield what may help, the most promising first."""
        train, workers = self.plan.task.config.train, len(self.ranks)
        memory, spent, own = self._gpu_memory, self._compute_s[0], self.seconds[0]
        roomy = memory is not None and memory < 0.4
        if train.precision == "fp64":
            yield Change("train.precision", "fp32", "fp64 is for comparing runs.")
        if self.gpus and not launch_bound and train.precision in ("fp32", "tf32"):
            half = "fp16" if self.plan.placement.bf16 is False else "bf16"
            yield Change("train.precision", half, "Matrix products are faster, and round more.")
        if train.activation_checkpointing and roomy:
            why = "It repeats each forward pass, and most of the GPU's memory is free."
            yield Change("train.activation_checkpointing", "false", why)
        if self._passes > 1 and (roomy or (memory is None and spent / self._passes < 0.01)):
            why = "Fewer and larger passes are faster, and need more memory."
            yield Change("train.micro_batches", self._passes // 2 * workers, why)
        if self.cores and self.gpus > workers and not launch_bound:
            yield Change("--workers", self.gpus, f"This machine has {self.gpus} GPUs.")
        if self.cores and not self.gpus and workers * self.plan.placement.threads < self.cores:
            why = f"This machine has {self.cores} cores."
            yield Change("train.threads", self.cores // workers, why)
        if not self.plan.prepared.own_steps and own["optimizer"] > spent / 2:
            yield self._larger_batch("The optimizer's time does not grow with the batch.")
        if self.gpus and not train.compile and own["forward"]:
            yield Change("train.compile", "true", "It fuses kernels, after a slower start.")
        if launch_bound or spent < 0.01:
            yield self._larger_batch("So small a step is mostly the cost of calling torch.")
        where = "GPUs" if self.gpus else "machines, or GPUs"
        yield Change("--workers", 2 * workers, f"That needs more {where}.")

    def summary(self) -> dict[str, Any]:
        first, advice = self.ranks[0], self.advice()
        timed, traced = first.steps["timed"], first.steps["traced"]
        ranks = [
            {
                **{"rank": each.rank, "node": each.node},
                "seconds": {phase: round(spent, 6) for phase, spent in own.items()},
                **{"kernel_s": each.kernel_s, "peak_memory_mb": each.peak_memory_mb},
            }
            for each, own in zip(self.ranks, self.seconds, strict=True)
        ]
        return {
            "task": registry.short_name(self.plan.task.config.task),
            **{"workers": len(ranks), "device": self.plan.placement.device},
            "steps": {"timed": [timed[0], timed[-1]], "traced": [traced[0], traced[-1]]},
            "step_s": round(self.step_s, 6),
            "examples_per_s": round(first.examples / len(timed) / self.step_s, 2),
            "ranks": ranks,
            "checkpoint": {
                "pause_s": round(max(each.pause_s for each in self.ranks), 6),
                "write_s": round(first.write_s, 6),
                **{"every": self.save_every, "timed": self.saves},
            },
            **{"cause": advice[0].cause, "setting": advice[0].setting},
            "advice": [asdict(each) | {"share": round(each.share, 4)} for each in advice],
        }
