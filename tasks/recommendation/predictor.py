"""Recommending for the users, the histories or the items of a file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from raytrain.engine.loading import to_device
from raytrain.errors import UsageError, quote
from raytrain.task import BadInput, Field, Indices, Predictor

from .config import RecommendationConfig
from .data.dataset import make_query
from .data.requests import NOTHING_ASKED, SIMILAR, Request, stream_requests
from .evaluation import ranking
from .models.base.catalogue import CONTEXT, TEST, TRAIN
from .models.base.ragged import Lists
from .models.base.recommender import Recommender

Way = Literal["query", "fold_in", "item", "nothing"]


class RecommendationPredictor(Predictor[Request]):
    """A user's history is all that the run's data has of them, held-out rows included."""

    takes = (
        Field("user", required=False),
        Field("history", many=True, required=False),
        Field(SIMILAR, required=False),
    )
    gives = (
        *(Field("user"), Field("items", many=True), Field("scores", "number", many=True)),
        *(Field("fallback", "boolean"), Field(SIMILAR)),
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
            raise UsageError(NOTHING_ASKED)
        return Request(request.get("user"), request.get("history"), request.get(SIMILAR))

    def example(self) -> dict[str, Any]:
        catalogue = self.catalogue
        if self.model.reads == "user":
            return {"user": catalogue.user_ids[0]}
        return {"history": [catalogue.item_ids[item] for item in catalogue.by_popularity[:2]]}

    def _numbers(self, names: Iterable[str]) -> Indices:
        return np.array([self.items[name] for name in names if name in self.items], np.int64)

    def _history(self, request: Request) -> Indices:
        catalogue = self.catalogue
        if request.history is not None:
            return self._numbers(request.history)
        if (user := self.users.get(request.user or "")) is None:
            return np.zeros(0, np.int64)
        rows = slice(catalogue.start(CONTEXT)[user], catalogue.end(TEST)[user])
        return catalogue.item[rows].astype(np.int64)

    @cached_property
    def _fold_in(self) -> Callable[[Lists], Tensor] | None:
        return self.model.fold_in()

    def _way(self, request: Request, history: Indices) -> Way:
        """Say what the model has to go by."""
        catalogue, user = self.catalogue, self.users.get(request.user or "")
        if request.similar_to is not None:
            return "item" if request.similar_to in self.items else "nothing"
        if self.model.reads != "user":
            return "query" if len(history) else "nothing"
        if user is not None and catalogue.end(TRAIN)[user] > catalogue.start(TRAIN)[user]:
            return "query"
        return "fold_in" if len(history) and self._fold_in else "nothing"

    def _excluded(self, requests: Sequence[Request], histories: Sequence[Indices]) -> Lists:
        hide = self.config.predict.exclude_seen
        own = (self._numbers([each.similar_to or ""]) for each in requests)
        pairs = zip(histories, own, strict=True)
        return Lists.of([np.append(seen, item) if hide else item for seen, item in pairs])

    def _scores(
        self, way: Way, requests: Sequence[Request], histories: Sequence[Indices]
    ) -> Tensor | None:
        model, read = self.model, Lists.empty(len(requests))
        if way == "item":
            items = self._numbers([each.similar_to or "" for each in requests])
            return model.similarities(torch.from_numpy(items).to(model.device))
        if way == "fold_in" and self._fold_in:
            return model.score_all(self._fold_in(Lists.of(histories).as_sets()))
        if model.reads == "sequence":
            read = Lists.of([each[-self.config.model.history :] for each in histories])
        elif model.reads == "set":
            read = Lists.of(histories).as_sets()
        users = np.array([self.users.get(each.user or "", 0) for each in requests])
        query = to_device(make_query(users, read), model.device, self.config.train.precision)
        return model.score_all(model.encode(query))

    def _recommend(
        self, way: Way, requests: Sequence[Request], histories: Sequence[Indices]
    ) -> list[dict[str, Any]]:
        catalogue, excluded = self.catalogue, self._excluded(requests, histories)
        with torch.autocast(self.model.device.type, enabled=False):
            scores = None if way == "nothing" else self._scores(way, requests, histories)
        if scores is None:
            lists = ranking.popular_unseen(catalogue.by_popularity, excluded, self.k)
            return [self._listing(x, catalogue.counts[x]) | {"fallback": True} for x in lists]
        scores, items = ranking.top_without(scores, excluded, self.k)
        if catalogue.label is not None and way != "item":
            scores = self.model.estimates(scores)
        return list(map(self._listing, items.tolist(), scores.tolist()))

    def _listing(self, items: Sequence[int], scores: Sequence[float]) -> dict[str, Any]:
        pairs = [pair for pair in zip(items, scores, strict=True) if pair[0] >= 0]
        return {
            "items": [self.catalogue.item_ids[item] for item, _ in pairs],
            "scores": [float(f"{score:.7g}") for _, score in pairs],
        }

    def _warning(self, request: Request, way: Way, fallback: bool) -> str | None:
        name = self.config.model.name
        if unknown := [each for each in request.history or () if each not in self.items]:
            more = f" and {len(unknown) - 1:,} more" * (len(unknown) > 1)
            return f"the history's unknown items are passed over: {quote(unknown[0])}{more}."
        if request.similar_to is not None:
            what = f"which items are like {quote(request.similar_to)}"
            return (
                f"{name} cannot tell {what}, so these are the popular ones." if fallback else None
            )
        if request.history and self.model.reads == "user" and way != "fold_in":
            whose = " of a user that it knows" * (not fallback)
            return f"{name} reads no history{whose}, and only leaves its items out."
        if fallback:
            who = (
                "an empty history" if request.history is not None else f"user {quote(request.user)}"
            )
            return f"the model knows nothing of {who}, so the items are the popular ones."
        return None

    def answer(self, inputs: Sequence[Request]) -> list[dict[str, Any]]:
        histories = [self._history(each) for each in inputs]
        ways = [self._way(*pair) for pair in zip(inputs, histories, strict=True)]
        answers: list[dict[str, Any]] = [
            {"user": each.user} | ({SIMILAR: each.similar_to} if each.similar_to else {})
            for each in inputs
        ]
        longest = max(map(len, histories))
        longest = min(longest, self.config.model.history) if self.config.sequences else longest
        cost = max(self.catalogue.items, self.model.encoding_floats(longest))
        for way in dict.fromkeys(ways):
            numbers = [number for number, own in enumerate(ways) if own == way]
            for chunk in ranking.chunks(np.full(len(numbers), cost), self.model.device):
                own = numbers[chunk]
                found = self._recommend(way, [inputs[n] for n in own], [histories[n] for n in own])
                for number, listing in zip(own, found, strict=True):
                    answers[number] |= listing
        for answer, request, way in zip(answers, inputs, ways, strict=True):
            if warning := self._warning(request, way, "fallback" in answer):
                answer["warning"] = warning
        return answers
