"""`HuggingFaceTask`, `LanguageModelTask` and the template of `new --kind huggingface`."""

import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from harness import assert_same_bits, curve, folder
from hf_kit import models, resumed, settings_of, template, train  # noqa: F401
from torch_kit import write

from raytrain.data import hub
from raytrain.engine.checkpoint.init import new_model
from raytrain.engine.prepare import prepare
from raytrain.errors import UsageError
from raytrain.inference.predict import InferenceModel
from raytrain.settings import registry

pytestmark = pytest.mark.usefixtures("models")
GPT2 = "model.name=hub/gpt2 optim.lr=0.02"
TEXTS = [f"Story {n}, in short: " + "the end " * (n % 5) + "came." for n in range(20)]
OWN = """
from peft import IA3Config, LoraConfig, get_peft_model
from raytrain.simple import HuggingFaceTask


class Own(HuggingFaceTask):
    auto_class = "{auto}"

    def dataset(self, split):
        return [self.tokenizer("what is " * n) for n in range(9)]

    def network(self):
        {network}

    def step(self, model, batch): ...
"""


def prepared(task, line):
    task = registry.configure({"task": task, **settings_of(line)})
    return task, prepare(task, lambda *_: None)


def pretrained(task, line):
    task, found = prepared(task, line)
    model = new_model(task, found.assets).eval()
    return model, task.load_pretrained(model, found.folder)


def own(network, auto="AutoModelForCausalLM"):
    Path("own.py").write_text(OWN.format(auto=auto, network=network))
    return "own.py"


def read(line, split="train"):
    """Return the texts that a split's windows spell, and what was prepared."""
    task, found = prepared("lm.py", f"{GPT2} data.val=none data.test=none {line}")
    data = task.open(found.folder, split)
    windows = [data.source[n]["input_ids"].tolist() for n in range(len(data))]
    ids = [t for a, b in zip([[0], *windows], windows, strict=False) for t in b[a[-1] != 0 :]]
    return task.tokenizer.decode(ids).split("<|endoftext|>")[:-1], found


def test_the_template_learns_and_resumes_and_predicts_without_the_hub(home):
    line = f"{GPT2} train.eval_every=4 data.test=none"
    whole = train(template(), "whole", f"{line} train.steps=8")
    assert whole.settings()["model.name"] == str(Path("hub/gpt2").absolute())
    assert curve("whole", "val/loss")[8] < curve("whole", "val/loss")[4] < curve("whole")[1]
    assert len(list(folder("whole").glob("checkpoints/step-*/*.safetensors"))) > 2
    run = train("lm.py", "run", line)
    shutil.rmtree("hub")
    shutil.rmtree(home / "cache")
    resumed("run", "train.steps=8")
    assert_same_bits("whole", "run")

    model = run.load_model({"predict.max_new_tokens": 9})
    prompts = ["Log", "Log of day 3: the", "x" * 250, "x" * 256, ""]
    answers = model.predict(prompts)
    assert answers[:3] == [model.predict([each])[0] for each in prompts[:3]]
    assert answers[:2] == model.predict(prompts[:2])
    assert answers[0]["completion"]
    assert "256 tokens" in answers[3]["error"]
    assert "error" in answers[4]
    assert model._model.predictor.requires == ("transformers",)
    Path("prompts.txt").write_text("Log\nLog of day 3: the\n")
    Path("prompts.csv").write_text("id,prompt\n1,Log\n2,Log of day 3: the\n")
    for name in ("prompts.txt", "prompts.csv"):
        loaded = InferenceModel.load("run", {"predict.max_new_tokens": 9})
        assert list(loaded.answers(Path(name))) == answers[:2]


