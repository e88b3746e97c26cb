"""Hugging Face sequence-to-sequence models: fetching one, its tokenizer, and decoding."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raytrain.data import hub
from raytrain.errors import UsageError, quote
from raytrain.storage import cache, disk
from raytrain.task import Assets, HuggingFaceParts, OnProgress

from ..config import PRESETS, Decoding, TranslationConfig
from ..data.dataset import Batch
from ..data.languages import english_name
from ..data.vocabulary import SpecialTokens, Vocabulary
from .base import Decoder, Translator

T5_PREFIX = "translate {source} to {target}:"
VERSION = 2
REMEDY = f"The built-in models are: {', '.join(PRESETS)}."


def fetch(name: str, root: Path, progress: OnProgress, revision: str | None = None) -> Path:
    """Return a cache entry with the model in `weights/` and the rest of it in `assets/`.

    Workers read that, so they need neither the network nor Hugging Face's own cache.
    """

    def build(folder: Path) -> None:
        library = hub.transformers()
        progress(f"Fetching {name}", 0, 0)
        with hub.blamed_on(hub.named("model.name", name, revision), REMEDY):
            config = library.AutoConfig.from_pretrained(name, revision=revision, **hub.NO_CODE)
            if not config.is_encoder_decoder:
                raise UsageError(
                    f"model.name={name} is a {config.model_type} model, and translation needs a "
                    "sequence-to-sequence one, such as google-t5/t5-small."
                )
            tokenizer = hub.fetch_tokenizer("model.name", name, revision)
            model = library.AutoModelForSeq2SeqLM.from_pretrained(
                name, revision=revision, **hub.ONLY_TENSORS
            )
        if getattr(model.config, "decoder_start_token_id", None) is None:
            model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id
        disk.require_room(root, model.get_memory_footprint(), f"Caching {name}")
        model.save_pretrained(folder / "weights")
        model.config.save_pretrained(folder / "assets")
        hub.save_tokenizer(tokenizer, folder / "assets")

    key = VERSION, hub.cache_key(name, revision)
    return cache.entry(root, "translation-pretrained", key, build)


def assets_of(entry: Path) -> Assets:
    return hub.files_in(entry / "assets")


class HubVocabulary(Vocabulary):
    """A model's own tokenizer. Its special tokens are those that it puts around a text."""

    def __init__(self, assets: Assets, config: TranslationConfig) -> None:
        self.tokenizer = own = hub.tokenizer_of(assets)
        self.config, model = config, hub.config_of(assets)
        self.size, self.unknown = model.get_text_config(decoder=True).vocab_size, own.unk_token_id
        end = self._end = own.eos_token_id if own.eos_token_id is not None else own.sep_token_id
        before, after, lead = zip(
            *(self._special_tokens(model, way) for way in (1, -1)), strict=True
        )
        banned = {*own.all_special_ids, *range(len(own), self.size)} - {end}
        banned &= set(range(self.size))
        self.marks = SpecialTokens(own.pad_token_id or 0, end, before, after, lead, sorted(banned))
        room = getattr(model, "max_position_embeddings", None) or 10**9
        if config.data.max_length > (room := room - len(before[0] + after[0] + lead[0])):
            raise UsageError(f"{config.model.name} needs data.max_length={room} or less.")

    def direct(self, model: Any, way: int) -> str:
        """Set the tokenizer's languages, forwards (1) or backwards (-1), and return the prefix."""
        own, data, wanted = self.tokenizer, self.config.data, self.config.model
        languages = (data.source or "", data.target or "")[::way]
        if hasattr(own, "src_lang"):
            self._set_languages(wanted.codes[::way] if wanted.codes else languages)
        prefix = wanted.prefix or (T5_PREFIX if "t5" in model.model_type else "none")
        for key, language in zip(("{source}", "{target}"), languages, strict=True):
            prefix = prefix.replace(key, english_name(language))
        return "" if prefix == "none" else prefix.strip()

    def _special_tokens(self, model: Any, way: int) -> tuple[list[int], list[int], list[int]]:
        [said] = self.encode([prefix], 0) if (prefix := self.direct(model, way)) else [[]]
        head, tail = self._around("text")
        first, last = self._around("text_target")
        # mBART ends a target with its language, and starts the decoder from that.
        lead = last[1:] or [model.decoder_start_token_id, *first]
        if None in lead:
            raise UsageError(
                f"{self.config.model.name} does not say which token its decoder starts from."
            )
        return [*head, *said], tail, lead

    def _set_languages(self, codes: tuple[str, ...]) -> None:
        own = self.tokenizer
        for code in codes:
            names = (code, f"__{code}__")
            known = [each for each in names if each in own.all_special_tokens]
            if not known and code not in getattr(own, "lang_code_to_id", ()):
                raise UsageError(
                    f"{self.config.model.name} has no language {quote(code)}. Give its own codes "
                    "for source and target, like model.codes=eng_Latn,deu_Latn."
                )
        own.src_lang, own.tgt_lang = codes

    def _around(self, role: str) -> tuple[list[int], list[int]]:
        bare = self.tokenizer(**{role: "a"}, add_special_tokens=False)["input_ids"]
        marked = self.tokenizer(**{role: "a"})["input_ids"]
        at = next(n for n in range(len(marked)) if marked[n : n + len(bare)] == bare)
        return marked[:at], marked[at + len(bare) :]

    def encode(self, texts: list[str], side: int) -> list[list[int]]:
        if not texts:
            return []
        role = "text_target" if side else "text"
        # A sentence that spells out a special token, like </s>, must not end there.
        options = {"add_special_tokens": False, "split_special_tokens": True}
        sentences: list[list[int]] = self.tokenizer(**{role: texts}, **options)["input_ids"]
        return [[piece for piece in each if piece != self._end] for each in sentences]

    def decode(self, sentences: list[list[int]]) -> list[str]:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [self.tokenizer.decode(each, **options) for each in sentences]


