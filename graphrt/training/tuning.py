"""What a run trains: the chosen weights, and the program that a step differentiates."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphrt.errors import GraphrtError
from graphrt.ir import Output, Program
from graphrt.kernels.operands import dtype_for
from graphrt.model import Model
from graphrt.passes.prune import fetching, prune
from graphrt.runtime.devices import to_host
from graphrt.runtime.inputs import names_in, seed_data
from graphrt.training import lora, mode
from graphrt.training.front import Front, split
from graphrt.training.paths import is_product, layer_paths, matching
from graphrt.training.weights import checked_extra, in_own_dtypes


@dataclass(frozen=True)
class Choice:
    freeze: str | Iterable[str] | None = ()
    train_only: str | Iterable[str] | None = ()
    lora: int | None = None
    training_mode: bool = False
    head: Collection[str] = ()  # New weights. They train in full, whatever the others say.
    by_path: bool = True  # Whether patterns fit layers' paths too. They did not when the oldest checkpoints began.


class Tuning:
    """`program` gives the fetched values: from the model's inputs, or from the features of `front` if there is one."""

    def __init__(
        self, model: Model, fetch: Sequence[str] | None, choice: Choice, extra: Mapping[str, Any], seed: int
    ) -> None:
        self.model, self.choice, self.params = model, choice, model._current_weights().values
        self.program = model.program if fetch is None else fetching(model.program, names_in(fetch, "fetch"))
        self.front: Front | None = None
        self.extra = checked_extra(model.program, extra)
        needed = prune(self.program)
        self.used = {param.name: self.params[param.name] for param in needed.params}
        frozen = _frozen(model.program, choice)
        chosen = [name for name, _, trainable in needed.params if trainable and name not in frozen]
        own = self._low_rank(needed, chosen, seed) if choice.lora else {name: self.params[name] for name in chosen}
        self.weights = own | self.extra
        if not self.weights:
            raise GraphrtError(
                "There is nothing to train: no trainable parameter that is not frozen affects the outputs."
            )
        running = mode.running_statistics(needed, frozen) if choice.training_mode else []
        self.statistics = {name: self.params[name] for name in running}
        for param in needed.params:
            dtype_for(param.type.dtype)  # Refuses float64 while x64 is off.

    def split_front(self, sample: Mapping[str, Any]) -> None:
        """Take the frozen front out of `program`, if it is costly and gives plain arrays for these inputs."""
        changing = [*self.weights, *self.statistics, *lora.adapted_in(self.weights)]
        if self.choice.training_mode:
            changing += [op.outputs[0] for op in self.program.ops if mode.is_dropout(op)]
        values, shaped, rest = split(self.program, changing)
        program = replace(self.program, outputs=tuple(Output(name, name) for name in values + shaped))
        costly = any(map(is_product, prune(program).ops))
        overridden = any(item.name in sample for item in program.overrides)
        if not costly or overridden or len(self.model._options.device.jax_devices) > 1:
            return
        front = Front(self._model_of(program, self.params), values, shaped)
        if all(isinstance(value, np.ndarray) for value in front.features(sample).values()):
            self.front, self.program = front, rest

    def training_program(self) -> Program:
        program = lora.with_factors(self.program, self.weights)
        return mode.in_training_mode(program, self.statistics) if self.choice.training_mode else program

    def results(self, trained: Mapping[str, np.ndarray]) -> tuple[dict[str, Any], dict[str, Any]]:
        """All of the model's parameters and the extra ones, from the weights and statistics of a state."""
        weights = lora.merged(in_own_dtypes(trained, self.weights | self.statistics), self.params)
        params = {name: weights[name] if name in weights else to_host(value) for name, value in self.params.items()}
        return params, {name: weights[name] for name in self.extra}

    def model_with(self, trained: Mapping[str, np.ndarray]) -> Model:
        """`program` in inference mode, with the weights and statistics of a state."""
        return self._model_of(self.program, self.results(trained)[0])

    def _model_of(self, program: Program, params: Mapping[str, Any]) -> Model:
        own = {param.name: params[param.name] for param in program.params}
        unpadded: dict[str, Any] = self.model._settings | {"buckets": None, "pad_values": None}
        return Model(program, own, self.model.device, **unpadded)

    def _low_rank(self, program: Program, chosen: list[str], seed: int) -> dict[str, Any]:
        """Factors for the chosen matrices. One that is no wider than the rank is simply trained."""
        rank, rng = self.choice.lora or 0, np.random.default_rng(seed_data(seed))
        weights = {name: self.params[name] for name in chosen if name in self.choice.head}
        matrices = lora.matrices_in(program, set(chosen) - weights.keys())
        if not matrices and not weights:
            raise GraphrtError(
                "`lora` finds no matrix product or convolution whose weight is trainable and not frozen."
            )
        for name, input_first in matrices.items():
            weight = self.params[name]
            thin = min(weight.shape[0], math.prod(weight.shape[1:])) <= rank
            weights |= {name: weight} if thin else lora.factors(name, weight, input_first, rank, rng)
        return weights


def _frozen(program: Program, choice: Choice) -> set[str]:
    paths = layer_paths(program) if choice.by_path else {}
    frozen = matching(program, paths, choice.freeze, "freeze", "freezes")
    if only := matching(program, paths, choice.train_only, "train_only", "chooses"):
        frozen |= {param.name for param in program.params} - only
    return frozen - set(choice.head)
