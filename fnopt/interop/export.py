"""Names and JSON for fnopt's pytrees, so that `jax.export` can serialize a step that takes or returns them."""

import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fnopt.optim.ledger import Ledgers
from fnopt.optim.log import Log
from fnopt.optim.state import State
from fnopt.params.packed import Layout, Packed, Slot
from fnopt.params.paths import PyTreeDef
from fnopt.params.tree import Params
from fnopt.sparse import samplers

_CONTAINERS = {kind.__name__: kind for kind in (dict, list, tuple, type(None), Params)}


def _register(kind: type, name: str, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"fnopt.{name}",
        serialize_auxdata=lambda data: json.dumps(encode(data)).encode(),
        deserialize_auxdata=lambda text: decode(json.loads(text)),
    )


def _encode_structure(structure: PyTreeDef) -> Any:
    if (node := structure.node_data()) is None:
        return None
    if node[0] not in _CONTAINERS.values():
        raise TypeError(f"A packed {node[0].__name__} cannot be serialized. Pack its arrays as a dict.")
    return node[0].__name__, node[1], list(map(_encode_structure, structure.children()))


def _decode_tree(encoded: Any) -> Any:
    """A tree with that structure."""
    if encoded is None:
        return 0
    kind, keys, children = _CONTAINERS[encoded[0]], encoded[1], list(map(_decode_tree, encoded[2]))
    if kind is Params:
        return Params.tree_unflatten(tuple(keys), children)
    return dict(zip(keys, children)) if kind is dict else kind(children) if kind in (list, tuple) else None


def _encode_layout(layout: Layout) -> Any:
    slots = [slot._replace(dtype=slot.dtype.name) for slot in layout.slots]
    return slots, _encode_structure(layout.structure), layout.order, layout.statics


def _decode_layout(encoded: Any) -> Layout:
    slots, structure, order, statics = encoded
    slots = tuple(Slot(path, jnp.dtype(dtype), tuple(shape), *place) for path, dtype, shape, *place in slots)
    return Layout(slots, jax.tree.structure(_decode_tree(structure)), tuple(order), tuple(map(tuple, statics)))


jax.export.register_namedtuple_serialization(State, serialized_name="fnopt.State")
_register(Ledgers, "Ledgers", list, tuple)
_register(Log, "Log", list, tuple)
_register(Params, "Params", list, tuple)
_register(Packed, "Packed", _encode_layout, _decode_layout)
_register(samplers._Unigram, "unigram_sampler", lambda _: None, lambda _: None)
_register(samplers._LogUniform, "log_uniform_sampler", lambda sampler: sampler.num_classes, samplers._LogUniform)
