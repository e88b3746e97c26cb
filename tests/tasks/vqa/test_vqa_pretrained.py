"""Pretrained encoders, as tiny random models in folders."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_same_bits, raytrain
from safetensors.torch import load_file, save_file
from vqa_kit import ALL, ROWS, draw_clips, prepare, table, task_for

from raytrain.data import hub
from raytrain.errors import UsageError
from raytrain.inference.predict import InferenceModel
from raytrain.settings import registry
from raytrain.settings.resolve import parse_yaml
from raytrain.tasks.vqa.models import features, swin

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
PATCHES = {**SMALL, "image_size": 8, "patch_size": 4}
WORDS = ["what", "What", "is", "?", "red", "blue", *"01234"]
MODELS = {
    "bert": ("BertForMaskedLM", {**SMALL, "vocab_size": 16, "max_position_embeddings": 40}),
    "roberta": ("RobertaModel", {**SMALL, "vocab_size": 16, "type_vocab_size": 1}),
    "t5": ("T5Model", {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1}),
    "vit": ("ViTForImageClassification", PATCHES),
    "mae": ("ViTMAEModel", PATCHES),
    "resnet": ("ResNetModel", {"embedding_size": 4, "hidden_sizes": [6], "depths": [1]}),
    "clip": ("CLIPModel", {"text_config": {**SMALL, "vocab_size": 16}, "vision_config": PATCHES}),
}
FROZEN = "model.freeze_video=true model.freeze_text=true"


def tokenizer(kind):
    """Only BERT's has segments, and pads with 0."""
    marks = [*["[PAD]", "[CLS]"][:: 1 if kind == "bert" else -1], "[SEP]", "[UNK]", "[MASK]"]
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if kind == "bert" else [])]
    vocab = {word: number for number, word in enumerate(marks + WORDS)}
    return hub.transformers().BertTokenizer(vocab, do_lower_case=False, model_input_names=names)


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    root = tmp_path_factory.mktemp("zoo")
    for name, (kind, settings) in MODELS.items():
        kind = getattr(hub.transformers(), kind)
        kind(kind.config_class(**settings)).save_pretrained(root / name)
        if name not in ("vit", "mae", "resnet"):
            tokenizer(name).save_pretrained(root / name)
    stated = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5, "do_normalize": True}
    (root / "vit/preprocessor_config.json").write_text(json.dumps(stated))
    return root


@pytest.fixture(autouse=True)
def data():
    draw_clips()
    table("all.csv", ROWS)
    header = ("video", "question", "answer", "choices")
    choices = ("red|blue 1 2", "blue|red|3")
    rows = [(v, q + " is" * (n % 3), "red", choices[n % 2]) for n, (v, q, _) in enumerate(ROWS)]
    table("choices.csv", rows, header)


def pair(zoo, video="vit", text="bert"):
    return f"model.video_encoder={zoo / video} model.text_encoder={zoo / text} model.width=8"


def ready(settings):
    task, prepared = prepare(f"data.path=choices.csv {ALL} {settings}")
    torch.manual_seed(0)
    model = task.build_model(prepared.assets)
    task.load_pretrained(model, prepared.folder)
    return model.eval(), task.open(prepared.folder, "train").batch(np.arange(4), None), prepared


