"""`export --format huggingface`, and plain tasks that call `from_pretrained`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from harness import folder, raytrain, refused
from hf_kit import models, template, train  # noqa: F401
from torch_kit import write

from raytrain.data import hub
from raytrain.engine.modes import begin_training
from raytrain.errors import UsageError
from raytrain.inference import huggingface
from raytrain.inference.model import SavedModel

pytestmark = [
    pytest.mark.usefixtures("models"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]
PLAIN = """
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytrain.simple import TorchTask


def base():
    return AutoModelForCausalLM.from_pretrained("hub/gpt2")


def lora(model, **options):
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))


class Plain(TorchTask):
    def dataset(self, split):
        if split == "train":
            return [{{"input_ids": list(range(n, n + 6))}} for n in range(20)]

    def network(self):
        return {network}

    def step(self, model, batch):
        model = model["lm"] if isinstance(model, nn.ModuleDict) else model
        return model(**batch, labels=batch["input_ids"]).loss
{more}
"""
IDS = torch.arange(20, 29)[None]


def plain(network, more="", name="run"):
    Path("plain.py").write_text(PLAIN.format(network=network, more=more))
    return train("plain.py", name, "optim.lr=0.05 train.steps=2")


def loaded(path, kind="AutoModelForCausalLM"):
    library = hub.transformers()
    return getattr(library, kind).from_pretrained(path), library.AutoTokenizer.from_pretrained(path)


def trained(run):
    return SavedModel.find(run.name).model(torch.device("cpu"))


def test_an_export_generates_what_predict_does_and_replaces_only_its_own_files(monkeypatch):
    run = train(template(), "run", "model.name=hub/gpt2 optim.lr=0.02")
    with pytest.raises(UsageError, match="is not an export"):
        run.export("hub/gpt2", format="huggingface")
    shutil.rmtree("hub")
    out = run.export("out", {"predict.max_new_tokens": 7}, format="huggingface")
    assert {each.suffix for each in out.iterdir()} == {".json", ".safetensors"}
    assert len({each.stat().st_mode for each in out.iterdir()}) == 1
    model, tokenizer = loaded(out)
    text = tokenizer.decode(model.generate(**tokenizer("Log of", return_tensors="pt"))[0])
    [answer] = run.load_model({"predict.max_new_tokens": 7}).predict(["Log of"])
    assert text == "Log of" + answer["completion"] != "Log of"

    about = json.loads((out / "raytrain.json").read_text())
    about["files"] += ["model-2.safetensors", "../lm.py"]
    (out / "raytrain.json").write_text(json.dumps(about))
    for name in ("model-2.safetensors", "README.md"):
        (out / name).write_text("earlier")
    before = {each.name: each.read_bytes() for each in out.iterdir()}
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="output differs"):
        merge = huggingface._merge
        spoiled = lambda net, model: [merge(net, model), model.lm_head.weight.mul_(2)][0]  # noqa: E731
        patch.setattr(huggingface, "_merge", spoiled)
        run.export(out, format="huggingface")
    assert {each.name: each.read_bytes() for each in out.iterdir()} == before
    run.export(out, {"predict.temperature": 0.5}, format="huggingface")
    assert {each.name for each in out.iterdir()} == before.keys() - {"model-2.safetensors"}
    assert Path("lm.py").exists()
    assert loaded(out)[0].generation_config.temperature == 0.5


@pytest.mark.parametrize(
    "options",
    ["", "use_dora=True", "target_modules=['c_attn', 'lm_head'], modules_to_save=['ln_f']"],
)
def test_a_plain_task_with_peft_trains_and_is_merged(options, capsys):
    run = plain(f"lora(base(), {options})")
    assert "eval mode" not in capsys.readouterr().err
    model, tokenizer = loaded(run.export("out", format="huggingface"))
    assert "The tokenizer is that of hub/gpt2" in capsys.readouterr().err
    assert len(tokenizer) == 257
    network = trained(run)
    torch.testing.assert_close(model(IDS).logits, network(IDS).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(model(IDS).logits, loaded("hub/gpt2")[0](IDS).logits, atol=0.01)


def test_a_model_from_from_pretrained_has_its_dropout_under_peft():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(loaded("hub/gpt2")[0], LoraConfig(lora_dropout=0.1))
    assert begin_training(model) is None
    assert all(each.training for each in model.modules())


def test_a_plain_task_stores_the_frozen_weights_once():
    config = hub.transformers().AutoConfig.from_pretrained("hub/gpt2", n_embd=128)
    hub.model_of("AutoModelForCausalLM", config).save_pretrained("hub/gpt2")
    plain("lora(base(), r=2)")
    sizes = {
        each.name[:4]: sum(file.stat().st_size for file in each.iterdir())
        for each in sorted(folder("run").glob("checkpoints/*"))
    }
    assert sizes["step"] * 20 < sizes["froz"]


def test_the_tasks_own_tokenizer_is_found_and_asked_for_where_it_must_differ():
    grown = "[model := base(), model.resize_token_embeddings(258)][0]"
    with pytest.raises(UsageError, match="attribute or a property `tokenizer`"):
        plain(grown).export("out", format="huggingface")
    assert not Path("out").exists()
    more = "\nwords = AutoTokenizer.from_pretrained('hub/gpt2', pad_token='<pad>')"
    out = plain(grown, more, "own").export("out", format="huggingface")
    assert loaded(out)[1].pad_token_id == 257


@pytest.mark.parametrize(
    ("network", "said"),
    [
        ("nn.ModuleDict({'lm': base(), 'other': base()})", "several models: lm, other"),
        ("nn.ModuleDict({'lm': base(), 'head': nn.Linear(2, 2)})", "outside .*: head.weight"),
        (
            "get_peft_model(base(), PromptTuningConfig('CAUSAL_LM', num_virtual_tokens=2))",
            "learned prompt",
        ),
    ],
)
def test_what_from_pretrained_could_not_load_is_refused(network, said):
    with pytest.raises(UsageError, match=said):
        plain(network).export("out", format="huggingface")


def test_a_teacher_is_passed_over_and_a_task_may_choose(capsys):
    run = plain("nn.ModuleDict({'teacher': base().requires_grad_(False), 'lm': lora(base())})")
    model, _ = loaded(run.export("one", format="huggingface"))
    torch.testing.assert_close(model(IDS).logits, trained(run)["lm"](IDS).logits, atol=1e-4, rtol=0)
    more = "\n    def huggingface_parts(self, model):\n        return model['lm'], None"
    run = plain("nn.ModuleDict({'lm': lora(base()), 'head': nn.Linear(2, 2)})", more, "chosen")
    run.export("other", format="huggingface")
    assert "left out: head.weight, head.bias" in capsys.readouterr().err


def test_a_translation_model_translates_as_predict_does(capsys):
    line = "data.sample_pairs=40 data.max_length=90 decode.beam=1 decode.max_ratio=0.1"
    run = train("translation", "run", f"model.name=hub/t5 train.steps=1 {line}")
    shutil.rmtree("hub")
    model, tokenizer = loaded(run.export("out", format="huggingface"), "AutoModelForSeq2SeqLM")
    prefix = capsys.readouterr().err.split("Put '")[1].split("'")[0]
    assert prefix.startswith("translate English to ")
    texts = ["what is", "the colour", "a dog"]
    for text, answer in zip(texts, run.load_model().predict(texts), strict=True):
        inputs = tokenizer(prefix + text, return_tensors="pt", return_token_type_ids=False)
        found = model.generate(**inputs, max_new_tokens=11)[0]  # a forced [CLS], and predict's ten
        assert not {*found[2:].tolist()} & {0, 2, 3, 4}  # no other special token than the end
        assert tokenizer.decode(found, skip_special_tokens=True) == answer["translation"] != ""


def test_other_models_are_refused():
    write()
    raytrain("submit task=own.py train.steps=1 --name run")
    refused("export run --format huggingface", "is no model of Hugging Face's", "--format mlflow")
    refused("export run --format huggingface --register x", "--register takes an MLflow model")
    assert not Path("run-huggingface").exists()
