"""Convert a model to a .grt or to ONNX, or a Paddle state dict to a checkpoint."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphrt.cli import editing, options
from graphrt.cli.terminal import counted, progress, show, size_of, tell
from graphrt.errors import GraphrtError

if TYPE_CHECKING:
    from graphrt.ir import Program


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=f"{options.MODEL_HELP}; or a .pdparams file")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="NAME.grt, NAME.onnx, or NAME.safetensors for a state dict"
    )
    parser.add_argument(
        "--opset", type=options.natural, metavar="N", help="of an ONNX file (default: 17, or later if an op needs it)"
    )
    parser.add_argument("--any-runtime", action="store_true", help="also write ONNX that onnxruntime cannot load")
    group = parser.add_argument_group("comparing with another runtime; any of these turns it on")
    group.add_argument(
        "--verify",
        action="store_true",
        help="first compare with the source's runtime, or run an ONNX result in onnxruntime",
    )
    group.add_argument(
        "--tolerance", type=options.share, metavar="SHARE", help="of a tensor's largest value (default: by dtype)"
    )
    options.add_inputs(group)
    editing.add_arguments(parser)


def run(args: Namespace) -> None:
    from graphrt.convert.load import is_onnx_name
    from graphrt.formats.reading import kind_at

    options.refuse_overwrite(args.output, [args.source])
    has_inputs = bool(args.inputs or args.shape) and not args.quantize  # There they are samples.
    args.verify = args.verify or has_inputs or args.tolerance is not None
    if args.opset is not None and not is_onnx_name(args.output):
        raise GraphrtError(f"Only an ONNX file has an opset. Leave out --opset, or end {args.output} in .onnx.")
    if kind_at(args.source) == "pickle":
        _convert_state_dict(args)
    elif is_onnx_name(args.output):
        _convert_to_onnx(args)
    else:
        _convert_model(args)


def _convert_model(args: Namespace) -> None:
    from graphrt.cli.verify import verify
    from graphrt.convert.load import read_model
    from graphrt.convert.references import REFERENCES
    from graphrt.convert.sniff import find_model
    from graphrt.formats.bundle import save_model

    format_, path = find_model(args.source)
    if not (stays_paddle := editing.stays_paddle(args, format_)):
        _refuse_replacing(args.output, "program", "a graphrt program", ".grt")
    if args.verify and format_ not in REFERENCES:
        raise GraphrtError(f"{path} is a graphrt model, so no other runtime runs it. Verify its ONNX or Paddle source.")
    with progress("Converting"):
        reference = REFERENCES[format_](path) if args.verify else None
        program, params = read_model(path)
    if reference is not None:
        verify(args, reference, program, params)
    program, params = editing.edited(args, _with_recipe(program, path), params)
    if stays_paddle:
        return editing.write_paddle(args, program, params)
    with progress("Saving"):
        save_model(program, params, args.output)
    size = size_of(sum(array.nbytes for array in params.values()))
    weights = f"{counted(len(params), 'tensor')} ({size}) in a checkpoint beside it" if params else "no weights"
    show(f"Wrote {args.output}: {counted(sum(1 for _ in program.walk()), 'op')}, and {weights}.")


def _convert_to_onnx(args: Namespace) -> None:
    from graphrt.cli.verify import verify_written
    from graphrt.convert.load import as_onnx, read_model
    from graphrt.convert.sniff import find_model

    format_, path = find_model(args.source)
    options.refuse_overwrite(args.output, [path])
    with progress("Converting"):
        program, params = read_model(path)
    program, params = editing.edited(args, _with_recipe(program, path), params)
    with progress("Converting"):
        model = as_onnx(program, params, args.opset, args.any_runtime)
    if args.verify:
        verify_written(args, model, program, params)
    with progress("Saving"):
        model.save(args.output)
    size = size_of(sum(array.nbytes for array in model.arrays.values()))
    place = f" in {os.path.realpath(args.output).rpartition(os.sep)[2]}.data" if model.is_large else ""
    domains = "".join(f" and {item.domain}" for item in model.outline.opset_import[1:])
    nodes = counted(len(model.outline.graph.node), "node")
    show(f"Wrote {args.output}: {nodes} of opset {model.opset}{domains}, and {size} of tensors{place}.")


def _with_recipe(program: "Program", path: Path) -> "Program":
    """The result would leave behind the files that say what a model's classes are, and how its inputs are prepared."""
    from graphrt.tasks.ecosystems import recipe_around
    from graphrt.tasks.recipe import read_recipe, with_recipe

    try:
        if (found := recipe_around(path, metadata := dict(program.metadata))).refusal:
            tell(f"Some of what the files beside the model say is not copied. {found.refusal}")
        recipe = replace(found.recipe, picture=None, text=None, task=None) if found.refusal else found.recipe
        return program if recipe == read_recipe(metadata) else program.with_metadata(with_recipe(metadata, recipe))
    except GraphrtError as error:
        tell(f"What the files beside the model say about it is not copied. {error}")
        return program


def _convert_state_dict(args: Namespace) -> None:
    from graphrt.convert.paddle import read_state_dict
    from graphrt.formats.checkpoint import save_combine

    if editing.is_wanted(args):
        raise GraphrtError(f"{args.source} holds weights but no program, so there is no model to edit.")
    if args.verify:
        raise GraphrtError(f"{args.source} holds weights but no program, so there is nothing to run for --verify.")
    _refuse_replacing(args.output, "checkpoint", "a checkpoint", ".safetensors")
    with progress("Converting"):
        params = read_state_dict(args.source)
        save_combine(params, args.output)
    size = size_of(sum(array.nbytes for array in params.values()))
    show(f"Wrote {args.output}: a checkpoint of {counted(len(params), 'tensor')} ({size}).")


def _refuse_replacing(output: str, kind: str, what: str, suffix: str) -> None:
    """A slip of the shell's completion must not cost the source its weights."""
    from graphrt.formats.reading import kind_at

    if os.path.isfile(output) and not output.lower().endswith(suffix) and kind_at(output) not in (kind, "empty"):
        raise GraphrtError(f"{output} exists and is not {what}, so it is left alone. End the name in {suffix}.")
