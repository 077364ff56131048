"""`Collection`: a builder that names parameters as DyNet does and draws their first values."""

import copy
import dataclasses
import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.typing import DTypeLike

from fnopt import jax_internals
from fnopt.params import casting, paths, placement
from fnopt.params.paths import AnyArray
from fnopt.params.tree import Params
from fnopt.toolkits.initializers import Initializer, glorot

Shape = int | Sequence[int]


class Collection:
    """Declares parameters one by one, and builds them as `Params`.

    A name that is taken gains a suffix, and an empty one becomes `_0`, `_1` and so on. Random values
    depend only on `key` and the path, so declaring one more parameter leaves the others as they were. `dtype` is
    the default for every parameter, here and below.

    >>> model = Collection(jax.random.key(0))
    >>> layer = model.sub("layer")
    >>> model.add_table("words", 100, 8), layer.add("w", (8, 8)), layer.add("w", 8, init=0)
    ('words', 'layer/w', 'layer/w_1')
    >>> model.build()["words"].shape
    (100, 8)
    """

    def __init__(self, key: jax.Array | int, dtype: DTypeLike | None = None) -> None:
        self._key, self._dtype = _typed_key(key), dtype
        self._recipes: dict[str, _Recipe] = {}  # Shared with every sub-collection.
        self._open("")

    @property
    def path(self) -> str:
        """What the paths in this collection start with; empty for the root."""
        return self._path

    @property
    def tables(self) -> list[str]:
        """The paths from `add_table`, here and below, as `save` takes them."""
        return [path for path, recipe in self._recipes_here().items() if recipe.is_table]

    def add(
        self,
        name: str | None,
        shape: Shape,
        init: Any = None,
        dtype: DTypeLike | None = None,
        *,
        sharding: NamedSharding | None = None,
    ) -> str:
        """Declare a parameter and return its path.

        Args:
            name: Any text without a slash.
            shape: Its shape.
            init: A function `(key, shape, dtype)`, a number, or an array of this shape. The default is
                `glorot()`.
            dtype: By default the collection's, else that of an array `init`, else float32.
            sharding: Create it directly in these shards.
        """
        return self._declare(name, _dims(shape), glorot() if init is None else init, dtype, sharding, False)

    def add_table(
        self,
        name: str | None,
        rows: int,
        dim: Shape,
        init: Any = None,
        dtype: DTypeLike | None = None,
        *,
        sharding: NamedSharding | None = None,
    ) -> str:
        """Declare a lookup table of `rows` rows, each of shape `dim`, and return its path.

        This is `add`, except that the default `init` is `glorot(per_row=True)`.
        """
        init = glorot(per_row=True) if init is None else init
        return self._declare(name, (rows, *_dims(dim)), init, dtype, sharding, True)

    def sub(self, name: str | None = "") -> "Collection":
        """A new collection inside this one. Asking for a name again gives another, with a suffix."""
        name = self._sub_names.propose(name)
        self._sub_names.take(name)
        child = copy.copy(self)
        child._open(paths.join(self._path, name))
        return child

    def build(self) -> Params:
        """The parameters declared here and below, under their full paths. Each call makes new arrays."""
        return Params({path: recipe.create(path, self._key) for path, recipe in self._recipes_here().items()})

    def __repr__(self) -> str:
        where = f" at {self._path!r}" if self._path else ""
        return f"Collection({paths.listing(self._recipes_here())}){where}"

    def _open(self, path: str) -> None:
        self._path, self._names, self._sub_names = path, _Names(), _Names()

    def _recipes_here(self) -> dict[str, "_Recipe"]:
        start = self._path and self._path + "/"
        return {path: recipe for path, recipe in self._recipes.items() if path.startswith(start)}

    def _declare(
        self,
        name: str | None,
        shape: tuple[Any, ...],
        init: Any,
        dtype: DTypeLike | None,
        sharding: NamedSharding | None,
        is_table: bool,
    ) -> str:
        name = self._names.propose(name)
        path = paths.join(self._path, name)
        shape = _checked_shape(path, shape)
        if sharding is not None:
            if not isinstance(sharding, NamedSharding):
                raise TypeError(f"The sharding of {path!r} must be a jax.NamedSharding, not {sharding!r}.")
            placement.check_spec(path, shape, sharding.mesh, sharding.spec)
        init, dtype = _checked_init(path, init, shape, self._dtype if dtype is None else dtype)
        self._recipes[path] = _Recipe(shape, dtype, init, sharding, is_table)
        self._names.take(name)
        return path


