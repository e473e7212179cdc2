"""Train every corpus model in a plain optax loop: `model.apply` under `jax.jit`, with 64-bit mode off.

usage: python -m tools.check loops [REGEX]

The outputs and the gradients must be the recorded ones, `model.trainable` must be what Paddle trains, and the loss must
fall, from the outputs and from a value in the middle. A model without weights is differentiated by its inputs.
"""

import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import graphrt
from tools import peers

STEPS = 4
DATA_DEPENDENT = ("if_branch_shapes", "nonzero_then_gather", "nms_legacy", "nms_pir")  # `apply` must refuse these.
BEYOND_32_BITS = ("int64_beyond_int32", "casts_legacy", "casts_pir")  # And these, until 64-bit mode is on.
TRUNCATED = {"casts_legacy": 2**-7}  # Paddle 2 truncates to 16-bit floats where graphrt rounds.


def recorded(path, *prefixes):
    with np.load(path) as arrays:
        return {key.removeprefix(p): arrays[key] for key in arrays for p in prefixes if key.startswith(p)}


def assert_close(label, got, want, tolerance):
    assert got.shape == want.shape, f"{label} has shape {got.shape}, not {want.shape}"
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want, err_msg=label)
    else:
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale + 1e-6, err_msg=label)


def descend(model, inputs, cotangents, fetch=None):
    """Lower the sum of finite values times `cotangents`. Gives the first step's values and gradients."""
    variables = {name: model.params[name] for name in model.trainable}
    variables = variables or {name: value for name, value in inputs.items() if value.dtype.kind == "f"}
    optimizer = optax.chain(optax.clip_by_global_norm(1e-3), optax.sgd(1.0))

    def loss(variables, inputs):
        params = {name: variables[name] for name in model.trainable}
        values = model.apply(params, {name: variables.get(name, value) for name, value in inputs.items()}, fetch)
        finite = {name: jnp.where(jnp.isinf(values[name]), 0, values[name]) for name in cotangents}  # As in a mask.
        return sum((jnp.sum(finite[name] * cotangent) for name, cotangent in cotangents.items()), 0.0), values

    @jax.jit
    def update(variables, state, inputs):
        (total, values), gradients = jax.value_and_grad(loss, has_aux=True)(variables, inputs)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(variables, updates), state, (total, values, gradients)

    state, history = optimizer.init(variables), []
    for _ in range(STEPS):
        variables, state, seen = update(variables, state, inputs)
        history.append(seen)
    (first, values, gradients), last = history[0], history[-1][0]
    assert all(np.isfinite(gradient).all() for gradient in gradients.values()), "a gradient is not finite"
    assert last < first or not model.trainable, f"the loss went from {first} to {last}"
    return values, gradients


def random_cotangents(values):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=x.shape).astype("float32") for name, x in values.items() if x.dtype.kind == "f"}


def middle_value(model):
    """The middle one of the values whose numbers come from both the inputs and the weights."""
    fed, weighted = {name for name, _ in model.program.inputs}, set(model.trainable)
    for op in model.program.ops:
        for names in (fed, weighted):
            names.update(op.outputs if op.kind != "shape" and not names.isdisjoint(op.inputs) else ())
    both = [op.outputs[0] for op in model.program.ops if op.outputs[0] in fed and op.outputs[0] in weighted]
    return both[(len(both) - 1) // 2]


def check(case):
    model, io = graphrt.load(case), case / "io_0.npz"
    inputs, names = recorded(io, "in."), [output.name for output in model.program.outputs]
    outputs = {names[int(index)]: value for index, value in recorded(io, "out.").items()}
    cotangents, expected = random_cotangents(outputs), {}
    for file in filter(Path.exists, (case / "grad.npz", case / "grad_0.npz")):
        cotangents = {names[int(key.lstrip(".") or 0)]: x.astype("float32") for key, x in recorded(file, "cot").items()}
        expected = recorded(file, "din.", "dparam.", "grad.")
        if file.name == "grad.npz":
            assert not (wrong := recorded(file, "dparam.").keys() ^ set(model.trainable)), f"trainable: {wrong}"
    statistics = {name for op in model.program.ops if op.kind == "batch_norm" for name in op.inputs[3:]}
    assert statistics.isdisjoint(model.trainable), "running statistics are trainable"

    values, gradients = descend(model, inputs, cotangents)
    for name, want in outputs.items():
        assert_close(name, values[name], want, TRUNCATED.get(case.name, 1e-3))
    noise = 1e-6 * max((np.abs(gradient).max() for gradient in expected.values()), default=0)
    for name in expected.keys() & gradients.keys():
        if np.abs(expected[name]).max() < noise:  # Such as an attention key's bias: truly 0, and recorded as rounding.
            assert np.abs(gradients[name]).max() < noise, f"the gradient of {name} is not 0"
        else:
            assert_close(f"The gradient of {name}", gradients[name], expected[name], 2e-3)
    if model.trainable:
        middle = model.run(inputs, [middle_value(model)])
        for name, value in descend(model, inputs, random_cotangents(middle), list(middle))[0].items():
            assert_close(name, value, middle[name], 1e-3)
    return f"trains {len(model.trainable)} of {len(model.params)} parameters"


def require_refusal(case, reason):
    try:
        check(case)
    except graphrt.GraphrtError as error:
        assert reason in str(error), error
    else:
        raise AssertionError("it is not refused")


def outcome(case):
    """Whether all is well, and what happened."""
    try:
        if case.name in DATA_DEPENDENT:
            require_refusal(case, "cannot work under jit")
            return True, "refused, since a shape depends on data"
        if case.name in BEYOND_32_BITS:
            require_refusal(case, "64-bit mode is off")
            with jax.enable_x64(True):
                return True, f"refused, but in 64-bit mode {check(case)}"
        return True, check(case)
    except Exception as error:
        return False, " ".join(str(error).split())[:300]


def main(pattern=""):
    cases = sorted(io.parent for io in peers.corpus().glob("*/*/io_0.npz") if re.search(pattern, io.parent.name))
    passed = 0
    for case in cases:
        ok, what = outcome(case)
        print(f"{'ok    ' if ok else 'FAILED'} {case.name}: {what}", flush=True)
        passed += ok
    print(f"{passed} of {len(cases)} passed")
    return int(not cases or passed < len(cases))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
