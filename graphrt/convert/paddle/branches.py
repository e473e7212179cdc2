"""Join the pieces of a legacy branch into one `if` node.

Paddle 2 writes `cond(c, f, g)` as a block that runs when `c`, a block that runs when `logical_not(c)`, and a
`select_input` for each result, whose mask is `c` cast to an integer. The pieces also run correctly one by one, but a
block that is skipped has no results to match the other's shapes, so that the branch could not be compiled.
"""

from dataclasses import replace

from graphrt.convert.paddle.graph import Block, Node, positional


def join_branches(nodes: list[Node]) -> tuple[Node, ...]:
    joined: list[Node] = []
    start = 0
    while start < len(nodes):
        node, start = nodes[start], start + 1
        if node.type != "if":
            joined.append(node)
            continue
        if start + 1 < len(nodes) and _is_other_arm(node, nodes[start], nodes[start + 1]):
            joined.append(nodes[start])
            node, start = replace(node, blocks=(node.blocks[0], nodes[start + 1].blocks[0])), start + 2
        stop = start
        while stop < len(nodes) and nodes[stop].type in ("cast", "fill_constant", "select_input"):
            stop += 1
        if joined and _is_only_false_arm(node, joined[-1], nodes[start:stop]):
            node = replace(node, inputs=positional(joined[-1].operands), blocks=node.blocks[::-1])
        joined += _take_selections(node, nodes[start:stop])
        start = stop
    return tuple(joined)


def _is_other_arm(first: Node, negation: Node, second: Node) -> bool:
    return (
        (negation.type, second.type) == ("logical_not", "if")
        and negation.operands == first.operands
        and negation.results == second.operands
        and not {*first.operands, *second.operands} & {*first.blocks[0].writes}
    )


def _is_only_false_arm(branch: Node, negation: Node, following: list[Node]) -> bool:
    """The block for `c` is left out when it is empty."""
    return (
        negation.type == "logical_not"
        and negation.results == branch.operands != negation.operands
        and any((node.type, node.operands) == ("cast", negation.operands) for node in following)
    )


def _take_selections(branch: Node, following: list[Node]) -> list[Node]:
    """Turn the selections among `following` into results of `branch`. Return it, then the nodes that are left."""
    arms = [list(block.nodes) for block in branch.blocks]
    is_stable = not any(branch.operands[0] in block.writes for block in branch.blocks)
    writers: dict[str, Node] = {}
    selections, left = [], []
    for node in following:
        mask = writers.get(node.inputs["Mask"][0]) if node.type == "select_input" else None
        choices = node.inputs.get("X", ())[::-1]
        if (
            is_stable
            and mask is not None
            and (mask.type, mask.operands, len(choices)) == ("cast", branch.operands, 2)
            and not any(writers[name].operands for name in choices if name in writers)
        ):
            for arm, name in zip(arms, choices, strict=True):
                arm += [writers[name]] if name in writers else []  # A constant that is made after the blocks.
            selections.append((*choices, node.results[0]))
        else:
            left.append(node)
        writers.update(dict.fromkeys(node.results, node))
    blocks = tuple(Block(tuple(arm), tuple(names[side] for names in selections)) for side, arm in enumerate(arms))
    return [replace(branch, outputs=positional([names[2] for names in selections]), blocks=blocks), *left]