class _Names:
    """The names given out in one collection."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._suffix: dict[str, int] = {}

    def propose(self, name: str | None) -> str:
        name = "" if name is None else name
        if not isinstance(name, str):
            raise TypeError(f"A name is text, or '' for an automatic one, but got {name!r}.")
        if "/" in name:
            raise ValueError(f"The name {name!r} holds a slash. Nest parameters with .sub(name) instead.")
        if name and name not in self._taken:
            return name
        self._suffix.setdefault(name, 1 if name else 0)
        while f"{name}_{self._suffix[name]}" in self._taken:
            self._suffix[name] += 1
        return f"{name}_{self._suffix[name]}"

    def take(self, name: str) -> None:
        self._taken.add(name)


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """A declared parameter: all that is needed to create it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    init: Any  # A function, or an array that is a scalar or has `shape`.
    sharding: NamedSharding | None
    is_table: bool

    def create(self, path: str, root: jax.Array) -> jax.Array:
        if callable(self.init):
            return self._draw(_path_key(root, path))
        if self.init.shape != self.shape:
            return jnp.full(self.shape, self.init, self.dtype, device=self.sharding)
        if self.sharding is None:
            return jnp.array(self.init)
        array = placement.place(self.init, self.sharding)
        return array.copy() if array is self.init else array

    def _draw(self, key: jax.Array) -> jax.Array:
        if self.sharding is not None:
            return _draw_in_shards(self.init, key, self.shape, self.dtype, self.sharding)
        # Compiling can change a last bit, so a table is always compiled, as it must be when sharded.
        # Other parameters are many, and share JAX's own compilations.
        draw = jax.jit(_draw, static_argnums=(0, 2, 3)) if self.is_table else _draw
        return draw(_hashable(self.init), key, self.shape, self.dtype)


def _draw(init: Initializer, key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    # A 16-bit draw has only a few hundred distinct values, and is biased.
    drawn = paths.wide_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype
    return jnp.asarray(init(key, shape, drawn)).astype(dtype)


def _draw_in_shards(
    init: Initializer, key: jax.Array, shape: tuple[int, ...], dtype: np.dtype, sharding: NamedSharding
) -> jax.Array:
    if not jax_internals.is_threefry_partitionable():
        raise ValueError("Drawing an array in its shards needs jax_threefry_partitionable, which is off.")
    impl = jax.random.key_impl(key)

    def draw(bits: jax.Array) -> jax.Array:
        return _draw(init, jax.random.wrap_key_data(bits, impl=impl), shape, dtype)

    bits = jax.random.key_data(key)
    if isinstance(bits, Tracer):
        return placement.place(draw(bits), sharding)
    # Under Explicit axes the draw would have a replicated type, and every device would make all of it.
    mesh: Any = sharding.mesh
    auto = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    bits = np.asarray(bits)
    with jax.set_mesh(auto):
        array = jax.jit(draw, out_shardings=NamedSharding(auto, sharding.spec))(bits)
    return jax.device_put(array, sharding)


def _hashable(init: Initializer) -> Initializer:
    try:
        hash(init)
    except TypeError:
        return functools.partial(init)
    return init


def _path_key(root: jax.Array, path: str) -> jax.Array:
    digest = hashlib.sha256(path.encode(errors="surrogatepass")).digest()
    return functools.reduce(jax.random.fold_in, np.frombuffer(digest[:8], "<u4"), root)


def _typed_key(key: Any) -> jax.Array:
    if isinstance(key, int | np.integer):
        return jax.random.key(key)
    if paths.is_array(key) and key.dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if paths.is_key(key) and not key.shape:
        return key
    raise TypeError(f"A Collection needs one random key, such as jax.random.key(0), but got {key!r}.")


def _dims(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, Sequence) or np.ndim(shape) else (shape,)


def _checked_shape(path: str, shape: tuple[Any, ...]) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"The shape of {path!r} must hold integers, but it is {shape}.") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"The shape of {path!r} cannot hold a negative length, but it is {shape}.")
    return lengths


def _checked_init(
    path: str, init: Any, shape: tuple[int, ...], dtype: DTypeLike | None
) -> tuple[Initializer | AnyArray, np.dtype]:
    """`init` as a function, or as an array that the caller cannot change, and the parameter's dtype."""
    if dtype is None:
        init_has_dtype = paths.is_array(init) and init.shape
        dtype = init.dtype if init_has_dtype else np.float32
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    if callable(init):
        found = _traced_shape(path, init, shape, dtype)
    else:
        init = casting.cast(path, init, dtype)
        found = init.shape or shape
        if not isinstance(init, np.ndarray) or init.flags.writeable:
            init = init.copy()  # The caller may overwrite or donate it before `build`.
    if found != shape:
        raise ValueError(f"{path!r} is declared with shape {shape}, but `init` gives shape {found}.")
    return init, dtype


def _traced_shape(path: str, init: Initializer, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    try:
        return jax.eval_shape(lambda: _draw(init, jax.random.key(0), shape, dtype)).shape
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The initializer of {path!r} fails for shape {shape} and dtype {dtype}: {error}\n"
            "`init` is a JAX function of (key, shape, dtype), such as jax.nn.initializers.normal(0.1) with "
            "its brackets, or a number, or an array."
        ) from error
