"""The built-in Transformer in CTranslate2's terms."""

from importlib import import_module
from typing import Any

import torch
from torch import nn

from raytrain.task import CTranslate2Parts

from ..config import Decoding
from ..data.vocabulary import FILE, SentencePiece
from .transformer import DecoderLayer, EncoderLayer, Transformer


def _array(*parts: Any) -> Any:
    return torch.cat(parts).detach().float().numpy()


def _linear(spec: Any, *layers: Any) -> None:
    spec.weight = _array(*(each.weight for each in layers))
    spec.bias = _array(*(each.bias for each in layers))


def _norm(spec: Any, norm: nn.Module) -> None:
    spec.gamma, spec.beta = _array(norm.weight), _array(norm.bias)


def _layer(spec: Any, layer: nn.Module) -> None:
    assert isinstance(layer, EncoderLayer)
    _norm(spec.self_attention.layer_norm, layer.attention_norm)
    _linear(spec.self_attention.linear[0], layer.attention.query, layer.attention.key_value)
    _linear(spec.self_attention.linear[1], layer.attention.out)
    _norm(spec.ffn.layer_norm, layer.feedforward[0])
    _linear(spec.ffn.linear_0, layer.feedforward[1])
    _linear(spec.ffn.linear_1, layer.feedforward[3])
    if isinstance(layer, DecoderLayer):
        _norm(spec.attention.layer_norm, layer.cross_norm)
        cross = layer.cross.query, layer.cross.key_value, layer.cross.out
        for theirs, ours in zip(spec.attention.linear, cross, strict=True):
            _linear(theirs, ours)


def ctranslate2_parts(model: Transformer, way: int, decode: Decoding) -> CTranslate2Parts:
    """For the first direction (0), or the other."""
    vocabulary, layers = model.vocabulary, model.decoder_layers()
    assert isinstance(vocabulary, SentencePiece)
    specs, pieces, marks = (
        import_module("ctranslate2.specs"),
        vocabulary.processor,
        vocabulary.marks,
    )
    spec = specs.TransformerSpec.from_config(len(layers), layers[0].attention.heads)
    for owner in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        owner.weight = _array(model.embedding.weight)
    for theirs, ours in ((spec.encoder, model.source), (spec.decoder, model.target)):
        theirs.position_encodings.encodings = _array(model.positions)
        _norm(theirs.layer_norm, ours.norm)
        for pair in zip(theirs.layer, ours.layers, strict=True):
            _layer(*pair)
    # No piece has a space, so these names for added special tokens are free.
    names = [
        pieces.id_to_piece(n) if n < len(pieces) else f"< {n} >" for n in range(vocabulary.size)
    ]
    spec.register_source_vocabulary(names)
    spec.register_target_vocabulary(names)
    config, longest = spec.config, len(model.positions) - 1
    config.add_source_eos, config.layer_norm_epsilon = True, model.source.norm.eps
    config.unk_token, config.eos_token = names[pieces.unk_id()], names[marks.end]
    config.bos_token = config.decoder_start_token = names[marks.lead[way][0]]
    options = {
        "beam_size": decode.beam,
        "length_penalty": decode.length_penalty,
        "max_input_length": longest + 1,
        "max_decoding_length": longest,
        "disable_unk": True,
        "suppress_sequences": [[names[n]] for n in marks.banned if n != pieces.unk_id()],
    }
    return CTranslate2Parts(spec, {FILE: pieces.serialized_model_proto()}, options)
