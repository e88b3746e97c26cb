"""Writing a run's model as a folder that CTranslate2 loads."""

import shutil
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from raytrain.data import hub
from raytrain.engine.devices import CPU
from raytrain.errors import UsageError
from raytrain.inference import huggingface
from raytrain.inference.model import Changes, SavedModel
from raytrain.inference.model_folder import describe, new_export
from raytrain.runs.run import RunDir
from raytrain.search.ranking import best_run_of
from raytrain.task import CTranslate2Parts, HuggingFaceParts


def _from_spec(parts: CTranslate2Parts, folder: Path, quantization: str | None) -> None:
    parts.spec.validate()
    parts.spec.optimize(quantization)
    folder.mkdir()
    parts.spec.save(str(folder))
    for name, content in parts.files.items():
        (folder / name).write_bytes(content)


def _from_transformers(source: Path, folder: Path, quantization: str | None) -> None:
    """The tokenizer goes into a folder of its own, since both libraries have a config.json."""
    converter = import_module("ctranslate2.converters").TransformersConverter(str(source))
    with hub.blamed_on("the model in CTranslate2", huggingface.OTHERWISE):
        converter.convert(str(folder), quantization=quantization)
    shutil.copytree(source, folder / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors*"))


def _options(parts: HuggingFaceParts) -> dict[str, Any]:
    """Return the generation config as arguments of `translate_batch`."""
    if not parts.model.config.is_encoder_decoder:
        return {}
    own, names = parts.model.generation_config, parts.tokenizer.convert_ids_to_tokens
    known = [each for each in own.suppress_tokens or () if each < len(parts.tokenizer)]
    options = {
        "beam_size": own.num_beams or 1,
        "length_penalty": own.length_penalty,
        "max_decoding_length": own.max_length,
        "suppress_sequences": [[name] for name in names(known)],
    }
    return {key: value for key, value in options.items() if value is not None}


def _prefix_note(parts: HuggingFaceParts) -> list[str]:
    forced = getattr(getattr(parts.model, "generation_config", None), "forced_bos_token_id", None)
    if forced is None:
        return []
    return [
        f"Give each source the target_prefix {parts.tokenizer.convert_ids_to_tokens([forced])}."
    ]


def export(
    run: RunDir,
    target: Path,
    changes: Changes = None,
    checkpoint: str | int = "best",
    quantization: str | None = None,
) -> list[str]:
    """Write the model into a new or empty folder, or over an earlier export. Returns notes."""
    if not find_spec("ctranslate2"):
        raise UsageError("This format needs its library: pip install 'raytrain[ctranslate2]'.")
    run = best_run_of(run)
    saved = SavedModel.of(run, changes, checkpoint)
    with new_export(target, "ctranslate2") as folder, torch.random.fork_rng(devices=[]):
        network, task, assets, steps = saved.model(CPU), saved.task, saved.assets, saved.steps
        del saved  # its copy of the weights
        if own := task.ctranslate2_parts(network, assets):
            _from_spec(own, folder, quantization)
            options, notes, translates = dict(own.options), list(own.notes), True
        else:
            parts = huggingface.write(task, network, run, source := folder.with_name("source"))
            _from_transformers(source, folder, quantization)
            options, notes = _options(parts), [*parts.notes, *_prefix_note(parts)]
            translates = parts.model.config.is_encoder_decoder
        if translates:
            import_module("ctranslate2").Translator(str(folder))  # it must load
        facts = {"steps": steps, "quantization": quantization, "translate_batch": options}
        describe(folder, "ctranslate2", run, facts | {"notes": notes})
    return notes
