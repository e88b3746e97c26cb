"""The translation models' interface, for the loss and for beam search."""

from abc import ABC, abstractmethod

from torch import Tensor, nn
from torch.nn import functional

from raytrain.nn.cross_entropy import tied_cross_entropy
from raytrain.nn.linear import linear

from ..data.dataset import Batch
from ..data.vocabulary import Vocabulary


class Decoder(ABC):
    """The state of a search: a row for each hypothesis, those of a sentence side by side."""

    @abstractmethod
    def step(self, tokens: Tensor) -> Tensor:
        """Take each row's latest token, and return the logits of its next."""

    @abstractmethod
    def select(self, rows: Tensor, sentences: Tensor | None) -> None:
        """Keep these rows, equally many for each sentence that stays. None: all stay."""


class Translator(nn.Module, ABC):
    """Masks are True at real tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    @abstractmethod
    def encode(self, source: Tensor, mask: Tensor) -> Tensor:
        """[sentences, length] to [sentences, length, width]."""

    @abstractmethod
    def logits(self, memory: Tensor, batch: Batch) -> Tensor:
        """Return [labels, pieces], with the true target as the decoder's input."""

    @abstractmethod
    def decoder(self, memory: Tensor, mask: Tensor) -> Decoder:
        """Start a search with one row for each sentence."""

    def loss(self, batch: Batch, smoothing: float) -> Tensor:
        logits = self.logits(self.encode(batch.source, batch.mask), batch)
        return functional.cross_entropy(
            logits, batch.labels, reduction="sum", label_smoothing=smoothing
        )


class TiedTranslator(Translator):
    """A model with one embedding for source, target and output."""

    def __init__(self, vocabulary: Vocabulary, width: int, deviation: float) -> None:
        super().__init__(vocabulary)
        self.embedding = nn.Embedding(vocabulary.size, width)
        nn.init.normal_(self.embedding.weight, std=deviation)

    @abstractmethod
    def features(self, memory: Tensor, batch: Batch) -> Tensor:
        """Return [labels, width]: what the output layer takes."""

    def output(self, features: Tensor) -> Tensor:
        return linear(features, self.embedding.weight)

    def logits(self, memory: Tensor, batch: Batch) -> Tensor:
        return self.output(self.features(memory, batch))

    def loss(self, batch: Batch, smoothing: float) -> Tensor:
        features = self.features(self.encode(batch.source, batch.mask), batch)
        return tied_cross_entropy(features, self.embedding.weight, batch.labels, smoothing)
