"""The behaviour of torch and transformers that the tasks work around.

A failure here means that a workaround may no longer be needed, or no longer be complete.
"""

import pytest
import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.nn.attention import SDPBackend

from raytrain.tasks.recommendation.models.base.factors import uses
from raytrain.tasks.translation.models.layers import without_cudnn_attention


@pytest.mark.parametrize("name", ["torch.nn.NLLLoss", "torch.nn.AdaptiveAvgPool2d", "``bicubic``"])
def test_torch_documents_no_deterministic_cuda_kernel(name):
    """For federated's `cross_entropy` and `GlobalAvgPool`, and vqa's pooling and interpolation."""
    told = torch.use_deterministic_algorithms.__doc__
    assert name in told.partition("normally-nondeterministic operations will throw")[2]


def test_the_size_of_bincount_depends_on_its_values_and_that_of_uses_does_not():
    with FakeTensorMode():
        rows, used = torch.zeros(5, 2), torch.zeros(3, dtype=torch.int64)
        assert uses(rows, used).shape == (5, 1)
        with pytest.raises(DynamicOutputShapeException):
            torch.bincount(used, minlength=5)


def test_only_cudnn_attention_is_left_out():
    cuda = torch.backends.cuda
    others = (cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled)
    kernels = set(SDPBackend.__members__) - {"ERROR", "OVERRIDEABLE"}
    assert kernels == {"CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"}
    assert cuda.cudnn_sdp_enabled()
    with without_cudnn_attention(torch.device("cuda")):
        assert not cuda.cudnn_sdp_enabled()
        assert all(enabled() for enabled in others)
    for longest, flash in ((64, False), (65, True)):
        with without_cudnn_attention(torch.device("cuda"), longest):
            assert [enabled() for enabled in others] == [flash, True, True]


@pytest.mark.parametrize("option", ["allow_is_bidirectional_skip", "allow_is_causal_skip"])
def test_transformers_reads_a_mask_to_drop_it_unless_told_not_to(option):
    """For `hub.mask_without_waiting`."""
    from transformers.masking_utils import sdpa_mask

    def mask(last, allowed):
        options = {"allow_is_bidirectional_skip": False, "allow_is_causal_skip": False}
        padding = torch.tensor([[True, True, last]])
        return sdpa_mask(1, 3, 3, attention_mask=padding, **options | {option: allowed})

    assert mask(True, allowed=True) is None
    assert mask(False, allowed=True) is not None
    assert mask(True, allowed=False) is not None
