"""Translation through the command: updates, scores, predict, and Hugging Face models."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from harness import BIN, curve, folder, predictions, raytrain, refused, start_installed, weights

from raytrain.inference.predict import InferenceModel
from raytrain.runs import home
from raytrain.tasks.translation import sample
from raytrain.tasks.translation.data.vocabulary import FILE, SentencePiece

SMALL = "model.width=32 model.layers=1 model.feedforward=32 model.heads=2 train.threads=1"


def corpus(name, pairs):
    Path(name).write_text("".join(f"{en}\t{de}\n" for en, de in [("en", "de"), *pairs]))
    return f"submit task=translation data.path={name}"


def test_targets_of_2_and_40_tokens_give_one_update_on_one_worker_and_on_two():
    job = corpus("two.tsv", [("b", "a"), ("b a " * 10, "a " * 39)])
    job += f" {SMALL} data.val=none data.test=none model.dropout=0 train.precision=fp64"
    job += " train.batch_size=2 train.steps=1 optim.name=sgd optim.warmup=0 train.clip_norm=0"
    for ranks in (1, 2):
        raytrain(f"{job} optim.lr=1 --name on{ranks}", ranks=ranks)
    assert json.loads((folder("on2") / "progress.json").read_text())["items"] == 2 + 40
    torch.testing.assert_close(weights("on1"), weights("on2"), atol=1e-12, rtol=0)
    moved = weights("on2")["embedding.weight"] - weights("on2", 0)["embedding.weight"]
    assert moved.abs().max() > 0.01


def test_predict_gives_the_tested_lines_and_sacrebleu_gives_their_score(store):
    job = f"submit task=translation {SMALL} data.sample_pairs=1500 data.both_directions=true"
    summary = raytrain(
        f"{job} data.held_out=30 train.steps=120 optim.lr=0.015 --name run --json", tracked=True
    ).json
    assert summary["throughput"]["tokens_per_s"] > summary["throughput"]["examples_per_s"]
    for source, target in (("en", "qaa"), ("qaa", "en")):
        rows = [row for row in predictions("run") if row["to"] == target]
        Path("in").write_text("".join(row["source"] + "\n" for row in rows))
        raytrain(f"predict run in -o out predict.to={target}")
        assert Path("out").read_text().splitlines() == [row["hypothesis"] for row in rows]
        references = folder("run") / f"reports/references.{target}.txt"
        command = [BIN / "sacrebleu", references, "-i", "out", "-w", "6", "-m", "bleu", "chrf"]
        bleu, chrf = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert 0 < bleu["score"] < 100
        for name, theirs in (("bleu", bleu), ("chrf", chrf)):
            ours = summary["metrics"][f"test/{name}_{source}_{target}"]
            assert ours == pytest.approx(theirs["score"], abs=1e-5)
        assert summary["protocol"][f"bleu_{source}_{target}"] == bleu["signature"]

    logged = store.get_run(summary["mlflow_run_id"])
    assert logged.data.metrics["test/perplexity"] == summary["metrics"]["test/perplexity"]
    artifacts = {each.path for each in store.list_artifacts(logged.info.run_id)}
    assert {"hypotheses.en.txt", "hypotheses.qaa.txt", "predictions.table.json"} <= artifacts

    first, second = (row["source"] for row in predictions("run")[0:4:2])
    Path("in").write_bytes(f"\ufeff{first}\r\n\r\n \n{second}\u2028{'a ' * 200}\n{second}".encode())
    piped = ("sh", "-c", 'exec "$0" "$@" < in', BIN / "raytrain")
    result = start_installed("predict run -", program=piped).wait().expect(0)
    one, blank, spaces, long, other, end = result.out.split("\n")
    assert [one, other] == [row["hypothesis"] for row in predictions("run")[0:4:2]]
    assert (blank, spaces, end) == ("", "", "")
    assert long
    assert "input 4: only its first 128 pieces" in result.err
    refused("predict run in predict.to=fr", "translates to qaa and en")
    refused("predict run in model.width=8", "model.width cannot change")
    refused("predict run in -o in", "would replace the input")
    Path("kept").write_text("earlier")
    refused("predict run absent -o kept", "absent")
    assert Path("kept").read_text() == "earlier"


def test_init_from_moves_each_piece_to_its_place_in_the_new_vocabulary():
    pairs = list(sample.pairs(60, 0))
    options = f"{SMALL} train.steps=1 data.test=none data.val=none"
    raytrain(f"{corpus('old.tsv', pairs)} {options} --name old")
    job = corpus("new.tsv", [(en.upper(), de) for en, de in pairs])
    raytrain(f"{job} {options} seed=1 train.init_from=old --name new")
    names = (
        SentencePiece((folder(n) / "assets" / FILE).read_bytes()).names() for n in ("old", "new")
    )
    old, new = ({name: row for row, name in enumerate(each)} for each in names)
    shared = sorted(old.keys() & new.keys(), key=str)
    assert any(old[piece] != new[piece] for piece in shared)
    before = weights("old")["embedding.weight"][[old[piece] for piece in shared]]
    assert torch.equal(weights("new", 0)["embedding.weight"][[new[p] for p in shared]], before)


def hub_folder(kind):
    """Save a tiny model with random weights, as Hugging Face lays one out."""
    import tokenizers
    import transformers

    words = {word for pair in sample.pairs(200, 0) for word in " ".join(pair).split()}
    names = ["<pad>", "</s>", "<unk>", "<s>", *sorted(words)]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: n for n, name in enumerate(names)}, "<unk>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>" if kind == "t5" else "<s> $A </s>", special_tokens=[("</s>", 1), ("<s>", 3)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", unk_token="<unk>",
        bos_token="<s>",
    )  # fmt: skip
    sizes = {
        "t5": {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2},
        "bart": {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
        },
    }
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(names), d_model=16, pad_token_id=0, eos_token_id=1, bos_token_id=3,
        decoder_start_token_id=0 if kind == "t5" else 1, forced_eos_token_id=None, **sizes[kind],
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    model.save_pretrained(kind)
    tokenizer.save_pretrained(kind)
    return model.eval(), tokenizer


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_hugging_face_model_starts_from_its_weights_and_decodes_as_its_library_does(kind):
    model, tokenizer = hub_folder(kind)
    job = f"{corpus('pairs.tsv', sample.pairs(200, 0))} train.threads=1"
    job += f" model.name=./{kind} model.prefix=none optim.lr=0.02 train.steps=60 decode.beam=1"
    raytrain(f"{job} train.eval_every=20 train.monitor=loss checkpoint.keep=99 --name run")
    losses = list(curve("run", "val/loss").values())
    assert losses[-1] < losses[0]

    trained = {key.removeprefix("inner."): value for key, value in weights("run").items()}
    for key, value in model.state_dict().items():
        assert torch.equal(weights("run", 0)[f"inner.{key}"], value)
    model.load_state_dict(trained)
    rows = predictions("run")[:6]
    banned = [[0], [2], [3]]
    for row in rows:
        source = tokenizer(row["source"], return_tensors="pt")["input_ids"]
        lead = torch.tensor([[0] if kind == "t5" else [1, 3]])
        limit = 3 * len(row["source"].split()) + 10
        found = model.generate(
            source, decoder_input_ids=lead, bad_words_ids=banned, max_new_tokens=limit
        )
        assert row["hypothesis"] == tokenizer.decode(found[0], skip_special_tokens=True)

    Path(kind).rename("gone")
    predictor = InferenceModel(home.find("run"), {"predict.beam": 3}).predictor
    sources = [row["source"] for row in rows]
    with torch.no_grad():
        assert predictor.answer(sources) == [predictor.answer([each])[0] for each in sources]
