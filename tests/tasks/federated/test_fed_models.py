"""The classifiers' shapes, and what they must not see."""

import numpy as np
import pytest
import torch
from fed_kit import configure

from raytrain.engine.plan import stream
from raytrain.tasks.federated.data.dataset import flip_and_crop
from raytrain.tasks.federated.data.schema import Schema
from raytrain.tasks.federated.data.words import FIRST, PAD
from raytrain.tasks.federated.models.factory import build, choose
from raytrain.tasks.federated.models.images import ZeroPadShortcut


def images(side, channels, classes=10):
    names = list(map(str, range(classes)))
    return Schema("images", [side, side, channels], names, [120.0] * channels, [60.0] * channels)


def model_of(line, schema):
    return build(configure(line).config.model, schema)


@pytest.mark.parametrize(
    ("name", "schema", "weights"),
    [
        ("logreg", images(28, 1), 7850),
        ("mlp", images(28, 1), 784 * 128 + 128 + 1290),
        ("cnn", images(5, 3, 2), 1216 + 12_832 + 16_512 + 258),
        ("resnet18", images(28, 1), 11_175_370),
        ("resnet32", images(32, 3), 464_154),
        ("resnet32", images(7, 3, 100), 464_154 + 90 * 65),
        ("resnet56", images(32, 3), 853_018),
    ],
)
def test_a_model_has_its_published_size_and_a_head_for_the_data(name, schema, weights):
    model = model_of(f"model.name={name}", schema)
    assert sum(each.numel() for each in model.parameters()) == weights
    batch = torch.zeros(2, *schema.shape, dtype=torch.uint8)
    assert model(batch).shape == (2, len(schema.classes))


def test_the_default_suits_the_data():
    schemas = images(28, 1), images(32, 3), Schema("numbers", [30], []), Schema("text", [2], [])
    assert [choose("auto", each) for each in schemas] == ["cnn", "resnet32", "mlp", "rnn"]


def test_a_shortcut_takes_every_second_pixel_between_channels_of_zeros():
    out = ZeroPadShortcut(2, 4)(features := torch.randn(1, 2, 4, 4))
    assert torch.equal(out[:, 1:3], features[:, :, ::2, ::2])
    assert not out[:, [0, 3]].any()


@pytest.mark.parametrize("cell", ["lstm", "gru", "tanh"])
@pytest.mark.parametrize("pooling", ["max", "mean"])
def test_a_padded_sentence_is_read_as_torch_reads_it_alone(cell, pooling):
    schema = Schema("text", [2], list("abc"), words=list("uvwxyz"))
    model = model_of(f"model.cell={cell} model.pooling={pooling} model.width=5", schema)
    forward, backward = model.directions
    both = type(forward)(64, 5, bidirectional=True)
    reverse = {f"{key}_reverse": value for key, value in backward.state_dict().items()}
    both.load_state_dict(forward.state_dict() | reverse)
    words = torch.tensor([[2, 4, 3, PAD, PAD, PAD], [2, 5, 6, 9, 7, 3]])
    for row, encoded in zip(words, model.encode(words), strict=True):
        states = both(model.words(row[row != PAD]) * model.gain)[0]
        torch.testing.assert_close(encoded, states.amax(0) if pooling == "max" else states.mean(0))
    assert model(words[None]).shape == (1, 3)


def test_first_weights_follow_their_words_and_classes():
    old = Schema("text", [1], ["no", "yes"], words=["bad", "good"])
    new = Schema("text", [1], ["maybe", "yes", "no"], words=["good", "fine"])
    theirs, ours = (model_of("model.width=3", schema) for schema in (old, new))
    moved = configure().adapt(theirs.state_dict(), old.to_assets(), ours, new.to_assets())
    assert torch.equal(moved["head.weight"][1:], theirs.head.weight.flip(0))
    assert torch.equal(moved["head.weight"][0], ours.head.weight[0])
    assert torch.equal(moved["words.weight"][FIRST], theirs.words.weight[FIRST + 1])


def test_frozen_vectors_are_read_alike_once_they_are_learned():
    old, new = (Schema("text", [1], list("ab"), words=["good"], frozen_width=w) for w in (64, 0))
    theirs, ours = (model_of("model.width=3", schema) for schema in (old, new))
    ours.load_state_dict(
        configure().adapt(theirs.state_dict(), old.to_assets(), ours, new.to_assets())
    )
    words = torch.tensor([[[2, FIRST, 3]]])
    torch.testing.assert_close(ours(words), theirs(words))


def test_augmentation_reaches_every_shift_and_mirror():
    image = np.zeros((12, 12, 1), np.uint8)
    image[5, 5:7, 0] = 1, 2
    crops = flip_and_crop(np.stack([image] * 2000), stream(0, 0, 2000))
    shifted = [np.roll(image, (y, x), (0, 1)) for y in range(-4, 5) for x in range(-4, 5)]
    expected = {each.tobytes() for one in shifted for each in (one, one[:, ::-1])}
    assert {crop.tobytes() for crop in crops} == expected