class Pretrained(Translator):
    def __init__(self, assets: Assets, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.inner = inner = hub.empty_model("AutoModelForSeq2SeqLM", assets)
        renamed = "cache" in inspect.signature(inner.forward).parameters  # after transformers 5.17
        self.cache_name = "cache" if renamed else "past_key_values"

    def load_weights(self, entry: Path) -> None:
        kind = hub.transformers().AutoModelForSeq2SeqLM
        stored = kind.from_pretrained(entry / "weights", **hub.ONLY_TENSORS)
        self.inner.load_state_dict(stored.state_dict())

    def parts(self, way: int, decode: Decoding) -> HuggingFaceParts:
        """Make `generate` search as `predict` does, in the first direction (0) or the other."""
        vocabulary = self.vocabulary
        assert isinstance(vocabulary, HubVocabulary)
        marks, prefix = vocabulary.marks, vocabulary.direct(self.inner.config, (1, -1)[way])
        start, *forced = marks.lead[way]
        beams = {"num_beams": decode.beam, "length_penalty": decode.length_penalty}
        self.inner.generation_config = hub.transformers().GenerationConfig(
            decoder_start_token_id=start,
            forced_bos_token_id=forced[0] if forced else None,
            eos_token_id=marks.end,
            pad_token_id=marks.pad,
            suppress_tokens=[each for each in marks.banned if each not in forced],
            # Unlike a suppressed token, a bad word can still be forced.
            bad_words_ids=[[each] for each in forced if each in marks.banned] or None,
            min_length=len(marks.lead[way]) + 1,
            max_length=len(marks.lead[way]) + vocabulary.config.data.max_length,
            **(beams if decode.beam > 1 else {}),
        )
        notes = [f"Put {prefix + ' '!r} before each source, as in training."] if prefix else []
        return HuggingFaceParts(self.inner, vocabulary.tokenizer, notes)

    def encode(self, source: Tensor, mask: Tensor) -> Tensor:
        memory: Tensor = self.inner.get_encoder()(input_ids=source, attention_mask=mask.long())[0]
        return memory

    def run(self, memory: Tensor, mask: Tensor, tokens: Tensor, **cache: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        encoded: Any = memory
        return self.inner(
            encoder_outputs=BaseModelOutput(encoded),
            attention_mask=mask.long(),
            decoder_input_ids=tokens,
            **cache,
        )

    def logits(self, memory: Tensor, batch: Batch) -> Tensor:
        return batch.labelled(self.run(memory, batch.mask, batch.target, use_cache=False).logits)

    def decoder(self, memory: Tensor, mask: Tensor) -> Decoder:
        return _Decoder(self, memory, mask)


class _Decoder(Decoder):
    def __init__(self, model: Pretrained, memory: Tensor, mask: Tensor) -> None:
        self.model, self.memory, self.mask = model, memory, mask
        self.cache: Any = None

    def step(self, tokens: Tensor) -> Tensor:
        name = self.model.cache_name
        past = {name: self.cache, "use_cache": True}
        out = self.model.run(self.memory, self.mask, tokens[:, None], **past)
        self.cache = getattr(out, name)
        logits: Tensor = out.logits[:, -1]
        return logits

    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        self.cache.reorder_cache(rows)
        if sentences is not None or len(rows) != len(self.memory):
            self.memory, self.mask = (
                torch.index_select(x, 0, rows) for x in (self.memory, self.mask)
            )
