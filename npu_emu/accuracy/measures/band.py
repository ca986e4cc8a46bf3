"""Rounding or a bug? The spread of a result over equally valid orders and ways of rounding."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from npu_emu.accuracy.display import plots
from npu_emu.accuracy.measures.comparison import spacing
from npu_emu.accuracy.programs import plain, runnable, split_keywords
from npu_emu.accuracy.progress import progress
from npu_emu.dispatch.arguments import integer
from npu_emu.dispatch.dispatcher import as_host_array
from npu_emu.dispatch.observing import callbacks
from npu_emu.state.context import Varying
from npu_emu.state.store import scoped
from precision.formats import data_type

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST_SAMPLES = _LEAST_NEIGHBOURS = 8
_LEAST_REACH = 6.0  # The band's least half-width in sigmas; a few values in millions reach it.
_MARGIN = 2.0  # Accept this multiple of the largest sampled deviation, since samples are few.
_STRAY_ROUNDINGS = 6.0  # Slack in the summed squared error, for roundings that no sample showed.


@dataclasses.dataclass(frozen=True, repr=False)
class BandCheck:
    """Whether an output lies in a `RoundingBand`. It is true if so.

    Attributes:
        excess: The output's distance from the centre, as a multiple of what rounding explains.
        reason: Which output is furthest out, and how.
    """

    excess: float
    reason: str

    @property
    def inside(self) -> bool:
        """Whether rounding alone explains the output."""
        return self.excess <= 1

    def __bool__(self) -> bool:
        return self.inside

    def __repr__(self) -> str:
        side = "inside" if self.inside else "outside"
        return f"{side}: {self.excess:.2g} times what rounding explains, in {self.reason}"


class _Spread:
    """How one output array scatters over runs that round differently.

    An element's distance from its mean is in `unit`s: the largest of its ULP and its own and its
    neighbours' standard deviation. `reach` caps each distance, and `energy` their sum of squares.
    """

    def __init__(self, samples: Sequence[np.ndarray]) -> None:
        values = np.stack(samples).astype(np.float64)
        finite = np.isfinite(values)
        self.is_special, counts = ~finite.all(0), np.maximum(finite.sum(0), 1)
        self.non_finite = values[:, self.is_special]
        self.centre = np.where(finite, values, 0).sum(0) / counts
        deviations = np.where(finite, values - self.centre, 0)
        variance = np.square(deviations).sum(0) / np.maximum(counts - 1, 1)
        dtype = samples[0].dtype
        last_place = spacing(data_type("uint8" if dtype.kind == "b" else dtype), self.centre)
        self.unit = np.maximum(np.sqrt(np.maximum(variance, _pooled(variance))), last_place)
        distances = np.abs(deviations / self.unit).reshape(len(values), -1)
        is_float = jax.numpy.issubdtype(dtype, np.floating)
        self.reach = max(_LEAST_REACH * is_float, _MARGIN * distances.max(initial=0), 0.5)
        self.energy = _MARGIN**2 * np.square(distances).sum(1).max() + _STRAY_ROUNDINGS
        self.centre = np.where(finite.any(0), self.centre, values[0])

    def deviations(self, output: np.ndarray) -> np.ndarray:
        """Each value less the centre, or 0 for an Inf or NaN that a sample had in that place."""
        values = output.astype(np.float64)
        with np.errstate(all="ignore"):
            deviations = np.array(values - self.centre)
        special = values[self.is_special]
        seen = (self.non_finite == special) | (np.isnan(self.non_finite) & np.isnan(special))
        deviations[self.is_special] = np.where(seen.any(0), 0, deviations[self.is_special])
        return deviations

    def check(self, output: np.ndarray, name: str) -> BandCheck:
        if output.shape != (shape := self.centre.shape):
            raise ValueError(f"{name} has the shape {output.shape}, and the band {shape}.")
        distances = np.array(np.abs(self.deviations(output)) / self.unit)
        distances[np.isnan(distances)] = np.inf
        if not distances.size:
            return BandCheck(0.0, name)
        # A bug may be small everywhere, as truncation is, so the sum of all errors counts too.
        overall = np.sqrt(np.square(distances).sum() / self.energy)
        furthest = distances.max() / self.reach
        if overall > furthest:
            return BandCheck(float(overall), f"{name} as a whole")
        place = tuple(map(int, np.unravel_index(distances.argmax(), distances.shape)))
        return BandCheck(float(furthest), f"{name} at {place}")


def _pooled(variance: np.ndarray) -> np.ndarray:
    """A floor for sampled variances, which may be 0: the least of their means along long axes."""
    long = [axis for axis, length in enumerate(variance.shape) if length >= _LEAST_NEIGHBOURS]
    means = [variance.mean(axis, keepdims=True) for axis in long]
    return functools.reduce(np.minimum, means) if means else variance


class RoundingBand:
    """The results that rounding alone explains. `output in band` is `band.check(output).inside`.

    `centre`, `lower` and `upper` have the structure of the function's result, in float64. An output
    between `lower` and `upper` is still outside if too many of its values are far from the centre.

    >>> band = ne.rounding_band(jnp.sum, np.float32([1e8, 1, -1e8]))
    >>> 0.0 in band, 1.0 in band, 100.0 in band
    (True, True, False)
    """

    def __init__(self, samples: Sequence[object]) -> None:
        named, structure = jax.tree.flatten_with_path(samples[0])
        self._structure: Any = structure
        self._names = [f"the output{jax.tree_util.keystr(path)}" for path, _ in named]
        columns = zip(*map(jax.tree.leaves, samples), strict=True)
        with np.errstate(all="ignore"):
            self._spreads = [_Spread(list(map(as_host_array, column))) for column in columns]
        self.centre, self.lower, self.upper = (
            jax.tree.unflatten(structure, [x.centre + k * x.reach * x.unit for x in self._spreads])
            for k in (0, -1, 1)
        )

    def check(self, output: object) -> BandCheck:
        """Printable verdict on whether rounding explains a device's `output`, and its distance."""
        leaves = self._structure.flatten_up_to(plain(output))
        with np.errstate(all="ignore"):
            parts = zip(self._spreads, map(as_host_array, leaves), self._names, strict=True)
            return max((spread.check(x, name) for spread, x, name in parts), key=lambda x: x.excess)

    def plot(self, output: object = None, ax: "Axes | None" = None) -> "Axes":
        """Draw the band about its centre, with a device's `output` if given.

        It draws on matplotlib's `ax`, or a new figure. A result's arrays come one after another.
        """
        widths = np.concatenate([np.ravel(x.reach * x.unit) for x in self._spreads])
        if output is None:
            return plots.of_band(ax, "What rounding alone explains", widths, None)
        verdict, leaves = self.check(output), self._structure.flatten_up_to(plain(output))
        pairs = zip(self._spreads, map(as_host_array, leaves), strict=True)
        deviations = np.concatenate([spread.deviations(x).ravel() for spread, x in pairs])
        return plots.of_band(ax, repr(verdict), widths, deviations)

    def __contains__(self, output: object) -> bool:
        return self.check(output).inside

    def __repr__(self) -> str:
        widest = max((x.reach * x.unit).max(initial=0) for x in self._spreads)
        return f"RoundingBand(at most {widest:.3g} either way)"


