"""What every reader returns: a file's layers by name, not yet decoded."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from typing import Any

from sparse8.errors import FormatError, ParameterError, Sparse8Error, shown
from sparse8.formats.limits import Limits
from sparse8.spec.activations import ACTIVATIONS
from sparse8.spec.state import LayerState, check_chain

COMPRESS_HINT = "prune and quantize float weights with `sparse8 compress`"
_MOST_LISTED = 200


@dataclass(frozen=True)
class Entry:
    """One layer. It is decoded only when picked, so one that we can't run blocks no other."""

    shape: tuple[Any, ...]
    """`(out_features, in_features)`, as the file claims it."""
    decode: Callable[[], LayerState]
    decode_before: Callable[[str, bool], LayerState] | None = None
    """Given the layer picked next: this one, with whatever the file runs between the two.

    The flag says that the user has stated what that is.
    """

    @classmethod
    def of_fields(cls, fields: Any) -> "Entry":
        known = fields if isinstance(fields, Mapping) else {}
        shape = known.get("out_features"), known.get("in_features")
        return cls(shape, partial(LayerState.parse, fields))


@dataclass(frozen=True)
class Contents:
    entries: Mapping[str, Entry]
    obstacle: str | None = None
    """Why the entries, in order, are not the whole model; None if they are."""

    @classmethod
    def of_chain(cls, layers: Sequence[Any], limits: Limits) -> "Contents":
        """Mappings of state fields, named by position."""
        limits.check("max_layers", len(layers), "the number of layers")
        if not layers:
            check_chain(layers)
        return cls({str(index): Entry.of_fields(layer) for index, layer in enumerate(layers)})

    def pick(self, names: Sequence[str] | None, limits: Limits) -> list[LayerState]:
        """The named layers in that order, or the whole model, as a checked chain."""
        if names is None and self.obstacle:
            raise FormatError(f"{self.obstacle}. {self._choices()}")
        picks = list(self.entries) if names is None else _as_names(names)
        limits.check("max_layers", len(picks), "the number of layers")
        states, total = [], 0
        for pick, following in zip_longest(picks, picks[1:]):
            states.append(self.decode(pick, limits, following))
            # Layers may share one stored tensor, so the file's size doesn't bound their sum.
            total += states[-1].weight_values.nbytes
            limits.check("max_inflated_bytes", total, "the size of the layers' weights")
        check_chain(states)
        return states

    def decode(self, pick: str, limits: Limits, following: str | None = None) -> LayerState:
        name, activation = self._split(pick)
        next_name = None if following is None else self._split(following)[0]
        with blaming(f"layer {shown(name)}" if len(self.entries) > 1 else None):
            entry = self.entries[name]
            if entry.decode_before and next_name is not None:
                state = entry.decode_before(next_name, activation is not None)
            else:
                state = entry.decode()
            if activation:
                state = state.replace(activation=activation)
            limits.check("max_features", state.out_features, "out_features")
            limits.check("max_features", state.in_features, "in_features")
        return state

    def _split(self, pick: str) -> tuple[str, str | None]:
        """A pick is a layer's name, or `name:activation`."""
        if pick in self.entries:
            return pick, None
        name, _, activation = pick.rpartition(":")
        if name in self.entries and activation in ACTIVATIONS:
            return name, activation
        raise ParameterError(f"layer is {shown(pick)}, which the file lacks. {self._choices()}")

    def _choices(self) -> str:
        listed = [
            f"{shown(name)} {shown(list(entry.shape))}"
            for name, entry in islice(self.entries.items(), _MOST_LISTED)
        ]
        if len(self.entries) > _MOST_LISTED:
            listed.append(f"and {len(self.entries) - _MOST_LISTED} more (see `sparse8 inspect`)")
        return (
            "Pick with layer=NAME (or NAME:relu, NAME:gelu), repeated for a chain, "
            f"from: {', '.join(listed)}"
        )


def _as_names(given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise ParameterError(f"layers is {shown(given)}; it must be one or more names, as text")
    return names


def cannot_chain(following: str, operator: str) -> FormatError:
    return FormatError(
        f"the file has {operator} between it and {shown(following)}. If that is a ReLU, a GELU "
        "or nothing, add :relu, :gelu or :none to this layer's name; a chain runs nothing else, "
        "so otherwise pick the layers one at a time"
    )


@contextmanager
def blaming(subject: str | None) -> Iterator[None]:
    """Put `subject` ahead of the message of any error about bad input."""
    try:
        yield
    except Sparse8Error as error:
        if subject is None:
            raise
        raise type(error)(f"{subject}: {error}") from None
