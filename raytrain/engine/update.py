"""The interface of a training step, which `GradientStep` or a task's own update implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from raytrain.engine.plan import Plan
from raytrain.errors import RaytrainError

W = TypeVar("W")


class DivergedError(RaytrainError):
    """A number that is not finite. All ranks raise it together."""

    def __init__(
        self,
        what: str,
        step: int,
        remedy: str = "Try a lower optim.lr, a longer optim.warmup or train.clip_norm.",
    ) -> None:
        super().__init__(
            f"The {what} is not finite at step {step}. The last good checkpoint stays. {remedy}"
        )


@dataclass(frozen=True)
class Outcome:
    """A step's figures, equal on all ranks."""

    examples: int
    loss_total: float
    loss_items: float
    messages: Sequence[Sequence[float]] = ()
    """Ignored. Task code that is stored with a run may pass it."""
    levels: Mapping[str, float] = field(default_factory=dict)
    """Values at this step, like `grad_norm`. Each is a curve under `train/`."""
    means: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """Sums with their counts. Their curves show the mean since the last point, as the loss does."""
    warning: str | None = None
    """Shown to the user, as is the `note`."""
    note: str | None = None


class Update(ABC, Generic[W]):
    """Update n may depend on the config, the state and n: not on the rank, workers or clock."""

    @abstractmethod
    def load(self, data: Any, plan: Plan, step: int) -> W:
        """Load this rank's part of a step from the training `Dataset`.

        It may run in a thread or a forked process, some steps ahead, so it must not read what
        `apply` changes, nor change anything itself.
        """

    @abstractmethod
    def apply(self, step: int, work: W, rate: float, message: Sequence[float]) -> Outcome:
        """Change the model, at `rate` times the peak learning rate. All ranks.

        `message` is empty, and there for stored task code. In a step that can outlast
        `train.timeout`, move each batch with `Group.to_device`.
        """

    def validated(self, monitored: float) -> None:
        """Learn `train.monitor`, before the step that follows a scheduled validation. All ranks."""

    def micro_batch_note(self) -> str | None:
        """After a step: say, once, what makes the training depend on `train.micro_batches`."""
        return None

    def micro_batch_dependence(self) -> list[str]:
        """After a step: list all such causes, each as what follows "the model"."""
        return []

    def release(self) -> None:
        """Let go of the process group, which is about to end."""

    def changing_buffers(self) -> Sequence[str]:
        """Name buffers that a pass is known to write. An evaluation's passes must not."""
        return ()

    def state_bytes(self) -> int:
        """Return the size that the state will have, if it is known."""
        return 0

    def state_dict(self) -> dict[str, Any]:
        """Return state to checkpoint: tensors and JSON values. Rank 0 is asked.

        What is too large for memory can be a `numpy.memmap`. It comes back as a read-only one.
        """
        return {}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. All ranks."""
