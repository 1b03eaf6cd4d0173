"""Nested tuples, lists and dicts, as arguments and results are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def children(tree: Any) -> list[Any]:
    """The items of a tuple or a list, or the values of a dict. Anything else has none."""
    if isinstance(tree, dict):
        return list(tree.values())
    return list(tree) if isinstance(tree, tuple | list) else []


def nodes(tree: Any) -> Iterator[Any]:
    """`tree` and everything in it, depth first."""
    yield tree
    for child in children(tree):
        yield from nodes(child)


def map_children(transform: Callable[[Any], Any], tree: Any) -> Any:
    """A new tuple, list or dict, with `transform` applied to each of its children."""
    if isinstance(tree, dict):
        return {name: transform(item) for name, item in tree.items()}
    items = [transform(item) for item in tree]
    is_named_tuple = hasattr(tree, "_fields")
    return type(tree)(*items) if is_named_tuple else type(tree)(items)


def map_leaves(transform: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `transform` applied to everything but its tuples, lists and dicts."""
    if isinstance(tree, (tuple, list, dict)):
        return map_children(lambda child: map_leaves(transform, child), tree)
    return transform(tree)
