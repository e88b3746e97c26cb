"""`TorchTask`: its steps, splits, scores and mistakes."""

import base64
import io
import json
from dataclasses import make_dataclass
from pathlib import Path

import pytest
import torch
from harness import assert_same_bits, curve, raytrain, refused, results, weights
from PIL import Image
from serving import served
from torch_kit import NOISY, configured, plain_loop, prepared, write

from raytrain import open_run
from raytrain.errors import RaytrainError, UsageError
from raytrain.simple.examples import default_batch
from raytrain.simple.means import sums_of

JOB = "submit task=own.py train.steps=9"
TOKENS = """
def step(self, model, batch):
    x, y = batch
    logits, counted = model(x), x[:, 2] > 0.4  # some micro-batches have none
    means = {
        "loss": F.cross_entropy(logits, y.where(counted, -100)),
        "count": counted.sum(),
        "accuracy": ((logits.argmax(1) == y).float().mean(), len(y)),
    }
    rare = x[:, 3] > 1.2
    return means | ({"rare": (x[rare, 0].mean(), rare.sum())} if rare.any() else {})
"""


def test_its_losses_and_weights_are_a_plain_loops():
    write()
    line = "train.steps=9 optim.weight_decay=0"
    summary = raytrain(f"submit task=own.py {line} --name run --json").json
    model, losses = plain_loop(line, lambda model: [torch.optim.Adam(model.parameters(), 0.02)])
    assert curve("run") == pytest.approx(losses, abs=1e-6)
    torch.testing.assert_close(weights("run"), dict(model.state_dict()))
    assert summary["examples"] == {"train": 53, "val": 11, "test": 7, "skipped": 0}
    assert {"train/accuracy", "val/accuracy", "test/accuracy"} < summary["metrics"].keys()
    assert summary["metrics"]["test/accuracy"] * 7 == round(summary["metrics"]["test/accuracy"] * 7)


def test_means_are_weighted_by_their_counts_over_ranks_micro_batches_and_evaluations():
    write(TOKENS)
    line = f"{JOB} train.precision=fp64"
    raytrain(f"{line} train.eval_batch_size=50 --name one")
    raytrain(f"{line} train.micro_batches=5 train.eval_batch_size=2 --name many", ranks=3)
    one, many = results("one"), results("many")
    assert one.keys() == many.keys() > {"train/rare", "train/accuracy", "val/accuracy"}
    assert 0 < len(one["train/rare"]) < 9
    for name, points in one.items():
        assert many[name] == pytest.approx(points, abs=1e-12), name


def test_an_accuracy_in_float32_sums_to_a_whole_number():
    mean = torch.tensor([1.0, 0, 0]).mean()
    assert sums_of({"loss": mean, "accuracy": mean}, 3)["accuracy"].total.item() == 1


def test_randomness_in_the_network_the_step_and_collate_repeats_through_a_resume():
    write(
        NOISY.replace("7", "0"),
        """
        def network(self):
            return nn.Linear(4, 2).apply(lambda it: it.bias.data.fill_(np.random.rand()))

        def collate(self, examples):
            return super().collate(random.sample(examples, len(examples)))

        def step(self, model, batch):
            x, y = batch
            return super().step(model, (x * np.random.beta(2, 2) + random.random(), y))
        """,
    )
    raytrain(f"{JOB} train.eval_every=3 --name whole")
    raytrain(f"{JOB} train.eval_every=3 train.steps=3 --name run")
    raytrain("resume run train.steps=9")
    assert_same_bits("whole", "run")
    again = raytrain("evaluate run --checkpoint last --json").json["metrics"]
    assert again["val/loss"] == curve("run", "val/loss")[9]


def test_a_missing_validation_split_is_held_out_with_a_word_about_augmentation():
    write("def dataset(self, split):\n    return Points(50, True) if split == 'train' else None")
    task, found = configured(), prepared()
    assert found.examples == {"train": 45, "val": 5, "test": 0}
    assert "Held out 5 of 50" in found.notes[0]
    assert ["has its augmentation" in each for each in found.warnings] == [True]
    parts = [task.open(found.folder, split).numbers.tolist() for split in ("train", "val")]
    assert sorted(parts[0] + parts[1]) == list(range(50))
    assert prepared("data.test=0.2 data.val=none").examples == {"train": 40, "val": 0, "test": 10}
    write()
    assert prepared().warnings == []
    assert prepared("data.val=none").examples == {"train": 64, "val": 0, "test": 7}


def test_a_data_set_with_a_generator_of_its_own_or_the_same_splits_is_named_before_training():
    write("def dataset(self, split):\n    return Points(20)")
    assert "dataset('test') has the same examples as dataset('val')." in prepared().warnings
    write(
        """
        def dataset(self, split):
            class Unseeded(Points):
                def __getitem__(self, index):
                    return self.x[index] + np.random.default_rng().normal(), 0
            return Unseeded(20) if split == "train" else None
        """
    )
    assert "has a generator or a counter of its own" in prepared().warnings[0]
    assert prepared().fingerprint == prepared().fingerprint


