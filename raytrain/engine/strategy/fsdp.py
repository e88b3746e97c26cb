"""`train.strategy=fsdp` and `hsdp`: torch's FSDP2, with each block as a unit and the rest as one.

Between passes the model holds plain parameters with this rank's rows. So optimizers, clipping, the
EMA and checkpoints are those of a whole model, and torch's DTensors are in place only for a pass.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from raytrain.engine.blocks import blocks_of
from raytrain.engine.group import Group
from raytrain.engine.monitor.failures import lost_contact
from raytrain.engine.strategy.base import Build, Strategy
from raytrain.engine.strategy.ddp import sparse_parameters
from raytrain.engine.strategy.layout import Layout, shardable
from raytrain.engine.strategy.lockstep import Lockstep
from raytrain.engine.strategy.partial_build import WholeModelNeeded, build_partially
from raytrain.errors import UsageError
from raytrain.task import AnyTask

T = TypeVar("T")
COMPARED_STEPS = 3
"""Of each attempt. Later, a difference shows only after the passes, or as a hang."""
ELEMENTWISE = (
    *("SGD", "Adam", "AdamW", "NAdam", "RAdam", "Adamax"),
    *("Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD"),
)
Slot = tuple[nn.Module, str]


class _Root(nn.Module):
    """The outermost unit. Within its call, any of the model's methods finds its weights."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], T]) -> T:
        return call()


