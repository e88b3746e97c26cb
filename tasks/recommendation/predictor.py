"""Recommending for the users, or the histories, of a file."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from raytrain.engine.loading import to_device
from raytrain.errors import UsageError, quote
from raytrain.task import BadInput, Field, Indices, Predictor

from .config import RecommendationConfig
from .data.dataset import make_query
from .data.requests import Request, stream_requests
from .evaluation import ranking
from .models.base.catalogue import CONTEXT, TEST, TRAIN
from .models.base.ragged import Lists
from .models.base.recommender import Recommender


class RecommendationPredictor(Predictor[Request]):
    """A user's history is all that the run's data has of them, held-out rows included."""

    takes = (Field("user", required=False), Field("history", many=True, required=False))
    gives = (
        *(Field("user"), Field("items", many=True), Field("scores", "number", many=True)),
        Field("fallback", "boolean"),
    )

    def __init__(self, model: Recommender, config: RecommendationConfig) -> None:
        self.model, self.config, self.catalogue = model, config, model.catalogue
        self.k = min(config.predict.k, self.catalogue.items)
        self.chunk = config.train.eval_batch_size or config.train.batch_size

    @cached_property
    def users(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.catalogue.user_ids)}

    @cached_property
    def items(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.catalogue.item_ids)}

    def read(self, path: Path) -> Iterable[Request | BadInput]:
        return stream_requests(path, self.config, self.users, self.items)

    def parse(self, request: Mapping[str, Any]) -> Request:
        if not request:
            raise UsageError("there is neither a user nor a history.")
        return Request(request.get("user"), request.get("history"))

    def example(self) -> dict[str, Any]:
        catalogue = self.catalogue
        if self.model.reads == "user":
            return {"user": catalogue.user_ids[0]}
        return {"history": [catalogue.item_ids[item] for item in catalogue.by_popularity[:2]]}

    def _history(self, request: Request) -> Indices:
        catalogue = self.catalogue
        if request.history is not None:
            return np.array([self.items[i] for i in request.history if i in self.items], np.int64)
        if (user := self.users.get(request.user or "")) is None:
            return np.zeros(0, np.int64)
        rows = slice(catalogue.start(CONTEXT)[user], catalogue.end(TEST)[user])
        return catalogue.item[rows].astype(np.int64)

    def _knows(self, request: Request, history: Indices) -> bool:
        if self.model.reads != "user":
            return len(history) > 0
        user = self.users.get(request.user or "")
        return (
            user is not None and self.catalogue.end(TRAIN)[user] > self.catalogue.start(TRAIN)[user]
        )

    def _excluded(self, histories: Sequence[Indices]) -> Lists:
        hide = self.config.predict.exclude_seen
        return Lists.of(histories) if hide else Lists.empty(len(histories))

    def _recommend(self, users: Indices, histories: Sequence[Indices]) -> tuple[Any, Any]:
        model, read = self.model, Lists.empty(len(users))
        if model.reads == "sequence":
            read = Lists.of([each[-self.config.model.history :] for each in histories])
        elif model.reads == "set":
            read = Lists.of(histories).as_sets()
        query = to_device(make_query(users, read), model.device, self.config.train.precision)
        with torch.autocast(model.device.type, enabled=False):
            scores, items = ranking.rank_all(
                model, model.encode(query), self._excluded(histories), self.k
            )
        return items.tolist(), (
            model.estimates(scores) if self.catalogue.label is not None else scores
        ).tolist()

    def _listing(self, items: Sequence[int], scores: Sequence[float]) -> dict[str, Any]:
        pairs = [pair for pair in zip(items, scores, strict=True) if pair[0] >= 0]
        return {
            "items": [self.catalogue.item_ids[item] for item, _ in pairs],
            "scores": [float(f"{score:.7g}") for _, score in pairs],
        }

    def _warning(self, request: Request, known: bool) -> str | None:
        if unknown := [name for name in request.history or () if name not in self.items]:
            more = f" and {len(unknown) - 1:,} more" * (len(unknown) > 1)
            return f"the history's unknown items are passed over: {quote(unknown[0])}{more}."
        if request.history and self.model.reads == "user":
            return f"{self.config.model.name} reads no history, and only leaves its items out."
        if not known:
            who = (
                "an empty history" if request.history is not None else f"user {quote(request.user)}"
            )
            return f"the model knows nothing of {who}, so the items are the popular ones."
        return None

    def answer(self, inputs: Sequence[Request]) -> list[dict[str, Any]]:
        catalogue, histories = self.catalogue, [self._history(each) for each in inputs]
        known = np.array([self._knows(*pair) for pair in zip(inputs, histories, strict=True)])
        answers: list[dict[str, Any]] = [{"user": each.user} for each in inputs]
        numbers = np.flatnonzero(known)
        longest = min(max(map(len, histories)), self.config.model.history)
        cost = max(catalogue.items, self.model.encoding_floats(longest))
        for chunk in ranking.chunks(np.full(len(numbers), cost), self.model.device):
            own = numbers[chunk]
            users = np.array([self.users.get(inputs[n].user or "", 0) for n in own])
            found = self._recommend(users, [histories[n] for n in own])
            for number, items, scores in zip(own, *found, strict=True):
                answers[number] |= self._listing(items, scores)
        for number in np.flatnonzero(~known):
            excluded = self._excluded([histories[number]])
            [items] = ranking.popular_unseen(catalogue.by_popularity, excluded, self.k)
            answers[number] |= self._listing(items, catalogue.counts[items]) | {"fallback": True}
        for answer, request, personal in zip(answers, inputs, known, strict=True):
            if warning := self._warning(request, personal):
                answer["warning"] = warning
        return answers
