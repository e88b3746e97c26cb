"""LRCE against its definition."""

import pytest
import torch
from torch import nn

from raytrain.settings import registry
from raytrain.tasks.vqa.data.dataset import Batch
from raytrain.tasks.vqa.data.encode import IGNORED
from raytrain.tasks.vqa.data.vocabulary import Vocabulary


def assets(head="open", words="abcdefgh", answers="xyz"):
    return Vocabulary(head, list(words), list(answers), 3.5, 10, 3, 5).to_assets()


def build(head="open", **model):
    settings = {f"model.{key}": value for key, value in model.items()}
    task = registry.configure({"task": "vqa", "data.frame_size": 20, **settings})
    torch.manual_seed(0)
    return task, task.build_model(assets(head)).double().eval()


def scramble(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def batch(tokens, labels):
    tokens = torch.tensor(tokens)
    clips = torch.randint(256, (len(tokens), 3, 5, 20, 20, 3), dtype=torch.uint8)
    return Batch(clips, tokens, torch.zeros_like(tokens), torch.tensor(labels))


def as_torch_layer(layer):
    reference = nn.TransformerDecoderLayer(
        64, 4, 128, 0.0, "gelu", 1e-12, batch_first=True
    ).double()
    own, cross = reference.self_attn, reference.multihead_attn
    with torch.no_grad():
        own.in_proj_weight[128:], own.in_proj_bias[128:] = (
            layer.own_value.weight,
            layer.own_value.bias,
        )
        cross.in_proj_weight[:] = torch.cat(
            [layer.query.weight, layer.key.weight, layer.value.weight]
        )
        cross.in_proj_bias[:] = torch.cat([layer.query.bias, torch.randn(64), layer.value.bias])
    own.out_proj, cross.out_proj = layer.own_out, layer.out
    reference.linear1, reference.linear2 = layer.expand, layer.contract
    reference.norm1, reference.norm2, reference.norm3 = layer.norms
    return reference


def test_the_fusion_is_the_paper_s_recurrence_over_torch_s_decoder():
    fusion = scramble(build()[1]).fusion
    video, text = torch.randn(2, 3, 3, 4, 64).double(), torch.randn(2, 5, 6, 64).double()
    lengths = torch.randint(1, 7, (2, 5))
    ours = fusion(video, text, torch.arange(6) >= lengths[..., None])
    layers = [as_torch_layer(layer) for layer in fusion.layers]
    for example, choice in ((0, 0), (0, 4), (1, 2)):
        words = torch.cat([fusion.text_token, text[example, choice, : lengths[example, choice]]])
        question = fusion.text_norm(words + fusion.position[: len(words)])
        summary = fusion.summary
        for clip in range(3):
            steps = [
                torch.cat([fusion.video_token, fusion.from_video(video[example, clip, step])])
                + (fusion.space + fusion.time[step] + fusion.clip[clip, 0])
                for step in range(3)
            ]
            read, memory = summary, torch.cat([fusion.video_norm(torch.cat(steps)), question])
            for layer in layers:
                read = layer(read, memory)
            summary = fusion.norm(summary + read)
        torch.testing.assert_close(ours[example, choice], summary[0])


def test_padding_and_neighbours_do_not_change_an_answer():
    model = scramble(build("choice")[1])
    both = batch([[[2, 3, 0, 0], [4, 0, 0, 0], [0] * 4], [[5, 6, 7, 8]] * 3], [1, 2])
    alone = Batch(
        both.clips[:1], both.tokens[:1, :2, :2], both.segments[:1, :2, :2], both.labels[:1]
    )
    scores = model(both)
    torch.testing.assert_close(scores[0, :2], model(alone)[0])
    assert scores[0, 2] == -torch.inf
    for model.hinge in (False, True):
        model.losses(model(both), both.labels).sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_hinge_by_hand():
    scores, labels = torch.tensor([[1.0, 2.0, 0.5, -3.0, 0.0]]), torch.tensor([0])
    assert build("choice", choice_loss="hinge")[1].losses(scores, labels).item() == 2.5


def test_a_batch_of_only_unknown_answers_has_no_loss():
    task, model = build()
    loss = task.loss(model, batch([[[2, 3]]] * 2, [IGNORED] * 2))
    assert (loss.total.item(), loss.items.item(), model.head.out_features) == (0, 0, 3)


def test_counts_start_at_the_mean():
    outputs = build("count")[1](batch([[[2, 3]]] * 4, [0] * 4))
    assert outputs.tolist() == pytest.approx([3.5] * 4, abs=0.1)


def test_the_penalty_sums_unsquared_norms_and_is_smooth_at_zero():
    task, model = build(penalty=0.001)
    penalty = task.penalty(model)
    expected = sum(each.square().sum().sqrt().item() for each in model.parameters())
    assert penalty.item() == pytest.approx(0.001 * expected)
    penalty.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_weights_follow_their_words_into_another_vocabulary():
    task, old = build()
    new_assets = assets(words="zcb", answers="wzx")
    new = task.build_model(new_assets)
    moved = task.adapt(dict(old.float().state_dict()), assets(), new, new_assets)
    assert moved["text.words.weight"][3].equal(old.text.words.weight[4])  # c
    assert moved["text.words.weight"][2].equal(new.text.words.weight[2])  # z is new
    assert moved["head.weight"][1:].equal(old.head.weight[[2, 0]])
