"""Which of Lightning's hooks an object overrides, and refusing those that would not be called.

Lightning is never imported: its classes are known by their packages, under either name.
"""

import dis
import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any

from raytrain.errors import UsageError, listing

HONOURED = ("on_after_batch_transfer",)
REMEDIES = {
    r"on_(validation|test)_epoch_(start|end)|(validation|test)_epoch_end": (
        "in the step, self.log a mean or a torchmetrics object, which is computed and reset for you"
    ),
    r"on_train_(epoch|batch)_(start|end)|training_epoch_end|on_before_zero_grad": (
        "use the task's `after_step(model, step)`, or self.log and self.current_epoch in the step"
    ),
    r"(training|validation|test)_step_end|on_(validation|test|predict)_batch_(start|end)": (
        "do it in the step"
    ),
    r"on_\w+_model_\w+": "leave a part in eval mode in __init__, and it stays so",
    r"on_(fit|train|validation|test|predict)_(epoch_)?start": (
        "do it in __init__ or `setup`; buffers and submodules reach the device by themselves"
    ),
    r"on_(fit|train|validation|test|predict)_(epoch_)?end|teardown|on_exception": (
        "do it after the run; raytrain.open_run gives its metrics and model"
    ),
    r"configure_gradient_clipping|on_before_optimizer_step|on_(before|after)_backward": (
        "train.clip_norm clips the gradient, and train/grad_norm is its curve"
    ),
    r"optimizer_(step|zero_grad)|lr_scheduler_step|backward": (
        "use optim.warmup, or a torch optimizer or LRScheduler that does it"
    ),
    r"on_before_batch_transfer|transfer_batch_to_device": (
        "use the loader's collate_fn or `on_after_batch_transfer`, or give the batch a `to` method"
    ),
    r"on_(save|load)_checkpoint": "keep it in a buffer, or in the task's `state_dict`",
    r"configure_callbacks": "use train.patience, train.monitor, train.ema and checkpoint.*",
    r"configure_sharded_model": "build the layers in `configure_model`",
    r"log|log_dict|all_gather": "give the method another name, and call Lightning's from it",
}
OF_DATA = {r"(load_)?state_dict": "a run keeps its place in the data by itself"}
PARAMETERS = {
    "dataloader_iter": "take `batch`; train.micro_batches accumulates gradients",
    "optimizer_idx": "train with one optimizer",
    "hiddens": "carry the state within one step",
}
IDLE = {"RESUME", "NOP", "LOAD_CONST", "RETURN_CONST", "RETURN_VALUE", "BUILD_MAP", "BUILD_LIST"}


def _is_base(defined: object) -> bool:
    package = str(getattr(defined, "__module__", None))
    return package.startswith(("lightning.pytorch.core.", "pytorch_lightning.core."))


def is_a(value: object, name: str) -> bool:
    return any(_is_base(each) and each.__name__ == name for each in type(value).__mro__)


def overrides(value: object, hook: str) -> bool:
    own = callable(found := getattr(type(value), hook, None)) and not _is_base(found)
    return own or callable(getattr(value, "__dict__", {}).get(hook))  # as `from_datasets` sets


def _does_nothing(function: Any) -> bool:
    """Whether its body is `pass`, or returns None or an empty container, as templates' hooks do."""
    if not inspect.isfunction(function):
        return False
    return all(
        each.opname in IDLE and not (each.opname != "RESUME" and each.argval)
        for each in dis.get_instructions(function)
    )


def _unhonoured(value: object, ignored: Collection[str]) -> Iterator[str]:
    kind = type(value)
    remedies = REMEDIES | (OF_DATA if is_a(value, "LightningDataModule") else {})
    base = next(filter(_is_base, kind.__mro__))
    for hook in dir(kind):
        theirs, own = getattr(base, hook, None), getattr(kind, hook, None)
        if hook in HONOURED or hook in ignored or not callable(own) or _is_base(own):
            continue
        usual = "do it in the step" if hook.startswith("on_") and callable(theirs) else None
        remedy = next((v for k, v in remedies.items() if re.fullmatch(k, hook)), usual)
        idle = _does_nothing(own) and (theirs is None or _does_nothing(theirs))
        if remedy and not idle:
            yield f"{kind.__name__}.{hook}: {remedy}"


def _modes(module: Any) -> Iterator[str]:
    name = type(module).__name__
    if not module.automatic_optimization:
        yield (
            f"{name}.automatic_optimization = False: return the loss from `training_step`. For "
            "several backward passes in a step, write a Task.update"
        )
    if getattr(module, "truncated_bptt_steps", 0):
        yield f"{name}.truncated_bptt_steps: {PARAMETERS['hiddens']}"
    for step in ("training_step", "validation_step", "test_step"):
        has = inspect.signature(getattr(module, step)).parameters if overrides(module, step) else ()
        for each in sorted(PARAMETERS.keys() & has):
            yield f"{name}.{step}({each}): {PARAMETERS[each]}"


def refuse_unhonoured(value: Any, ignored: Collection[str]) -> None:
    """Name all of a module's or a data module's at once, each with what takes its place."""
    hooks, is_module = list(_unhonoured(value, ignored)), is_a(value, "LightningModule")
    if is_module and not overrides(value, "training_step"):
        raise UsageError(f"{type(value).__name__} has no `training_step`.")
    if problems := [*(_modes(value) if is_module else ()), *hooks]:
        hint = "\nThe task's `ignored_hooks` may list hooks that the run can do without."
        raise UsageError(
            f"LightningTask would not honour these:{listing(problems, 40)}{hint * bool(hooks)}"
        )
