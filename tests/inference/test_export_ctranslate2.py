"""`export --format ctranslate2`, against the library itself."""

import json
from pathlib import Path

import ctranslate2
import pytest
import sentencepiece
import torch
import transformers
from harness import raytrain, refused
from model_zoo import PAIRS, SMALL, line_of

from raytrain.tasks.translation.sample import LANGUAGES, pairs

FORMAT = "--format ctranslate2"


def about(folder):
    return json.loads(Path(folder, "raytrain.json").read_text())


def predicted(texts, settings=""):
    Path("asked.txt").write_text("\n".join(texts) + "\n")
    return raytrain(f"predict run asked.txt {settings}").out.splitlines()


def translated(folder, texts):
    pieces = sentencepiece.SentencePieceProcessor(model_file=f"{folder}/sentencepiece.model")
    sources, options = pieces.encode(texts, out_type=str), about(folder)["translate_batch"]
    results = ctranslate2.Translator(folder).translate_batch(sources, **options)
    return [pieces.decode(each.hypotheses[0]) for each in results]


def test_the_transformer_translates_as_the_run_does_in_both_directions():
    model = "model.width=32 model.layers=2 model.heads=2 data.both_directions=true decode.beam=3"
    raytrain(f"submit task=translation {model} data.sample_pairs=400 train.steps=150 --name run")
    asked = list(pairs(12, 1))
    for way, language in enumerate(LANGUAGES[::-1]):
        texts = [pair[way] for pair in asked]
        raytrain(f"export run {FORMAT} predict.to={language} -o model")
        assert translated("model", texts) == predicted(texts, f"predict.to={language}")
        assert len(set(translated("model", texts))) > 6
    assert about("model")["translate_batch"]["beam_size"] == 3

    raytrain(f"export run {FORMAT} --quantization int8 predict.to={language}")
    small, whole = (Path(each, "model.bin").stat().st_size for each in ("run-ctranslate2", "model"))
    assert small < 0.7 * whole
    assert ctranslate2.Translator("run-ctranslate2").compute_type.startswith("int8")
    both = zip(translated("run-ctranslate2", texts), translated("model", texts), strict=True)
    assert sum(ours == theirs for ours, theirs in both) > 6


def test_a_hugging_face_model_has_its_tuned_probabilities(tiny_hub):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_hub / "gpt2")
    raytrain("new lm --kind huggingface")
    raytrain(f"submit task=lm.py model.name={tiny_hub}/gpt2 train.steps=3 optim.lr=0.05 --name run")
    raytrain("export run --format huggingface -o tuned")
    raytrain(f"export run {FORMAT} -o model")
    own = transformers.AutoTokenizer.from_pretrained("model/tokenizer")
    ids = torch.tensor(own("A dog runs.")["input_ids"])
    [scored] = ctranslate2.Generator("model").score_batch([own.convert_ids_to_tokens(ids)])
    with torch.no_grad():
        before, after = (
            each(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0].tolist()
            for each in (model, type(model).from_pretrained("tuned"))
        )
    assert scored.log_probs == pytest.approx(after, abs=1e-3)
    assert scored.log_probs != pytest.approx(before, abs=1e-2)
    refused(f"export run {FORMAT} -o tuned", "not an export in this format")


def test_what_it_cannot_hold_is_refused_and_leaves_no_folder():
    raytrain(f"submit task={PAIRS} {SMALL} model.name=hybrid train.steps=1 --name run")
    refused(f"export run {FORMAT}", "no layers for model.name=hybrid", "--format mlflow")
    refused("export run --quantization int8", "is for --format ctranslate2")
    raytrain(f"{line_of('pop')} --name other")
    refused(f"export other {FORMAT}", "no model of Hugging Face's transformers")
    assert not [*Path().glob("*-ctranslate2"), *Path().glob("*-model")]
