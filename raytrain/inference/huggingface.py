"""Writing a run's model as a folder that transformers' `from_pretrained` loads."""

import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.data import hub
from raytrain.data.usage import some
from raytrain.engine.devices import CPU
from raytrain.errors import UsageError
from raytrain.inference.model import Changes, SavedModel
from raytrain.inference.model_folder import describe, new_export
from raytrain.runs.run import RunDir
from raytrain.search.ranking import best_run_of
from raytrain.storage import disk
from raytrain.task import AnyTask, HuggingFaceParts

CHOOSE = "give the task a method `huggingface_parts(self, model)` that returns (model, tokenizer)."
OTHERWISE = "`--format mlflow` exports any model."
ADD_TOKENIZER = "Give the task an attribute or a property `tokenizer`."


def _outside(network: nn.Module, model: nn.Module) -> list[str]:
    """Name the weights that are trained, and are no part of the model."""
    inside = set(model.parameters())
    return [
        k for k, each in network.named_parameters() if each.requires_grad and each not in inside
    ]


def _tuners(network: nn.Module, model: nn.Module) -> Iterator[Any]:
    """Yield peft's wrapper of the model, if it has one."""
    if peft := sys.modules.get("peft"):
        for each in network.modules():
            if isinstance(each, peft.PeftModel) and each.active_peft_config.is_prompt_learning:
                raise UsageError(f"A learned prompt cannot be merged into weights. {OTHERWISE}")
            if isinstance(each, peft.tuners.tuners_utils.BaseTuner) and each.model is model:
                yield each


def _find_model(network: nn.Module, what: str) -> Any:
    if not (found := hub.models_in(network)):
        raise UsageError(f"{what} is no model of Hugging Face's transformers. {OTHERWISE}")
    trained = {k: v for k, v in found.items() if any(p.requires_grad for p in v.parameters())}
    if len(found := trained or found) > 1:
        raise UsageError(f"{what} has several models: {some([*found])}. To choose, {CHOOSE}")
    [model] = found.values()
    list(_tuners(network, model))
    if outside := _outside(network, model):
        raise UsageError(
            f"{what} trains weights outside its {type(model).__name__}, which from_pretrained "
            f"could not load: {some(outside, 4)}. {OTHERWISE} To export that part alone, {CHOOSE}"
        )
    return model


def _find_tokenizer(task: AnyTask, network: nn.Module, model: Any) -> HuggingFaceParts:
    """The task's own may have changed, so it comes before that of the model's name."""
    library = hub.transformers()
    kinds = library.PreTrainedTokenizerBase, library.ProcessorMixin
    kinds += library.ImageProcessingMixin, library.FeatureExtractionMixin  # type: ignore[assignment]
    for name in ("tokenizer", "processor"):
        if isinstance(own := getattr(task, name, None), kinds):
            return HuggingFaceParts(model, own)
    for owner in (task, network, type(task), sys.modules.get(type(task).__module__)):
        held = {k: v for k, v in getattr(owner, "__dict__", {}).items() if isinstance(v, kinds)}
        if len(set(map(id, held.values()))) > 1:
            raise UsageError(f"The task has several tokenizers: {some([*held])}. {ADD_TOKENIZER}")
        for name, own in held.items():
            return HuggingFaceParts(model, own, [f"The tokenizer is the task's `{name}`."])
    return _tokenizer_by_name(model)


def _tokenizer_by_name(model: Any) -> HuggingFaceParts:
    library, name, reads_text = hub.transformers(), model.name_or_path, _reads_text(model)
    options: dict[str, Any] = {
        "revision": getattr(model.config, "_commit_hash", None),
        **hub.NO_CODE,
    }
    with suppress(UsageError), hub.blamed_on(name):
        if name and not reads_text:
            found = library.AutoProcessor.from_pretrained(name, **options)
            return HuggingFaceParts(model, found, [f"The processor is that of {name}."])
        original = name and library.AutoConfig.from_pretrained(name, **options)
        if original and _words(original) == _words(model.config):  # or it has tokens of its own
            found = hub.fetch_tokenizer("model", name, options["revision"])
            note = f"The tokenizer is that of {name}, since the task has no attribute `tokenizer`."
            return HuggingFaceParts(model, found, [note])
    if reads_text:
        raise UsageError(f"Cannot tell which tokenizer the model was trained with. {ADD_TOKENIZER}")
    return HuggingFaceParts(model, None, ["It has no processor: the task has no `processor`."])


def _reads_text(model: Any) -> bool:
    return bool(model.main_input_name == "input_ids")


def _words(config: Any) -> int:
    return getattr(config.get_text_config(), "vocab_size", 0)


def _parts(task: AnyTask, network: nn.Module, what: str) -> HuggingFaceParts:
    if (given := task.huggingface_parts(network)) is None:
        return _find_tokenizer(task, network, _find_model(network, what))
    chosen, tokenizer, notes = HuggingFaceParts(*given)
    model = _find_model(chosen, "What `huggingface_parts` returns")
    if outside := _outside(network, model):
        notes = [*notes, f"These trained weights are left out: {some(outside, 4)}."]
    return HuggingFaceParts(model, tokenizer, notes)


