"""Macro-F1, balanced accuracy and AUC, and the two baselines without federation."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from fed_kit import Training, write
from sklearn import metrics as sklearn

from raytrain.engine.evaluator import predict_split, unit_terms
from raytrain.tasks.federated import metrics

SMALL = "data.sample_examples=400 model.width=16 federated.clients=8 federated.heterogeneity=1"


def scored(training):
    task, model = training.task, training.model
    data = task.open(training.prepared.folder, "test")
    table = predict_split(task, model, data, len(data), training.round.group, lambda: False)
    return data, table, task.score(data, table)


def test_a_hand_worked_case():
    chances = np.array([0.1, 0.4, 0.6, 0.35, 0.8])
    logs = pa.FixedSizeListArray.from_arrays(np.log(np.stack([1 - chances, chances], 1)).ravel(), 2)
    table = pa.table({"output": (chances > 0.5).astype(int), "log_probabilities": logs})
    assert metrics.class_scores(np.array([0, 0, 0, 1, 1]), table) == pytest.approx(
        {"macro_f1": (2 / 3 + 1 / 2) / 2, "balanced_accuracy": (2 / 3 + 1 / 2) / 2, "auc": 4 / 6}
    )
    assert "auc" not in metrics.class_scores(np.zeros(5, int), table)


def test_the_scores_are_scikit_learns():
    training = Training(SMALL).run(3)
    data, _, scores = scored(training)
    with torch.no_grad():
        chances = training.model(data.batch(np.arange(len(data)), None).inputs).double().softmax(1)
    labels, guessed = data.labels, chances.argmax(1)
    assert scores["macro_f1"] == pytest.approx(sklearn.f1_score(labels, guessed, average="macro"))
    balanced = sklearn.balanced_accuracy_score(labels, guessed)
    assert scores["balanced_accuracy"] == pytest.approx(balanced)
    areas = [sklearn.roc_auc_score(labels == each, chances[:, each]) for each in np.unique(labels)]
    assert scores["auc"] == pytest.approx(np.mean(areas))
    assert len({scores[name] for name in ("accuracy", "macro_f1", "balanced_accuracy")}) == 3


def test_users_are_the_units_that_are_resampled():
    rows = [f"u{n % 60},{n % 7},{n % 3},{'ab'[n % 7 > 3]}\n" for n in range(600)]
    write("rows.csv", "user,x,z,label\n" + "".join(rows))
    training = Training("data.path=rows.csv").run(1)
    found = unit_terms(training.task, *scored(training))
    assert (found.unit, found.units) == ("clients", 6)


def test_local_only_sees_one_clients_examples_and_the_seeds_take_turns():
    taken = set()
    for seed in range(8):
        training = Training(f"{SMALL} federated.algorithm=local_only seed={seed}")
        (client,) = {each for number in range(5) for each in training.round.sampler.draw(number)}
        taken.add(client)
    assert len(taken) == 8
    scores = scored(training.run(20))[2]
    assert scores["accuracy"] < 0.4 < scores["client_accuracy/own"]
    assert training.outcomes[-1].levels["bytes_sent"] == 0


def test_centralised_is_plain_sgd_whatever_the_partition():
    line = f"{SMALL} federated.algorithm=centralised federated.local_steps=1 train.precision=fp64"
    line += " train.batch_size=40 optim.weight_decay=0 federated.loss=cross_entropy"
    start, stepped = Training(line), Training(line).run(1)
    inputs, labels = start.data.batch(np.arange(320), None)
    torch.nn.functional.cross_entropy(start.model(inputs), labels).backward()
    torch.optim.SGD(start.model.parameters(), 0.1).step()
    torch.testing.assert_close(stepped.model.state_dict(), start.model.state_dict())
    line += " train.batch_size=4 federated.sampled=2"
    one, other = (Training(f"{line} federated.heterogeneity={each}").run(3) for each in (0, 1))
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict())