def test_the_fingerprint_follows_the_examples_and_other_data_can_be_scored():
    write(
        """
        def dataset(self, split):
            rows = (self.config.data.path / split).read_text().split()
            return [(torch.full((4,), float(row)), 0) for row in rows]
        """
    )
    for folder, shift in (("a", 0), ("moved", 0), ("other", 0.5)):
        Path(folder).mkdir()
        for number, split in enumerate(("train", "val", "test")):
            Path(folder, split).write_text(" ".join(str(n + shift) for n in range(9 - number)))
    a, moved, other = (prepared(f"data.path={k}").fingerprint for k in ("a", "moved", "other"))
    assert a == moved != other
    own = raytrain(f"{JOB} data.path=a --name run --json").json["metrics"]["test/loss"]
    same, new = (raytrain(f"evaluate run --data {k} --json").json for k in ("moved", "other"))
    assert same["metrics"]["test/loss"] == own != new["metrics"]["test/loss"]


def test_rows_of_lists_and_dataclasses_are_stacked():
    batch = default_batch([{"ids": [1, 2, 3], "y": 0.5, "text": "a"}] * 2)
    assert (batch["ids"].shape, batch["y"].dtype) == ((2, 3), torch.float32)
    assert batch["text"] == ["a", "a"]
    pair = make_dataclass("Pair", ["x", "y"], frozen=True)
    assert default_batch([pair(torch.ones(3), 1)] * 2).x.shape == (2, 3)
    with pytest.raises(UsageError, match="Give the task a `collate"):
        default_batch([{"ids": [1]}, {"ids": [1, 2]}])


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ("torch.utils.data.DataLoader(Points(9))", "Return its data set"),
        ("iter(Points(9))", "needs a length and an index"),
        ("{'train': Points(9)}[split]", "Return None for a split that the data lacks"),
        ("None", "has no examples"),
        ("[Image.new('L', (2, 2))] * 20", "They are examples"),
    ],
)
def test_what_is_no_data_set_is_refused(returned, words):
    write(f"def dataset(self, split):\n    return {returned}")
    with pytest.raises(RaytrainError, match=words):
        prepared()


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("step(self, model, batch): return model(batch[0])[:, 0]", "shape [8] as loss"),
        ("step(self, model, batch): return {'nll': model(batch[0]).sum()}", 'with no "loss"'),
        ("step(self, model, batch): return model(batch[0]).sum().item()", "returned a float"),
        ("step(self, model, batch): return model(batch[0]).sum().detach()", "has no gradient"),
        ("loss(self, model, batch): return model(batch.batch[0]).mean()", "Loss(mean * n, n)"),
        ("loss(self, model, batch): return model(batch.batch[0]), 8", "The total of Task.loss"),
    ],
)
def test_a_mistaken_loss_is_told_what_to_return(method, words):
    write(f"def {method}")
    err = raytrain(JOB, status=2).err
    assert words in err
    assert "Traceback" not in err


def test_any_entry_can_pick_the_checkpoint_and_a_wrong_name_is_refused_at_once():
    write(TOKENS)
    assert prepared("train.monitor=accuracy").metrics == {"loss": "min", "accuracy": "max"}
    refused(f"{JOB} train.monitor=val/acuracy", "Did you mean accuracy?")


def test_the_default_predictor_takes_the_models_input_flat_or_nested():
    write(
        "def dataset(self, split):\n    return [(x.view(2, 2), y) for x, y in Points(9)]",
        "def network(self):\n    return nn.Sequential(nn.Flatten(), nn.Linear(4, 2))",
    )
    raytrain(f"{JOB} --name run")
    state, x = weights("run", raytrain("show run --json").json["best_step"]), [1.0, 2, 3, 4]
    expected = (state["1.weight"] @ torch.tensor(x) + state["1.bias"]).tolist()
    flat, nested, short, text = (
        open_run("run").load_model().predict([x, [x[:2], x[2:]], [[1.0]], ["a"]])
    )
    assert flat["output"] == nested["output"] == pytest.approx(expected, abs=1e-6)
    assert "error" in short
    assert "not an array of numbers" in text["error"]


ANSWERS = """
def learn(self, train):
    return {"classes": ["low", "high"]}

def answers(self, model, image: list[Image.Image], note: list[str | None]):
    x = torch.tensor(np.stack([each.convert("RGBA").getpixel((0, 0)) for each in image])) / 255
    best = model(self.to_device(x)).argmax(1).tolist()
    return {"label": [self.facts["classes"][each] for each in best], "note": note}
"""


def test_one_more_method_predicts_exports_and_serves():
    write(ANSWERS)
    raytrain(f"{JOB} train.steps=60 --name run")
    Image.new("RGBA", (3, 3), (255, 0, 0, 0)).save("red.png")
    Image.new("RGBA", (3, 3), (0, 255, 0, 0)).save(green := io.BytesIO(), "PNG")
    Path("bad.png").write_text("no image")
    Path("asked.csv").write_text("image,note\nred.png,first\nbad.png,\n")
    red, bad = map(json.loads, raytrain("predict run asked.csv").out.splitlines())
    assert red == {"label": "high", "note": "first"}
    assert bad == {"error": "image is not an image, or is damaged."}
    raytrain("export run -o model")
    with served(Path("model").absolute()) as ask:
        request = {"dataframe_records": [{"image": base64.b64encode(green.getvalue()).decode()}]}
        assert ask(request)["predictions"][0]["label"] == "low"
