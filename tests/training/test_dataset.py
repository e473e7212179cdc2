import numpy as np
import pytest

from graphrt import GraphrtError
from graphrt.training.dataset import dataset_for
from tests.training.models import classifier

PROGRAM = classifier().program
TEN = np.arange(10)


def test_each_epoch_shows_every_training_example_and_none_that_is_held_out():
    training, held_out = dataset_for(PROGRAM, {"x": TEN, "labels": TEN + 100}, None).split(0.3, seed=0)
    batch = training.shuffled(3, seed=0)
    epochs = [np.concatenate([batch(step)[0]["ids"] for step in steps]) for steps in (range(3), range(3, 6))]
    held = np.concatenate([inputs["ids"][:count] for (inputs, _), count in held_out.in_order(2)])
    assert len(held) == 3 and set(epochs[0]) == set(epochs[1]) == set(TEN) - set(held)
    assert epochs[0].tolist() != epochs[1].tolist()
    np.testing.assert_array_equal(batch(1)[1], epochs[0][3:6] + 100)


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
        dataset_for(PROGRAM, arrays, target)
