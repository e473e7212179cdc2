"""Tracing for a mesh whose axes are explicit, as those of `jax.make_mesh` are."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from graphrt.kernels.base import Value


def placed_by_xla(
    function: Callable[[Sequence[Value]], list[Value]], args: Sequence[Value], inputs: Collection[int]
) -> list[Value]:
    """`function(args)`. On explicit axes JAX would ask how to split the result of each gather, reshape and so on.

    So the axes are automatic meanwhile. A result with as many rows as an input, among the places `inputs`, is split as
    those rows are. Every other one is whole on each device.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array)]
    meshes = [*(type_.sharding.mesh for type_ in types), jax.sharding.get_abstract_mesh()]
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(args)
    batches = [jax.typeof(x) for x in (args[place] for place in inputs) if isinstance(x, jax.Array) and x.ndim]
    splits = {type_.shape[:1]: type_.sharding.spec[0] for type_ in batches if type_.sharding.spec[0]}

    def moved(values: Any, to: Callable[[jax.Array], Any]) -> Any:
        return jax.tree.map(lambda x: jax.sharding.reshard(x, to(x)) if isinstance(x, jax.Array) else x, values)

    def like_its_batch(x: jax.Array) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(splits[x.shape[:1]]) if x.shape[:1] in splits else PartitionSpec())

    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))):
        results = function(moved(args, lambda _: PartitionSpec()))
    return moved(results, like_its_batch)