class _ReducedAtOnce(TorchFunctionMode):
    """Finishes each reduction over shards.

    DTensor would put it off, and then take a sum of stacked norms for a norm of sums.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return pytree.tree_map_only(DTensor, _reduced, func(*args, **(kwargs or {})))


def _reduced(value: DTensor) -> DTensor:
    wanted = [Replicate() if each.is_partial() else each for each in value.placements]
    return value if wanted == list(value.placements) else value.redistribute(placements=wanted)


def _slots(module: nn.Module, wanted: set[Tensor]) -> list[Slot]:
    owners = ((owner, owner._parameters.items()) for owner in module.modules())
    return [(owner, name) for owner, own in owners for name, each in own if each in wanted]


def _parameter(slot: Slot) -> Any:
    return slot[0]._parameters[slot[1]]


def _after_forward(slots: list[Slot], unit: nn.Module, given: object, output: Any) -> Any:
    """Runs while the unit's weights are gathered, and mends two of FSDP's limits.

    It reduces only the gradients that exist, which differ between ranks if a weight is unused:
    https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fully_shard.py#L680
    And it loses its hook on an output that is a view, if the next layer works in place.
    """
    if not torch.is_grad_enabled():
        return output
    if isinstance(output, Tensor) and output._base is not None:
        output = output.clone()
    trained = [each for each in map(_parameter, slots) if each.requires_grad]

    def fill(_: Tensor) -> None:
        for each in trained:
            if each.grad is None:
                each.grad = each.new_zeros(each.shape)

    for each in pytree.tree_leaves(output):
        if isinstance(each, Tensor) and each.requires_grad:
            each.register_hook(fill)
    return output


def _local(value: Tensor) -> Tensor:
    with torch.no_grad():
        return value.to_local() if isinstance(value, DTensor) else value


class FSDP(Strategy):
    layout: Layout

    def __init__(self, task: AnyTask, group: Group) -> None:
        super().__init__(group)
        self.task, self.train = task, task.config.train
        nodes = group.broadcast(group.gather(group.heartbeat.node))
        within = nodes if self.train.strategy == "hsdp" else ["all"] * group.size
        self.layout = layout = Layout.within_nodes(within, group.rank)
        ranks, names = layout.ranks, ("replicate", "shard")
        self._replicated = len(ranks) > 1
        with group.waiting():
            grid, named = (ranks, names) if self._replicated else (ranks[0], names[1:])
            self._mesh = DeviceMesh(group.device.type, grid, mesh_dim_names=named)
        self._steps = 0

    def build(self, make: Build) -> nn.Module:
        try:
            return build_partially(lambda: make(lambda model: model, self.layout), self.layout)
        except WholeModelNeeded as needed:
            self.notes.append(
                "Each worker builds the whole model once, because its initialisation reads across "
                f"the rows of an earlier weight ({needed})."
            )
        gc.collect()
        return make(lambda model: model, None)

    def _units(self, model: nn.Module, sharded: set[Tensor]) -> dict[str, nn.Module]:
        """A block whose weight is tied to one outside it goes with the rest of the model."""
        owners: dict[Tensor, set[nn.Module]] = {}
        for slot in _slots(model, sharded):
            owners.setdefault(_parameter(slot), set()).add(slot[0])
        return {
            name: block
            for name, block in blocks_of(self.task, model).items()
            if (own := [owners[each] for each in block.parameters() if each in sharded])
            and set().union(*own) <= set(block.modules())
        }

    def _shard(self, unit: Any, slots: list[Slot], whole: set[Any], half: bool) -> None:
        """Under autocast a block's matrices come in half precision, or their casts would stay."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.train.precision)
        policy = MixedPrecisionPolicy(cast_forward_inputs=False)
        if half and dtype:
            policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        unit.register_forward_hook(partial(_after_forward, slots))
        hooks = {owner: owner._load_state_dict_post_hooks.copy() for owner, _ in slots}
        fully_shard(unit, mesh=self._mesh, mp_policy=policy, ignored_params=whole)
        for owner, own in hooks.items():  # FSDP's expect DTensors
            owner._load_state_dict_post_hooks = own
        unit.set_gradient_divide_factor(1)  # the step divides by the count instead
        unit.set_force_sum_reduction_for_comms(True)

    def wrap(self, module: nn.Module) -> Callable[..., Any]:
        model: Any = module.model
        if sparse_parameters(model):
            raise UsageError(
                f"train.strategy={self.train.strategy} cannot shard an embedding with sparse=True."
            )
        sharded = shardable(model)
        state = model.state_dict(keep_vars=True)
        self.layout.shapes = {name: each.shape for name, each in state.items() if each in sharded}
        self._whole = [each for each in model.parameters() if each not in sharded]
        for each in (*self._whole, *model.buffers()):
            each.data = each.data.to(self.group.device)
        blocks, self._root = self._units(model, sharded), _Root(model)
        units = {unit: _slots(unit, sharded) for unit in blocks.values()}
        self._slots, taken = _slots(model, sharded), {s for each in units.values() for s in each}
        units[self._root] = [each for each in self._slots if each not in taken]
        self._describe(len(blocks), units[self._root], sharded)
        del sharded, state  # each whole matrix is then freed as its unit is sharded
        exact = (each for each in model.modules() if getattr(each, "full_precision", False))
        full = {self._root, *(inner for each in exact for inner in each.modules())}
        for unit, slots in units.items():
            self._shard(unit, slots, set(self._whole), unit not in full)
        self._units_in_order: list[Any] = list(units)
        self._lockstep = Lockstep(self.group, blocks)
        self._dtensors = [_parameter(slot) for slot in self._slots]
        self._own = {
            each: nn.Parameter(_local(each), each.requires_grad) for each in self._dtensors
        }
        self._put([self._own[each] for each in self._dtensors])
        return lambda batch: self._root(partial(self._forward, partial(module, batch)))

    def _describe(self, blocks: int, rest: list[Slot], sharded: set[Tensor]) -> None:
        share = sum(e.numel() for e in set(map(_parameter, rest))) / max(
            1, sum(each.numel() for each in sharded)
        )
        copies = f", in {len(self.layout.ranks)} replicas" * self._replicated
        self.notes.append(
            f"The weights are cut into {self.layout.count} shards{copies}. A pass gathers "
            f"{blocks} blocks in turn, and the other {share:.0%} of the weights at once."
        )

    def _forward(self, call: Callable[[], T]) -> T:
        with self._lockstep.forward("compare" if self._steps < COMPARED_STEPS else "free"):
            return call()

    def _put(self, parameters: Sequence[nn.Parameter]) -> None:
        for (owner, name), each in zip(self._slots, parameters, strict=True):
            owner._parameters[name] = each

    @contextmanager
    def _as_dtensors(self) -> Iterator[None]:
        self._put(self._dtensors)
        try:
            yield
        except RuntimeError as error:
            if lost_contact(error):  # in one of FSDP's own collectives
                self.group.begin_wait()
            elif "DTensor" in str(error):
                error.add_note(
                    "Under train.strategy=fsdp a block has its weights only within its own "
                    "`forward`. Leave a module that is used otherwise out of the task's `blocks`."
                )
            raise
        for unit in self._units_in_order:
            unit.reshard()
        for dtensor, own in self._own.items():
            own.data = _local(dtensor)  # which FSDP's first pass may have moved, to pad it
        self._put([self._own[each] for each in self._dtensors])

    @contextmanager
    def whole_tensors(self) -> Iterator[None]:
        with self._as_dtensors(), implicit_replication(), _ReducedAtOnce():
            yield

    def agree(self, model: nn.Module) -> None:
        state = model.state_dict()
        self.group.broadcast_tensors(v for k, v in state.items() if k not in self.layout.shapes)
        first = self.layout.ranks[0][self.layout.index]
        for own in self._own.values() if self._replicated else ():
            with self.group.waiting():
                dist.broadcast(own.detach(), first, self._mesh.get_group("replicate"))

    @contextmanager
    def passes(self) -> Iterator[None]:
        self._lockstep.trace = 0
        with self._as_dtensors():
            yield
        self._steps += 1
        for dtensor, own in self._own.items():
            own.grad, dtensor.grad = None if dtensor.grad is None else _local(dtensor.grad), None
        trained = [each for each in self._whole if each.requires_grad]
        for dtype in dict.fromkeys(each.dtype for each in trained):
            self._sum_gradients([each for each in trained if each.dtype == dtype])

    def _sum_gradients(self, alike: Sequence[Tensor]) -> None:
        gradients = (torch.zeros_like(each) if each.grad is None else each.grad for each in alike)
        flat = torch.cat([each.flatten() for each in gradients])
        with self.group.waiting():
            dist.all_reduce(flat)
        for each, part in zip(alike, flat.split([each.numel() for each in alike]), strict=True):
            each.grad = torch.empty_like(each).copy_(part.view(each.shape))

    @contextmanager
    def no_sync(self, wrapped: Any) -> Iterator[None]:
        """Each pass's gradients are sharded at once. Only the sum between replicas waits."""
        root: Any = self._root
        root.set_requires_all_reduce(False)
        try:
            yield
        finally:
            root.set_requires_all_reduce(True)

    def exchanges(self) -> Sequence[tuple[type, str]]:
        """Over gloo the host waits in `unshard` and `post_backward`, and a GPU's stream in all:

        https://github.com/pytorch/pytorch/blob/v2.13.0/torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py
        """
        from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

        names = "unshard", "wait_for_unshard", "post_backward", "finalize_backward"
        return [(FSDPParamGroup, name) for name in names]

    def trace(self) -> int:
        return self._lockstep.trace

    def penalty(
        self, compute: Callable[[], Tensor | None], parameters: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor | None]] | None:
        dtensors = {own: dtensor for dtensor, own in self._own.items()}
        wanted = [dtensors.get(each, each) for each in parameters]  # type: ignore[call-overload]
        with self.whole_tensors():
            if (penalty := compute()) is None:
                return None
            penalty = penalty.full_tensor() if isinstance(penalty, DTensor) else penalty
            found = torch.autograd.grad(penalty, wanted, allow_unused=True)
        return penalty.detach(), list(map(_placed_like, found, wanted))

    def grad_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        ours = {id(own.grad) for own in self._own.values()}
        norms = [
            nn.utils.get_total_norm(
                [g for g in gradients if (id(g) in ours) == wanted], foreach=True
            )
            for wanted in (True, False)
        ]
        squares = torch.stack(
            [each.to(self.group.device, torch.float64) for each in norms]
        ).square()
        with self.group.waiting():
            dist.all_reduce(squares[:1], group=self._mesh.get_group("shard"))
        return squares.sum().sqrt().to(gradients[0].dtype)

    def check_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        known, own = [getattr(torch.optim, name) for name in ELEMENTWISE], set(self._own.values())
        for each in optimizers:
            rows = any(p in own for group in each.param_groups for p in group["params"])
            if rows and type(each) not in known and not getattr(each, "elementwise", False):
                raise UsageError(
                    f"train.strategy={self.train.strategy} gives {type(each).__name__} only some "
                    "rows of each matrix. If it updates each weight by itself, say so with "
                    "`optimizer.elementwise = True`. Otherwise use train.strategy=ddp."
                )

    def evaluate(self, forward_passes: Callable[[], T]) -> T:
        results: list[T] = []

        def served() -> None:
            with self._lockstep.forward("serve"):
                results.append(forward_passes())

        with self._as_dtensors(), torch.no_grad():
            self._root(served)
        return results[0]


def _placed_like(gradient: Tensor | None, parameter: Tensor) -> Tensor | None:
    if not isinstance(gradient, DTensor):
        return gradient
    if isinstance(parameter, DTensor):
        return _local(gradient.redistribute(placements=parameter.placements))
    return gradient.full_tensor()
