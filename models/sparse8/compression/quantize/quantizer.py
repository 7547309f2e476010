"""From fitted float layers to a model that can be stored, at a precision that can be raised."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from sparse8.compression.calibration.calibration import Calibration
from sparse8.compression.calibration.holdout import Split
from sparse8.compression.calibration.padding import Runner
from sparse8.compression.evaluate.evaluator import Evaluator, runner_of
from sparse8.compression.evaluate.tasks import Task
from sparse8.compression.float_graph import FloatGraph, with_small_tables
from sparse8.compression.float_graph.attention_blocks import with_heads
from sparse8.compression.float_model import FloatModel
from sparse8.compression.options import Options
from sparse8.compression.progress import Progress, silent, ticker
from sparse8.compression.prune.layerwise_fit import Fitted
from sparse8.compression.quantize.assembly import assembled
from sparse8.compression.quantize.smoothing import Quantized, quantize_on_samples
from sparse8.compression.quantize.static_ranges import static_fields
from sparse8.compression.quantize.weights import quantize_layer
from sparse8.errors import StateError
from sparse8.runtime import Network, build
from sparse8.spec.metadata import Metadata
from sparse8.spec.model import ModelState
from sparse8.spec.network import NetworkState

#: 8-bit tables may add this much relative error, or this share of the error that is allowed.
_TABLE_ERROR, _TABLE_SHARE = 0.02, 0.25
#: 8-bit attention may multiply the relative error by this.
_ATTENTION_GROWTH = 1.25
_TRIED_BATCHES = 4


@dataclass(frozen=True)
class Precision:
    """How far a model is quantized. Each departure from plain int8 costs time or space."""

    smooths: bool
    #: Whether embedding tables and attention may have 8 bits too.
    beyond_layers: bool
    float_layers: tuple[str, ...] = ()


class Quantizer:
    """`packs` lets a network skip padding. `calibration` is called only if it is needed."""

    def __init__(
        self,
        model: FloatModel,
        split: Split,
        options: Options,
        precision: Precision,
        packs: bool,
        calibration: Callable[[], Calibration],
        progress: Progress,
    ) -> None:
        self._model, self._split, self._options = model, split, options
        self._packs, self._calibration, self._progress = packs, calibration, progress
        self._is_calibrated = split.origin != "random"
        self._run_settings: dict[Precision, Metadata] = {}
        self.precision = precision

    def quantize(
        self, fitted: Fitted, blocks: Mapping[str, tuple[int, int]]
    ) -> tuple[ModelState, dict[str, Quantized]]:
        """The model, and those of its layers that are quantized."""
        precision = self.precision
        if self._is_calibrated:
            calibration = self._calibration()
            tick = ticker(self._progress, "Quantizing", len(fitted.layers))
            layers = quantize_on_samples(calibration, fitted, blocks, precision.smooths, tick)
        else:
            layers = {
                name: Quantized(quantize_layer(layer, blocks.get(name)))
                for name, layer in fitted.layers.items()
            }
        floats = {name: fitted.layers[name] for name in precision.float_layers}
        layers = {name: each for name, each in layers.items() if name not in floats}
        graph = self._graph_with_int8_tables if precision.beyond_layers else self._model.graph
        if fitted.heads:
            graph = with_heads(graph, fitted.heads)
        if self._options.static:
            batches = chain(self._split.fit, self._split.held_out)
            fields = static_fields(fitted.program, fitted.layers, batches, graph.is_chain)
            layers = {n: replace(x, state=x.state.replace(**fields[n])) for n, x in layers.items()}
        state = assembled(graph, layers, floats)
        if precision not in self._run_settings:
            self._run_settings[precision] = self._choose_run_settings(state)
        return state.replace(metadata=self._run_settings[precision]), layers

    def higher_precisions(self) -> Iterator[Precision]:
        """Each gives up more speed: all but the layers in float, and then the worst layers too."""
        plain = Precision(smooths=True, beyond_layers=False)
        if self._is_calibrated and plain != self.precision:
            yield plain
        whole, smooths = Fitted(self._model.graph.layers, self._model.program), self._is_calibrated
        estimates = quantize_on_samples(self._calibration(), whole, {}, smooths, lambda: None)
        worst_first = sorted(estimates, key=lambda name: -estimates[name].error)
        count, most = 0, len(worst_first) // 2
        while count < most:
            count = min(max(count + 1, count * 3 // 2), most)
            yield replace(plain, float_layers=tuple(worst_first[:count]))

    @cached_property
    def _graph_with_int8_tables(self) -> FloatGraph:
        graph = self._model.graph
        if not self._is_calibrated or not (smaller := with_small_tables(graph)):
            return graph
        allowed = min(_TABLE_ERROR, _TABLE_SHARE * (self._options.max_error or 1))
        # A copy, so that what running it has cached is not kept.
        return replace(smaller) if self._error(FloatModel(smaller).run) <= allowed else graph

    def _choose_run_settings(self, state: ModelState) -> Metadata:
        """Names the padding mask, and allows 8-bit attention, where the samples permit."""
        padding, plain = self._split.fit.dataset.padding, Metadata()
        if not self._packs or not isinstance(state, NetworkState) or not padding:
            return plain
        if padding.value != 0 or not padding.is_harmless or not padding.removable:
            return plain
        packed = Metadata(padding_mask=padding.input)
        try:
            network = Network(state.replace(metadata=packed))
        except StateError:  # its inputs or outputs are not laid out by sample and token
            return plain
        if any(step.kind == "onnxruntime" for step in network.profile(self._split.fit[0])):
            # Such a graph would run one sample at a time, which only texts are long enough for.
            return packed if self._model.tokenize else plain
        if not self.precision.beyond_layers:
            return packed
        faster = packed.model_copy(update={"int8_attention": True})
        error = self._error(runner_of(build(state.replace(metadata=faster))))
        return faster if error <= _ATTENTION_GROWTH * self._error(network) else packed

    def _error(self, run: Runner) -> float:
        return self._trial.agreement(run, "").error

    @cached_property
    def _trial(self) -> Evaluator:
        task = Task(dict.fromkeys(self._model.graph.outputs, "other"))
        return Evaluator(self._model.run, self._split.fit[:_TRIED_BATCHES], task, silent)
