import itertools
import tracemalloc

import numpy as np
import pytest

from graphrt import GraphrtError
from graphrt.tasks.ahead import ahead
from graphrt.tasks.arrays import table_of
from graphrt.tasks.data.texts import bucketed
from graphrt.tasks.dataset import Dataset
from graphrt.tasks.examples import Example, gathered
from graphrt.training.spool import Spool
from tests.training.models import classifier

PROGRAM = classifier().program
TEN = np.arange(10)


def examples(items, labels, stratum=None):
    return gathered((Example(str(item), label, "") for item, label in zip(items, labels, strict=True)), "", stratum)


def test_copies_stay_on_one_side():
    texts = [form.format(number) for number in range(20) for form in ("Text {}", "text  {}", "TEXT {}")]
    sides = examples(texts, [0] * 60).split(0.25, seed=0)
    training, held_out = ({example.item.split()[1] for example in side} for side in sides)
    assert list(map(len, sides)) == [45, 15] and not training & held_out


def test_each_epoch_shows_every_training_example_and_none_that_is_held_out():
    table = table_of(PROGRAM, {"x": TEN, "labels": TEN + 100}, None, None)
    training, held_out = (table.dataset(side.rows) for side in examples(TEN, TEN).split(0.3, seed=0))
    batches = list(training.shuffled(3, 0, range(6)))
    epochs = [np.concatenate([inputs["ids"] for inputs, _ in epoch]) for epoch in (batches[:3], batches[3:])]
    held = np.concatenate([inputs["ids"][:count] for (inputs, _), count in held_out.in_order(2)])
    assert len(held) == 3 and set(epochs[0]) == set(epochs[1]) == set(TEN) - set(held)
    assert epochs[0].tolist() != epochs[1].tolist()
    np.testing.assert_array_equal(batches[1][1], epochs[0][3:6] + 100)


@pytest.mark.parametrize(
    ("arrays", "target", "message"),
    [
        ({"tokens": TEN, "y": TEN}, None, "input 'ids' needs an array of that name. The data holds 'tokens', 'y'"),
        ({"ids": TEN}, None, "Add one, such as 'y'"),
        ({"ids": TEN, "a": TEN, "b": TEN}, None, "Choose one with --target"),
        ({"ids": TEN, "y": TEN}, "z", "no array 'z'"),
        ({"ids": TEN, "y": TEN[:9]}, None, "'ids' has 10 rows, but 'y' has 9"),
        ({"ids": TEN[:0], "y": TEN[:0]}, None, "a row for each example"),
        ({"ids": TEN, "y": TEN.astype(str)}, None, "Number the classes from 0"),
        ({"ids": TEN, "y": np.where(TEN == 4, np.nan, 0)}, None, "'y' holds nan in row 4"),
    ],
)
def test_data_that_does_not_fit_is_explained(arrays, target, message):
    with pytest.raises(GraphrtError, match=message):
        table_of(PROGRAM, arrays, None, target)


def test_each_class_gives_its_share_and_keeps_an_example_to_train_on():
    labels = np.repeat([0, 1, 2], [80, 20, 1])
    training, held_out = examples(range(101), labels, int).split(0.2, 0)
    assert np.bincount(labels[held_out.rows]).tolist() == [16, 4]
    assert np.bincount(labels[training.rows]).tolist() == [64, 16, 1]


def test_texts_are_batched_by_a_few_lengths():
    lengths = np.random.default_rng(0).lognormal(3, 1, 5000).clip(1, 500).astype(int)
    padded = bucketed(lengths, 500)
    assert (padded >= lengths).all() and len(set(padded)) <= 4 and padded.mean() < 2.2 * lengths.mean()
    assert set(bucketed(np.array([3, 9, 50]), 500)) == {56}  # Too little work to compile twice for.
    data = Dataset(lambda rows, _: ({"rows": rows}, None), 5000, padded)
    batches = [inputs["rows"] for inputs, _ in data.shuffled(32, 0, range(157))]
    assert set(np.concatenate(batches)) == set(range(5000))
    assert sum(len(set(padded[rows])) > 1 for rows in batches) <= 4
    assert (np.diff([padded[rows].max() for rows in batches]) < 0).sum() > 10


def test_reading_ahead_and_keeping_features_take_bounded_memory():
    numbers = itertools.count()
    assert list(itertools.islice(ahead(str, numbers), 3)) == ["0", "1", "2"] and next(numbers) < 16
    spool = Spool()
    tracemalloc.start()
    for number in range(200):
        spool.append(np.full(5000, number))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 200_000 and spool[123].tolist() == [123] * 5000