def test_the_encoders_give_what_transformers_gives(zoo):
    model, batch, prepared = ready(pair(zoo))
    vit, bert = (hub.transformers().AutoModel.from_pretrained(zoo / n) for n in ("vit", "bert"))
    pixels = (batch.clips[0, 0] / 255 - torch.tensor([0.1, 0.2, 0.3])) / 0.5
    theirs = vit(pixels.permute(0, 3, 1, 2), interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(model.video(batch.clips[0])[0], theirs)
    model.video.grid = 1
    pooled = torch.stack([theirs[:, 0], theirs[:, 1:].mean(1)], 1)
    torch.testing.assert_close(model.video(batch.clips[0])[0], pooled)
    theirs = bert(**tokenizer("bert")("What is 0?", "red", return_tensors="pt")).last_hidden_state
    torch.testing.assert_close(model.text(batch.tokens[0], batch.segments[0])[:1, :8], theirs)
    assert not prepared.warnings


@pytest.mark.parametrize(
    ("video", "text", "extra", "cells"),
    [
        ("vit", "bert", "model.grid=3", 10),
        ("resnet", "roberta", "data.frames=shuffled", 16),
        ("clip", "t5", "data.frames=blank", 17),
        ("vit", "clip", "model.pixel_mean=0,0,0", 17),
    ],
)
def test_cached_features_are_those_of_the_encoders(zoo, video, text, extra, cells):
    settings = f"{pair(zoo, video, text)} {FROZEN} {extra} model.dropout=0"
    model, cached, prepared = ready(settings)
    other, live, _ = ready(f"{settings} data.cache_features=false")
    assert (cached.video.shape[:4], cached.clips.numel()) == ((4, 3, 5, cells), 0)
    assert live.video is live.text is None
    torch.testing.assert_close(other.train()(live), model(cached))  # frozen: no dropout
    assert not any(
        each.requires_grad for each in (*model.video.parameters(), *model.text.parameters())
    )
    assert ("ImageNet" in str(prepared.warnings)) == (video != "vit")


def test_each_file_is_encoded_once_and_alike_on_every_node(zoo, monkeypatch):
    calls, encode = [], features.encode_clips
    monkeypatch.setattr(features, "encode_clips", lambda *args: calls.append(1) or encode(*args))
    settings = f"{pair(zoo)} {FROZEN} {ALL}"
    table("few.csv", ROWS[4:9])
    prepare(f"{settings} data.path=few.csv")
    task, here = prepare(f"{settings} data.path=all.csv")
    assert len(calls) == 12
    shutil.copytree(zoo, "elsewhere")
    _, there = prepare(f"{pair(Path('elsewhere'))} {FROZEN} {ALL} data.path=all.csv", "other")
    assert (here.assets, here.fingerprint) == (there.assets, there.fingerprint)
    assert b"local" not in here.assets["text.tokenizer_config.json"]  # differs when offline
    assert there.settings["model.text_encoder"] == str(Path("elsewhere/bert").resolve())
    ours, theirs = (task.open(e.folder, "train").batch(np.arange(36), None) for e in (here, there))
    assert ours.video.equal(theirs.video)
    assert ours.text.equal(theirs.text)


def test_frozen_features_are_standardised_by_the_training_media_alone(zoo):
    task, prepared = prepare(f"data.path=all.csv {pair(zoo)} {FROZEN} data.test=0.5")
    model, train = task.build_model(prepared.assets), task.open(prepared.folder, "train")
    task.load_pretrained(model, prepared.folder)
    seen = model.standardiser(train.batch(np.arange(len(train)), None).video)
    assert seen.mean((0, 1, 2)).abs().max() < 1e-4
    assert seen.square().mean().item() == pytest.approx(1)
    for settings in (f"{FROZEN} model.standardise=false", ""):
        assert ready(f"{pair(zoo)} {settings}")[0].standardiser(seen).equal(seen)


def test_features_never_belong_to_other_weights_than_the_model_s(zoo):
    shutil.copytree(zoo, "own")
    settings = f"{pair(Path('own'))} {FROZEN}"
    model, _, _ = ready(settings)
    weights = {name: each.clone() for name, each in model.state_dict().items()}
    save_file(weights, "same.safetensors")
    weights["text.inner.embeddings.LayerNorm.bias"] += 1
    save_file(weights, "tuned.safetensors")
    assert ready(f"{settings} train.init_from=same.safetensors")[1].text is not None
    for first in ("tuned.safetensors", "s3://bucket/same.safetensors"):
        _, batch, prepared = ready(f"{settings} train.init_from={first}")
        assert (batch.text, prepared.settings["data.cache_features"]) == (None, False)

    file = "own/vit/model.safetensors"
    save_file({name: each + 1 for name, each in load_file(file).items()}, file)
    with pytest.raises(UsageError, match="encoder has changed since this run began"):
        model(ready(settings)[1])


def test_fine_tuning_reaches_both_encoders_and_does_not_depend_on_micro_batches(zoo):
    model, batch, _ = ready(f"{pair(zoo, 'resnet')} model.dropout=0")
    model.train().losses(model(batch), batch.labels).sum().backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)
    torch.testing.assert_close(model.video(batch.clips[0])[:1], model.video(batch.clips[0, :1]))
    rates = task_for(f"{pair(zoo)} model.freeze_video=true").config.optim.group_lr
    assert rates == {"text": 2e-5}


def test_a_model_with_small_encoders_can_start_a_pretrained_one(zoo):
    (old, _, theirs), (new, _, ours) = ready("model.width=8"), ready(pair(zoo))
    weights = task_for("").adapt(old.state_dict(), theirs.assets, new, ours.assets)
    assert weights["head.weight"].equal(old.head.weight)