def rounding_band(
    fn: Callable[..., object], /, *args: object, samples: int = 32, seed: int = 0, **options: object
) -> RoundingBand:
    """The range of results of `emulate(fn, **options)(*args)` under equally valid roundings.

    Each sample takes its sums in another order, half of them rounding after every term, and moves
    elementary functions by up to a last place. `fn` may be a PyTorch module, or take torch tensors.
    `samples` is the number of runs, at least 8, and `seed` chooses their variations.
    Keywords go to `fn` unless they are settings or `emulate`'s, as do all those in `kwargs={...}`.

    >>> a = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    >>> band = ne.rounding_band(lambda a: a @ a.T, a)
    >>> band.check(a @ a.T).inside, band.check(a[:, :-1] @ a[:, :-1].T).inside
    (True, False)
    """
    if integer(samples, "samples") < _LEAST_SAMPLES:
        raise ValueError(f"A band needs at least {_LEAST_SAMPLES} samples, not {samples}.")
    run = runnable(fn, args, split_keywords(fn, options, rounding_band))
    channel, results = threading.get_ident(), []
    with progress("rounding_band", samples, "samples") as bar:
        for number, own_seed in enumerate(np.random.SeedSequence(seed).generate_state(samples)):
            callbacks.seeds[channel] = int(own_seed)
            with scoped({"varying": Varying(channel, sequential=number % 2 == 1)}):
                results.append(run())
            bar.update()
    if not jax.tree.leaves(results[0]):
        raise ValueError("The function returns no array, so it has no band.")
    return RoundingBand(results)
