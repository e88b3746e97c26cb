"""Where frozen encoders run, and resizing with a deterministic gradient."""

from pathlib import Path

import pytest
import torch
from model_zoo import MODELS
from torch.nn import functional

from raytrain.engine.prepare import prepare
from raytrain.settings import registry
from raytrain.settings.resolve import parse_overrides
from raytrain.tasks.vqa.models import features
from raytrain.tasks.vqa.models.resizing import DeterministicInterpolate


def frozen(hub):
    line = f"task={MODELS['vqa-frozen'].format(hub=hub)}"
    return registry.configure(parse_overrides(line.split()))


def test_a_cluster_s_head_encodes_nothing_and_agrees_with_the_nodes(tiny_hub, home):
    head = prepare(frozen(tiny_hub), lambda *progress: None, [])
    assert not [*home.glob("cache/vqa-seen*"), *home.glob("cache/vqa-read*")]
    node = prepare(frozen(tiny_hub), lambda *progress: None, [torch.device("cpu")])
    assert list(home.glob("cache/vqa-seen*"))
    for fact in ("fingerprint", "assets", "examples", "settings"):
        assert getattr(head, fact) == getattr(node, fact)


def _encode_on_both(hub):
    import threading

    encode, both = features.encode_clips, threading.Barrier(2)

    def in_pairs(network, *rest):
        both.wait(60)  # there are twelve files
        Path(str(next(network.parameters()).device)).touch()
        return encode(network, *rest)

    features.encode_clips = in_pairs
    prepare(frozen(hub), lambda *progress: None, [torch.device("cuda", n) for n in (0, 1)])


def test_a_node_encodes_on_all_of_its_workers_gpus(tiny_hub, machine):
    gpus = machine(2)
    gpus.call(_encode_on_both, tiny_hub)
    assert sorted(file.name for file in Path().iterdir()) == ["cuda:0", "cuda:1"]
    assert not gpus.events("hazard", "encode_clips")


@pytest.mark.parametrize(
    "options",
    [
        {"size": (4, 7), "mode": "bicubic", "align_corners": False},
        {"size": 3, "mode": "bilinear", "align_corners": True},
        {"size": (3, 2), "mode": "bicubic", "antialias": True},
        {"scale_factor": (1.7, 0.6), "mode": "bicubic"},
    ],
)
def test_resizing_by_products_is_torch_s_resizing(options):
    image = torch.randn(2, 3, 5, 6, dtype=torch.float64, requires_grad=True)
    theirs = functional.interpolate(image, **options)
    with DeterministicInterpolate():
        ours = functional.interpolate(image, **options)
    assert "Upsample" not in ours.grad_fn.name()
    both = [(each, *torch.autograd.grad(each.sin().sum(), image)) for each in (ours, theirs)]
    torch.testing.assert_close(*both)