def test_its_loss_is_that_of_transformers_over_all_tokens_however_the_batch_is_cut():
    Path("train.txt").write_text("\n".join(TEXTS))
    line = "data.path=train.txt data.val=none data.test=none train.batch_size=20 train.steps=1"
    train(template(), "run", f"{GPT2} {line} train.micro_batches=7")
    library = hub.transformers()
    model = library.AutoModelForCausalLM.from_pretrained("hub/gpt2")
    tokenizer = library.AutoTokenizer.from_pretrained("hub/gpt2")
    each = [torch.tensor([[*tokenizer(text).input_ids, 0]]) for text in TEXTS]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in each)
    assert curve("run")[1] == pytest.approx(total / sum(ids.numel() - 1 for ids in each), rel=1e-5)


def test_texts_are_read_whole_from_plain_files_and_tables():
    template()
    Path("a.txt").write_bytes("One, two\r\n  thrée\r\n\r\n\r\nFour\r\n".encode())
    assert read("data.path=a.txt data.max_length=4")[0] == ["One, two", "  thrée", "Four"]
    assert read("data.path=a.txt data.document=paragraph")[0] == ["One, two\n  thrée", "Four"]
    assert read("data.path=a.txt data.document=file")[0] == ["One, two\n  thrée\n\n\nFour"]

    Path("b.csv").write_text('id,Text\n1,"Well, ""no""\nthen"\n2,\n3,Yes\n')
    with pytest.raises(UsageError, match="line 4: no text in text"):
        read("data.path=b.csv")
    texts, found = read("data.path=b.csv data.on_bad=skip")
    assert (texts, found.skipped) == (['Well, "no"\nthen', "Yes"], 1)
    assert "Columns: text = text. Not used: id." in found.notes

    Path("c.jsonl").write_text('{"q": "Why?", "a": "  So.", "turns": [{"role": "user"}]}\n' * 2)
    assert read("data.path=c.jsonl data.columns=q,a")[0] == ["Why?\n  So."] * 2
    for more, said in {"": "Name it with data.columns", "data.columns=turns": "a list"}.items():
        with pytest.raises(UsageError, match=said):
            read(f"data.path=c.jsonl {more}")


def test_a_folder_has_its_splits_and_any_changed_text_is_noticed(home):
    template()
    Path("set/data").mkdir(parents=True)
    many = [f"Line {n}" for n in range(99)]
    parts = {"train-00000-of-00002": many, "train-00001-of-00002": TEXTS, "test": TEXTS[:3]}
    for name, texts in parts.items():
        pq.write_table(pa.table({"text": texts}), f"set/data/{name}.parquet")
    assert read("data.path=set data.test=0.1", "test")[0] == TEXTS[:3]
    texts, found = read("data.path=set")
    assert texts == many + TEXTS
    assert "not used: data/test.parquet" in found.notes[0]
    many[1] = "Line x"
    pq.write_table(pa.table({"text": many}), "set/data/train-00000-of-00002.parquet")
    assert read("data.path=set")[1].fingerprint != found.fingerprint

    for path, size in {"set": 3, "set/data/train-00001-of-00002.parquet": 20}.items():
        task = registry.configure({"task": "lm.py"})
        new = task.prepare_new(Path(path).absolute(), "test", found.assets, home / "cache", print)
        assert new.examples == len(type(task)(task.config).open(new.folder, "test")) == size


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("model.name=hub/bert", "needs a causal language model"),
        ("model.name=hub/t5", "needs a causal language model"),
        ("model.name=./none", "is not a folder"),
        (f"{GPT2} data.max_length=257", "data.max_length=256 or less"),
    ],
)
def test_a_model_that_does_not_suit_is_refused(line, said):
    with pytest.raises(UsageError, match=said):
        prepared(template(), line)