def _merge(network: nn.Module, model: Any) -> list[str]:
    """Fold peft's adapters into the weights, in place."""
    if not (tuners := list(_tuners(network, model))):
        if getattr(model, "peft_config", None):
            raise UsageError("To merge its adapters, wrap the model with peft's get_peft_model.")
        return []
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    for layer in (each.base_layer for each in model.modules() if "base_layer" in each._modules):
        if uses[getattr(layer, "weight", None)] > 1:  # or merging would change what it is tied to
            layer.weight = nn.Parameter(layer.weight.detach().clone())
            model.config.tie_word_embeddings = False
    with hub.blamed_on("the adapters into the weights", OTHERWISE):
        tuners[0].merge_and_unload()
    return ["The adapters are merged into the weights."]


@torch.no_grad()
def _output(model: Any) -> Tensor | None:
    """Return its first output for a few tokens, if tokens are all that it takes."""
    if not _reads_text(model):
        return None
    ids = torch.arange(3, 11)[None] % _words(model.config)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    try:
        found: Tensor = model(input_ids=ids, attention_mask=torch.ones_like(ids), **decoder)[0]
    except (TypeError, ValueError, AttributeError):
        return None
    return found.double()


def _verify(folder: Path, model: Any, expected: Tensor | None, tokenizer: Any) -> None:
    """`expected` is the output of the model as it was trained, before any merge."""
    library, options = hub.transformers(), {"local_files_only": True, **hub.NO_CODE}
    with hub.blamed_on("the export, which is not written"):
        loaded = type(model).from_pretrained(folder, use_safetensors=True, dtype="auto", **options)
        if isinstance(tokenizer, library.PreTrainedTokenizerBase):
            same = library.AutoTokenizer.from_pretrained(folder, **options)
            if same(text := "A dog runs 3 km.")["input_ids"] != tokenizer(text)["input_ids"]:
                raise ValueError("its tokenizer gives other tokens than the task's.")
        ours, theirs = model.state_dict(), loaded.state_dict()
        if wrong := [
            name
            for name in sorted(ours.keys() | theirs.keys())
            if name not in ours.keys() & theirs.keys()
            or not torch.equal(ours[name].to(theirs[name].dtype), theirs[name])
        ]:
            raise ValueError(f"from_pretrained does not restore {some(wrong, 4)}. {OTHERWISE}")
        if expected is not None and (found := _output(loaded)) is not None:
            tolerance = 1e-3 if loaded.dtype.itemsize >= 4 else 0.1
            if not (found - expected).abs().max() <= tolerance * expected.abs().max():
                raise ValueError(f"its output differs from the trained model's. {OTHERWISE}")


def _write(parts: HuggingFaceParts, folder: Path) -> None:
    model, tokenizer, _ = parts
    disk.require_room(folder.parent, model.get_memory_footprint(), "The model")
    # save_pretrained refuses the generation configs of many published models, which load well.
    if generation := model.can_generate() and model.generation_config:
        model.generation_config = type(generation)()
    model.save_pretrained(folder)
    for file in folder.glob("*.safetensors"):  # written for their owner alone, unlike the rest
        shutil.copymode(folder / hub.CONFIG, file)
    if generation:
        generation._from_model_config = False
        generation.to_json_file(folder / hub.GENERATION)
    if isinstance(tokenizer, hub.transformers().PreTrainedTokenizerBase):
        hub.save_tokenizer(tokenizer, folder)
    elif tokenizer is not None:
        tokenizer.save_pretrained(folder)


def write(task: AnyTask, network: nn.Module, run: RunDir, folder: Path) -> HuggingFaceParts:
    """Make the folder, and check that it loads."""
    parts = _parts(task, network, f"The network of {run.name}")
    if not (kind := type(parts.model)).__module__.startswith("transformers."):
        raise UsageError(
            f"{kind.__name__} is not a class of transformers, so from_pretrained could not "
            f"load it without its code. {OTHERWISE}"
        )
    expected, notes = _output(parts.model), [*parts.notes, *_merge(network, parts.model)]
    _write(parts, folder)
    _verify(folder, parts.model, expected, parts.tokenizer)
    return parts._replace(notes=notes)


def export(
    run: RunDir, target: Path, changes: Changes = None, checkpoint: str | int = "best"
) -> list[str]:
    """Write the model into a new or empty folder, or over an earlier export. Returns notes."""
    run = best_run_of(run)
    saved = SavedModel.of(run, changes, checkpoint)
    with new_export(target, "huggingface") as folder, torch.random.fork_rng(devices=[]):
        network, task, steps = saved.model(CPU), saved.task, saved.steps
        del saved  # its copy of the weights
        notes = list(write(task, network, run, folder).notes)
        describe(folder, "huggingface", run, {"steps": steps, "notes": notes})
    return notes
