"""What every reader returns: a file's layers by name, not yet decoded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise, zip_longest
from typing import TYPE_CHECKING, Any

from sparse8.advice import option, warn
from sparse8.errors import FormatError, ParameterError, blaming, shown
from sparse8.formats.limits import Limits
from sparse8.spec.activations import ACTIVATIONS, NONE
from sparse8.spec.metadata import NO_METADATA, Metadata
from sparse8.spec.model import ChainState, ModelState
from sparse8.spec.state import LayerState, check_chain

if TYPE_CHECKING:
    from sparse8.spec.network import NetworkState

COMPRESS_HINT = "quantize float weights with `sparse8 compress`"
_MOST_LISTED = 200
_ENDINGS = " or ".join(f":{activation}" for activation in ACTIVATIONS)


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
    unseen: str | None = None
    """Why the file can't show what runs around this layer; None if it shows that."""
    caveat: str | None = None
    """How the layer differs from the file's, beyond the file's own rounding."""

    @classmethod
    def of_fields(cls, fields: Any) -> "Entry":
        known = fields if isinstance(fields, Mapping) else {}
        shape = known.get("out_features"), known.get("in_features")
        return cls(shape, partial(LayerState.parse, fields))


@dataclass(frozen=True)
class Contents:
    entries: Mapping[str, Entry]
    whole: Sequence[str] | None = field(default=None, kw_only=True)
    """The picks that give the whole model, where those are not just the entries' names."""
    obstacle: str | None = None
    """Why the entries, in order, are not the whole model; None if they are."""
    network: "Callable[[], NetworkState] | None" = None
    """Gives the whole model, where that is a network."""
    metadata: Metadata = field(default=NO_METADATA, kw_only=True)

    @classmethod
    def of_chain(
        cls, layers: Sequence[Any], limits: Limits, metadata: Metadata = NO_METADATA
    ) -> "Contents":
        """Mappings of state fields, named by position."""
        limits.check("max_layers", len(layers), "the number of layers")
        if not layers:
            check_chain(layers)
        return cls(
            {str(index): Entry.of_fields(layer) for index, layer in enumerate(layers)},
            metadata=metadata,
        )

    def read(self, names: Sequence[str] | None, limits: Limits) -> ModelState:
        """The named layers as a chain, or the whole model."""
        if names is not None:
            return ChainState(self.pick(names, limits))  # the metadata is about the whole model
        if not self.network:
            return ChainState(self.pick(None, limits), self.metadata)
        network = self.network()
        return network.replace(metadata=self.metadata) if self.metadata else network

    def pick(self, names: Sequence[str] | None, limits: Limits) -> list[LayerState]:
        """The named layers in that order, or the whole model, as a checked chain."""
        if names is None and self.obstacle:
            raise FormatError(f"{self.obstacle}. {self._choices()}")
        picks = list(self.whole or self.entries) if names is None else _as_names(names)
        limits.check("max_layers", len(picks), "the number of layers")
        states, total = [], 0
        for pick, following in zip_longest(picks, picks[1:]):
            states.append(self.decode(pick, limits, following))
            # Layers may share one stored tensor, so the file's size doesn't bound their sum.
            total += states[-1].weight_values.nbytes
            limits.check("max_inflated_bytes", total, "the size of the layers' weights")
        check_chain(states)
        names = [self._split(pick)[0] for pick in picks]
        if name := next((name for name in names if self.entries[name].caveat), None):
            warn(f"layer {shown(name)}: {self.entries[name].caveat}")
        for pick, following in pairwise(picks):
            if reason := self._unseen(pick):
                raise unstated_activation(pick, self._split(following)[0], reason)
        if reason := self._unseen(picks[-1]):
            warn(
                f"the file can't show what runs around its layers: {reason}. The result computes "
                f"exactly: {as_run(names, [state.activation for state in states])}. To state what "
                f"follows {shown(names[-1])}, pick it with its name ending in {_ENDINGS}"
            )
        return states

    def _unseen(self, pick: str) -> str | None:
        """Why the file can't show what follows this layer, unless the pick states it."""
        name, activation = self._split(pick)
        return None if activation else self.entries[name].unseen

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
        name, activation = (pick, None) if pick in self.entries else split_pick(pick)
        if name not in self.entries:
            raise ParameterError(
                f"{option('layers')} is {shown(pick)}, which the file lacks. {self._choices()}"
            )
        return name, activation

    def _choices(self) -> str:
        listed = [
            f"{shown(name)} {shown(list(entry.shape))}"
            for name, entry in islice(self.entries.items(), _MOST_LISTED)
        ]
        if len(self.entries) > _MOST_LISTED:
            listed.append(f"and {len(self.entries) - _MOST_LISTED} more (see `sparse8 inspect`)")
        return (
            f"Pick one layer or a chain with {option('layers', 'NAME')}, where a name may end in "
            f"{_ENDINGS}, from: {', '.join(listed)}"
        )


def split_pick(pick: str) -> tuple[str, str | None]:
    """The name, and the activation if the pick ends in one."""
    name, _, activation = pick.rpartition(":")
    return (name, activation) if name and activation in ACTIVATIONS else (pick, None)


def as_run(names: Sequence[str], activations: Sequence[str | None]) -> str:
    steps = ["input"]
    for name, activation in zip(names, activations, strict=True):
        steps.append(shown(name))
        if activation and activation != NONE:
            steps.append(activation)
    return " -> ".join([*steps, "output"])


def unstated_activation(name: str, following: str, reason: str) -> FormatError:
    return FormatError(
        f"the file can't show what runs between {shown(name)} and {shown(following)}: {reason}. "
        f"State it with {option('layers', 'NAME:ACTIVATION')}, ending in {_ENDINGS}"
    )


def _as_names(given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise ParameterError(
            f"{option('layers')} is {shown(given)}; it must be one or more names, as text"
        )
    return names


def cannot_chain(following: str, operator: str) -> FormatError:
    return FormatError(
        f"the file has {operator} between it and {shown(following)}. If that is an activation "
        f"of ours or nothing, add {_ENDINGS} to this layer's name; a chain runs nothing else, "
        "so otherwise pick the layers one at a time"
    )
