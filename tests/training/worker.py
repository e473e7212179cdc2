"""One of two processes: `python -m tests.training.worker PORT INDEX FOLDER JOB ARGUMENTS...`."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import graphrt
from graphrt.training.step import Step
from tests.training.killable import fatal
from tests.training.models import classifier, line_batch, linear, squared_error

STEPS = 10


def fine_tune(source, device=None, wrap=lambda batches: batches, **options):
    """Teach a classifier the sign of its input's mean."""
    model = graphrt.load(source, device)
    (name, type_), output = model.program.inputs[0], model.program.outputs[0].name

    def batch(step):
        x = np.random.default_rng(step).normal(size=(8, *type_.shape[1:])).astype("float32")
        return {name: x}, (x.reshape(8, -1).mean(1) > 0).astype("int64")

    def loss(outputs, labels):
        return optax.softmax_cross_entropy_with_integer_labels(outputs[output], labels).mean()

    optimizer = optax.sgd(0.1, momentum=0.9)
    return graphrt.train(model, loss, wrap(batch), optimizer, steps=STEPS, progress=False, **options)


def train(mesh, folder, source, last):
    """Process 1 is killed before step `last`."""
    taken, take = [], Step.__call__
    Step.__call__ = lambda *arguments: taken.append(1) or take(*arguments)

    def wrap(batches):
        return fatal(batches, int(last)) if jax.process_index() == 1 else batches

    trained = fine_tune(source, mesh, wrap, checkpoint=folder / "run", checkpoint_every=3)
    np.savez(folder / f"params{jax.process_index()}.npz", **trained.params)
    (folder / f"steps{jax.process_index()}.json").write_text(json.dumps(len(taken)))


def exercise(mesh, folder):
    """Checkpoints and `run` across the processes."""
    rows = NamedSharding(mesh, PartitionSpec("data"))
    tensors = {"w": np.arange(24, dtype="float32").reshape(4, 6), "big": np.arange(4) + 2**40, "odd": np.ones(3, bool)}
    graphrt.save_combine(tensors, folder / f"plain{jax.process_index()}")
    spread = graphrt.load_combine(folder / f"plain{jax.process_index()}", device=rows)
    assert not spread["w"].is_fully_addressable and spread["odd"].is_fully_replicated
    for shard in spread["big"].addressable_shards:
        assert shard.data.shape == (4 // mesh.size,)
        np.testing.assert_array_equal(np.asarray(shard.data), tensors["big"][shard.index])

    graphrt.save_combine(spread, folder / "joined")
    np.testing.assert_equal(graphrt.load_combine(folder / "joined"), tensors)  # It is there for both, on return.
    with pytest.raises(graphrt.GraphrtError, match="missing"):
        graphrt.save_combine(spread, folder / "missing" / "joined")

    for ids in (np.arange(8), np.arange(3)):
        together, alone = classifier(mesh).run({"ids": ids}), classifier().run({"ids": ids})
        np.testing.assert_allclose(together["p"], alone["p"], rtol=1e-5)
    with pytest.raises(graphrt.GraphrtError, match="out of range"):
        classifier(mesh).run({"ids": np.array([0, 1, 2, 10])})  # Only process 1 holds the bad row.

    b = graphrt.Builder()
    x = b.input("x", ["n"], "float32")
    b.output("kept", b.op("gather", x, b.op("nonzero", x)))
    kept = graphrt.run_program(b.build(), {"x": np.array([0, 2, 0, 3], "float32")}, device=mesh)["kept"]
    np.testing.assert_array_equal(kept, [[2, 3]])

    arguments = linear().program, line_batch(0)[0], linear().params, {"y": np.ones((8, 2), "float32")}
    together, alone = graphrt.run_program_grad(*arguments, device=mesh), graphrt.run_program_grad(*arguments)
    np.testing.assert_allclose(together["w"], alone["w"], rtol=1e-5)

    graphrt.Model(linear().program, graphrt.load_combine(folder / "linear", device=mesh), mesh).save(folder / "m.grt")
    assert list(graphrt.load(folder / "m.grt").params) == ["w", "b"]

    np.savez(
        data := folder / f"data{jax.process_index()}.npz", x=line_batch(0, 20)[0]["x"], targets=line_batch(0, 20)[1]
    )
    options = {"epochs": 2, "batch_size": 4, "learning_rate": 0.1, "train_only": "w", "progress": False}
    graphrt.finetune(linear(), data, device=mesh, output=folder / "tuned.grt", **options)
    together, alone = graphrt.load(folder / "tuned.grt"), graphrt.finetune(linear(), data, **options)
    np.testing.assert_allclose(together.params["w"], alone.params["w"], rtol=1e-4)

    with pytest.raises(graphrt.GraphrtError, match="start from different states"):
        graphrt.train(linear(device=mesh), squared_error, [line_batch(0)], optax.sgd(1), seed=jax.process_index())


if __name__ == "__main__":
    port, index, folder, job, *arguments = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address, initialization_timeout=120)
    {"train": train, "exercise": exercise}[job](Mesh(jax.devices("cpu"), "data"), Path(folder), *arguments)
