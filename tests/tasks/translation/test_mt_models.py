"""The models, the search and the scores."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from raytrain.settings import registry
from raytrain.tasks.translation import metrics
from raytrain.tasks.translation.data.dataset import Sentences, make_batch
from raytrain.tasks.translation.data.vocabulary import SpecialTokens, Vocabulary
from raytrain.tasks.translation.models.beam_search import beam_search
from raytrain.tasks.translation.models.hybrid import Hybrid
from raytrain.tasks.translation.models.transformer import Transformer

END, WORDS = 1, (4, 5, 6)
SOURCES = [[4], [5, 6, 4, 4, 6, 5, 5], [6, 6, 5], [5, 4]]


class Digits(Vocabulary):
    size = 7
    marks = SpecialTokens(0, END, [[], []], [[END], [END]], [[2], [3]], [0, 2, 3])
    encode = decode = None


def config_for(**settings):
    dotted = {key.replace("__", "."): value for key, value in settings.items()}
    return registry.configure({"task": "translation", **dotted}).config


@pytest.fixture(params=["transformer", "hybrid"])
def model(request):
    torch.manual_seed(0)
    sizes = config_for(model__width=8, model__heads=2, model__layers=2).model
    hybrid = request.param == "hybrid"
    model = Hybrid(sizes, Digits()) if hybrid else Transformer(sizes, Digits(), 30)
    for parameter in model.parameters():  # large weights give each source its own translation
        torch.nn.init.normal_(parameter, std=0.7)
    with torch.no_grad():
        yield model.double().eval()


def batch_of(sources, targets=None):
    targets = Sentences.of(targets or [[]] * len(sources))
    return make_batch(
        Sentences.of(sources), targets, np.zeros(len(sources), int), Digits.marks, True
    )


def log_probabilities(model, sources, targets):
    """Each pair's, from one pass with no cache."""
    batch = batch_of(sources, targets)
    logits = model.logits(model.encode(batch.source, batch.mask), batch)
    losses = functional.cross_entropy(logits, batch.labels, reduction="none")
    return [-each.sum().item() for each in losses.split([len(each) + 1 for each in targets])]


def searched(model, sources, limits, beam, penalty=1.0):
    batch = batch_of(sources)
    decoder = model.decoder(model.encode(batch.source, batch.mask), batch.mask)
    rules = {"end": END, "banned": Digits.marks.banned, "beam": beam, "penalty": penalty}
    return beam_search(decoder, batch.target[:, :1], torch.tensor(limits), **rules)


def test_a_wide_beam_finds_what_an_exhaustive_search_does(model):
    limits, results = [4, 3, 4, 2], []
    for penalty in (0, 0.6, 1, 2):
        expected = []
        for source, limit in zip(SOURCES, limits, strict=True):
            every = [t for n in range(1, limit + 1) for t in itertools.product(WORDS, repeat=n)]
            scores = log_probabilities(model, [source] * len(every), every)
            worth = [s / (len(t) + 1) ** penalty for s, t in zip(scores, every, strict=True)]
            expected.append(list(every[np.argmax(worth)]))
        assert searched(model, SOURCES, limits, 120, penalty) == expected
        results += map(tuple, expected)
    assert len({len(each) for each in results}) > 1, "the penalty should matter in this test"


def test_a_beam_of_one_takes_the_likeliest_piece_each_time(model):
    expected = []
    for source in SOURCES:
        target = []
        while len(target) < 9:
            batch = batch_of([source], [target])
            logits = model.logits(model.encode(batch.source, batch.mask), batch)[-1]
            piece = max([*WORDS, END] if target else WORDS, key=lambda each: logits[each])
            if piece == END:
                break
            target.append(piece)
        expected.append(target)
    assert searched(model, SOURCES, [9] * 4, 1) == expected


@pytest.mark.parametrize("beam", [1, 2, 5])
def test_neighbours_in_a_batch_change_no_translation(model, beam):
    limits = [3, 12, 0, 7]
    alone = [searched(model, [s], [n], beam)[0] for s, n in zip(SOURCES, limits, strict=True)]
    assert searched(model, SOURCES, limits, beam) == alone
    assert [bool(each) for each in alone] == [True, True, False, True]


def test_padding_changes_no_loss(model):
    targets = [[5] * 9, [4], [6, 4], [4, 5, 6]]
    alone = [log_probabilities(model, [s], [t])[0] for s, t in zip(SOURCES, targets, strict=True)]
    assert log_probabilities(model, SOURCES, targets) == pytest.approx(alone, abs=1e-10)
    assert model.loss(batch_of(SOURCES, targets), 0).item() == pytest.approx(-sum(alone), abs=1e-10)


def test_the_default_model_has_the_published_size():
    vocabulary = Digits()
    vocabulary.size = 9_700
    model = Transformer(config_for(data__path="x").model, vocabulary, 128)
    assert round(sum(each.numel() for each in model.parameters()) / 1e6, 1) == 2.6


def test_scores_are_of_the_corpus_and_of_each_direction():
    config = config_for(data__source="zh", data__target="en", data__both_directions=True)
    ways = metrics.directions(config, ["han", "spaced"])
    hypotheses = ["a b c d e", "我有一只猫", "f g h x", "你好"]
    references = ["a b c d e", "我有一只狗", "f g h i j", "你好"]
    scores = metrics.score(ways, hypotheses, references, [6.0, 1.0, 2.0, 1.0], [6, 2, 2, 10])
    # Matching n-grams over all n-grams, for n from 1 to 4, each summed over both sentences.
    english = 100 * math.exp(1 - 10 / 9) * (8 / 9 * 6 / 7 * 4 / 5 * 2 / 3) ** 0.25
    chinese = 100 * (6 / 7 * 4 / 5 * 2 / 3 * 1 / 2) ** 0.25
    assert scores["bleu_zh_en"] == pytest.approx(english)
    assert scores["bleu_en_zh"] == pytest.approx(chinese)
    assert scores["bleu"] == pytest.approx((english + chinese) / 2)
    assert scores["perplexity_zh_en"] == pytest.approx(math.e)
    assert scores["loss"] == pytest.approx(0.5)
    assert scores.keys() == metrics.monitors(ways).keys()