def test_a_run_resumes_exactly_without_its_cache_and_predicts_without_anything(zoo, home):
    shutil.copytree(zoo, "own")
    line = (
        f"submit task=vqa data.path=choices.csv {pair(Path('own'))} model.freeze_video=true "
        "data.frame_size=16 train.batch_size=8 train.threads=1 train.log_every=1 "
        "optim.schedule=constant train.eval_every=2 data.test=none"
    )
    raytrain(f"{line} train.steps=4 --name unbroken")
    raytrain(f"{line} train.steps=2 --name broken")
    shutil.rmtree(home / "cache")
    raytrain("resume broken train.steps=4")
    assert_same_bits("unbroken", "broken")
    questions = [{"video": Path("clips/0.gif"), "question": "What?", "choices": ["Red", "blue"]}]
    answers = InferenceModel.load("unbroken").predict(questions)
    for gone in (home / "cache", "own"):
        shutil.rmtree(gone)
    assert InferenceModel.load("broken").predict(questions) == answers
    assert answers[0]["answer"] in ("Red", "blue")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.freeze_text=true", "Set model.text_encoder"),
        ("model.video_weights=random", "is for Video Swin"),
        ("model.video_encoder=swin3d-b", "Did you mean swin3d_b"),
        ("model.video_encoder=swin3d_b model.video_weights=gone.pth", "is not a file"),
        ("model.video_encoder=swin3d_b", "needs a torchvision"),
        ("model.text_encoder=./gone", "is not a folder"),
        ("model.text_encoder=clips", "Cannot load model.text_encoder="),
        ("model.text_encoder={zoo}/vit", "is a vit model"),
        ("model.video_encoder={zoo}/bert", "is a bert model"),
        ("model.video_encoder={zoo}/mae", "other features each time"),
        ("model.text_encoder={zoo}/bert data.max_words=41", "with data.max_words=41"),
        ("model.text_encoder={zoo}/bert data.max_words=4", "needs data.max_words=5"),
    ],
)
def test_a_mistake_with_an_encoder_is_named(zoo, settings, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(UsageError, match=message):
        prepare(f"data.path=all.csv {settings.format(zoo=zoo)}")


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("ran").resolve(),)


def test_a_model_s_code_and_pickles_are_not_run_and_its_gaps_are_not_filled(zoo):
    shutil.copytree(zoo / "bert", "own")
    weights, settings = (
        load_file("own/model.safetensors"),
        "data.path=all.csv model.text_encoder=own",
    )
    save_file({k: v for k, v in weights.items() if "query" not in k}, "own/model.safetensors")
    with pytest.raises(UsageError, match=r"no weights for:\n.*query"):
        prepare(settings)
    Path("own/model.safetensors").unlink()
    torch.save({**weights, "extra": Marker()}, "own/pytorch_model.bin")
    with pytest.raises(UsageError, match="Cannot load"):
        prepare(settings)
    with pytest.raises(UsageError, match="holds more than tensors"):
        swin.read(Path("own/pytorch_model.bin"))
    Path("own/custom.py").write_text("open('ran', 'w')")
    custom = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    Path("own/config.json").write_text(json.dumps(custom))
    with pytest.raises(UsageError, match="custom code"):
        prepare(settings)
    assert not Path("ran").exists()


def test_video_swin_s_own_checkpoints_are_renamed_and_must_be_whole():
    names = {
        "backbone.layers.2.blocks.17.mlp.fc2.bias": "features.4.17.mlp.3.bias",
        "backbone.layers.1.downsample.norm.bias": "features.3.norm.bias",
        "features.0.1.mlp.0.bias": "features.0.1.mlp.0.bias",
    }
    weights = {name: torch.zeros(1) for name in names}
    torch.save({"meta": {"epoch": 30}, "state_dict": weights}, "swin.pth")
    save_file(weights, "swin.safetensors")
    for file in ("swin.pth", "swin.safetensors"):
        assert set(swin.read(Path(file))) == set(names.values())
    with pytest.raises(UsageError, match=r"weight is absent.*\n.*bias is \[1\], not \[3\]"):
        swin.fill(torch.nn.Linear(2, 3), {"bias": torch.zeros(1)}, "The file")


def test_video_swin_gives_what_torchvision_gives(monkeypatch):
    video = pytest.importorskip("torchvision.models.video")
    theirs = video.swin3d_t().eval()
    monkeypatch.setenv("TORCH_HOME", "torch")  # where torchvision looks before it downloads
    Path("torch/hub/checkpoints").mkdir(parents=True)
    file = Path("torch/hub/checkpoints", Path(video.Swin3D_T_Weights.DEFAULT.url).name)
    torch.save(theirs.state_dict(), file)
    settings = "model.video_encoder=swin3d_t data.frame_size=64 data.scales=1"
    model, batch, _ = ready(settings)
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    scores = theirs(((batch.clips[0] / 255 - mean) / std).permute(0, 4, 1, 2, 3))
    cells = model.video(batch.clips[0])
    assert cells.shape == (1, 3, 4, 768)
    torch.testing.assert_close(theirs.head(cells.mean((1, 2))), scores)
    cached = ready(f"{settings} model.video_weights={file} model.freeze_video=true")[1]
    torch.testing.assert_close(cached.video[0], cells)


@pytest.mark.parametrize("name", registry.configs("vqa"))
def test_every_shipped_config_is_valid(name):
    text = registry.config_file(name).read_text()
    config = registry.configure(parse_yaml(text, name)).config
    if config.model.video_encoder == "swin3d_b":
        assert "not reproduced" in text.partition("\n")[0]
        assert config.optim.group_lr == dict.fromkeys(("video", "text"), config.optim.lr)
        assert config.optim.lr * config.optim.floor == pytest.approx(1e-8, rel=0.02)