def test_pretrained_tensors_reach_wrapped_copied_and_resized_layers():
    network = """model = self.empty_model()
        model.resize_token_embeddings(260, mean_resizing=False)
        lora = LoraConfig(target_modules=["wpe", "c_fc"], modules_to_save=["ln_f"])
        return get_peft_model(model, lora)"""
    library, ids = hub.transformers(), torch.arange(9)[None]
    theirs = library.AutoModelForCausalLM.from_pretrained("hub/gpt2")
    torch.nn.init.normal_(theirs.transformer.ln_f.weight)
    theirs.save_pretrained("hub/gpt2")
    with pytest.warns(UserWarning, match="fan_in_fan_out"):
        model, note = pretrained(own(network), GPT2)
    torch.testing.assert_close(model(ids).logits[..., :257], theirs(ids).logits)
    assert re.findall(r"[\w.]+\.weight", note) == ["transformer.wte.weight", "lm_head.weight"]


def test_a_new_head_follows_the_seed_and_is_named():
    task = own("return self.empty_model(num_labels=3)", "AutoModelForSequenceClassification")
    (one, note), (other, _) = (pretrained(task, f"model.name=hub/bert seed={n}") for n in (0, 1))
    assert note == "These are not pretrained, and start anew: classifier.weight, classifier.bias."
    torch.testing.assert_close(one.bert.state_dict(), other.bert.state_dict())
    assert not torch.equal(one.classifier.weight, other.classifier.weight)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("network", "said"),
    [
        ("self.empty_model().transformer", "must contain all of self.empty_model"),
        ("self.empty_model(n_layers=2)", "Did you mean n_layer"),
        ("self.empty_model(n_inner=5)", "Only its head and its vocabulary"),
        ("get_peft_model(self.empty_model(), LoraConfig(use_dora=True))", "use_dora may start"),
    ],
)
def test_a_network_that_would_miss_its_pretrained_weights_is_refused(network, said):
    with pytest.raises(UsageError, match=said):
        pretrained(own(f"return {network}"), GPT2)


def test_rows_of_a_hugging_face_data_set_are_padded_and_keep_their_other_columns():
    task, _ = prepared(own("return self.empty_model()"), GPT2)
    rows = [
        {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [5, 6, 7], "note": None},
        {"input_ids": [8], "attention_mask": [1], "labels": [8], "note": "short"},
    ]
    batch = task.collate(rows)
    assert batch.pop("note") == [None, "short"]
    second = {key: tensor[1].tolist() for key, tensor in batch.items()}
    assert second == {
        "input_ids": [8, 0, 0],
        "attention_mask": [1, 0, 0],
        "labels": [8, -100, -100],
    }
    with pytest.raises(UsageError, match="does not take 'tags', remove it"):
        task.collate([each | {"tags": each["labels"]} for each in rows])


def test_a_list_of_numbers_in_a_row_is_the_input_of_a_prediction():
    write(
        """
        def dataset(self, split):
            return [{"id": n, "x": [n, 0.5, 1.0, 2.0], "y": n % 2} for n in range(len(split) * 3)]

        def step(self, model, batch):
            return super().step(model, (batch["x"], batch["y"]))
        """
    )
    [answer] = train("own.py", "run").load_model().predict([[1, 2, 3, 4]])
    assert len(answer["output"]) == 2


def test_the_manuals_classifier_trains_predicts_and_is_exported():
    page = (Path(__file__).parents[2] / "docs/huggingface.md").read_text()
    Path("sentiment.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    rows = [f"what is {'the ' * (n % 3)}{'ab'[n % 2]},{'dis' * (n % 2)}liked" for n in range(40)]
    Path("reviews.csv").write_text("\n".join(["text,label", *rows]))
    line = "model.name=hub/bert data.path=reviews.csv optim.lr=0.02 train.steps=40"
    run, texts = (
        train("sentiment.py", "run", f"{line} train.eval_every=40"),
        ["what is a", "what is b"],
    )
    assert run.load_model().predict(texts) == [{"label": "liked"}, {"label": "disliked"}]
    exported = run.export("out", format="huggingface")
    classify = hub.transformers().pipeline("text-classification", str(exported))
    assert [each["label"] for each in classify(texts)] == ["liked", "disliked"]
