"""A `Model` behind the methods of onnxruntime's InferenceSession."""

import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphrt import Model  # From the top, which loads the plugins.
from graphrt.convert.load import is_onnx_name
from graphrt.errors import GraphrtError
from graphrt.ir import DTYPES, Program
from graphrt.onnxruntime import exceptions, real
from graphrt.onnxruntime.binding import IOBinding, OrtValue
from graphrt.onnxruntime.description import ModelMetadata, NodeArg, metadata_of, node_args
from graphrt.onnxruntime.exceptions import BadCall, BadType, BadValue, Fail, InvalidArgument, OpFailed
from graphrt.onnxruntime.feeds import accepted
from graphrt.onnxruntime.options import GraphOptimizationLevel, RunOptions, SessionOptions
from graphrt.onnxruntime.providers import Providers, chosen, device_for
from graphrt.onnxruntime.reading import read, without_seeds
from graphrt.runtime.inputs import check_inputs
from graphrt.runtime.plan import MOST_THREADS

Names = Sequence[str] | None
_seed: int | None = None
_PROCESS_SEED = int.from_bytes(os.urandom(4))


def set_seed(seed: int) -> None:
    """Sessions made from now on draw the same random numbers in every process. They are not onnxruntime's numbers."""
    global _seed
    _seed = seed


class InferenceSession:
    """Opens what `graphrt.load` opens. Several threads may run it at once.

    Libraries read `_model_path`, `_model_bytes`, `_providers` and `_sess_options`, so those have onnxruntime's names.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        disabled_optimizers: Sequence[str] | None = None,
        **tuning: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise BadType(f"Unable to load from type '{type(path_or_bytes)}'. Give a path, or the bytes of ONNX.")
        source = os.fspath(path_or_bytes)
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options = sess_options or SessionOptions()
        in_use = chosen(providers, provider_options)
        program, params = read(source, options)
        unseeded, own_seeds = without_seeds(program)
        self._place(unseeded, params, in_use)
        folds = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = node_args(program, folds)
        self._types = dict(program.inputs + program.overrides)
        self._required = {name for name, type_ in program.inputs if not type_.optional}
        self._scalars = [name for name, type_ in self._types.items() if type_.shape == () and not type_.sequence]
        self._dtypes = {name: DTYPES[t.dtype] for name, t in self._types.items() if t.dtype and t.dtype != "string"}
        self._seeds = _seeds_for(own_seeds)
        if options.optimized_model_filepath and real.serves_a_tool():
            real.write_optimized(source, options, disabled_optimizers or ())
        elif options.optimized_model_filepath:
            _save(Model(program, params, "cpu"), options)

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all of them. All are computed, as in onnxruntime, so one plan serves every call."""
        if run_options is not None and run_options.terminate:
            raise Fail("Exiting due to terminate flag being set to true.")
        if not input_feed.keys() >= self._required:
            missing = [name for name in self._types if name in self._required and name not in input_feed]
            raise BadValue(f"Required inputs ({missing}) are missing from input feed ({list(input_feed)}).")
        inputs, dtypes, model = input_feed, self._dtypes, self._model
        for name, value in input_feed.items():
            if type(value) is not np.ndarray or value.dtype is not dtypes.get(name):
                inputs = self._accepted(input_feed)
                break
        for name in self._scalars:
            if getattr(inputs.get(name), "ndim", 0):
                model = self._lenient_model()
        try:
            results = model.run(inputs, seed=self._seeds and next(self._seeds))  # type: ignore[arg-type]
        except GraphrtError as error:
            raise _run_failure(model.program, inputs, error) from error
        if not output_names:
            return list(results.values())
        if isinstance(output_names, str):
            raise BadType(f"`output_names` must be a list of names, such as [{output_names!r}], or None.")
        try:
            return [results[name] for name in output_names]
        except KeyError as error:
            raise InvalidArgument(f"Invalid output name:{error.args[0]}. The model has: {list(results)}.") from None

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run in another thread, which then calls `callback(results, user_data, error's text or "")`."""
        inputs = dict(input_feed)

        def work() -> None:
            try:
                results, failure = self.run(output_names, inputs, run_options), ""
            except GraphrtError as error:
                results, failure = [], str(error)
            callback(results, user_data, failure)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return [OrtValue(result) for result in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._outputs:
            raise BadCall("At least one output should be requested. Call `bind_output` first.")
        try:
            results = InferenceSession.run(self, list(iobinding._outputs), iobinding._inputs, run_options)
        except GraphrtError as error:
            raise BadCall(f"Error in execution: {error}") from error
        iobinding._deliver(results)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return metadata_of(self._model.program)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> Providers:
        return self._provider_options

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        self._place(self._model.program, self._model.params, chosen(providers, provider_options))

    def disable_fallback(self) -> None:
        """A run never moves to another device, so there is nothing to turn off or on."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty since none is written."""
        if self._sess_options.enable_profiling:
            warnings.warn("graphrt writes no profile for a session. Use `graphrt profile MODEL`.", stacklevel=2)
        return ""

    def _place(self, program: Program, params: Mapping[str, Any], providers: Providers) -> None:
        options, device = self._sess_options, device_for(providers)
        if device == "cpu" and options._entries.get("session.disable_cpu_ep_fallback") == "1":
            raise Fail("The session would run on the CPU, which session.disable_cpu_ep_fallback forbids.")
        threads = min(options.intra_op_num_threads, MOST_THREADS) if options.intra_op_num_threads > 0 else None
        self._model = Model(program, params, device, threads=threads)
        self._lenient: Model | None = None
        self._providers, self._provider_options = list(providers), providers

    def _accepted(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        feed = {name: value for name, value in feed.items() if value is not None}
        if absent := self._required - feed.keys():
            raise Fail(f"Missing Input: {min(absent)}. Its value is None, and the model needs it.")
        if unknown := [name for name in feed if name not in self._types]:
            raise InvalidArgument(f"Invalid input name: {unknown[0]}. The model has: {list(self._types)}.")
        return {name: accepted(name, value, self._types[name]) for name, value in feed.items()}

    def _lenient_model(self) -> Model:
        """onnxruntime checks no shape against a scalar's, and computes with the one that it is given."""
        if self._lenient is None:
            model, program = self._model, self._model.program
            inputs, overrides = (
                tuple(i._replace(type=replace(i.type, shape=None)) if i.name in self._scalars else i for i in items)
                for items in (program.inputs, program.overrides)
            )
            program = replace(program, inputs=inputs, overrides=overrides)
            self._lenient = Model(program, model.params, model.device, **model._settings)
        return self._lenient


def _seeds_for(own: Sequence[int | None]) -> Iterator[int] | None:
    """The seed of each run, in a session whose random ops have these seeds. Every session starts them anew."""
    if _seed is not None:
        return itertools.count(_seed << 32)
    if all(seed is None for seed in own):
        return None
    return itertools.count(hash(tuple(_PROCESS_SEED if seed is None else seed for seed in own)) % 2**31 << 32)


def _save(model: Model, options: SessionOptions) -> None:
    path = options.optimized_model_filepath
    if not is_onnx_name(path) or options._entries.get("session.save_model_format") == "ORT":
        raise exceptions.NotImplemented(f"optimized_model_filepath is {path}, but only ONNX is written. Use .onnx.")
    model.save(path)


def _run_failure(program: Program, inputs: Mapping[str, Any], error: GraphrtError) -> GraphrtError:
    try:
        check_inputs([item for item in program.inputs + program.overrides if inputs.get(item.name) is not None], inputs)
    except GraphrtError as bad_input:
        return InvalidArgument(str(bad_input))
    return OpFailed(str(error))
