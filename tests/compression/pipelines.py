"""Short ways to run the pipeline."""

from sparse8.compression import FloatModel, Options, Pipeline, Samples
from sparse8.runtime import build
from tests.compression.models import relative, run


def pipeline_of(model, arrays, sparsity=None, needs_chain=False, **options):
    """`model` is an ONNX model, or a list of float layers."""
    model = FloatModel.of_layers(model) if isinstance(model, list) else FloatModel.of_onnx(model)
    samples = None if arrays is None else Samples([arrays])
    return Pipeline(model, samples, Options.parse(sparsity, **options), needs_chain=needs_chain)


def compressed(model, arrays, sparsity=None, **options):
    return pipeline_of(model, arrays, sparsity, **options).run()


def answer(result, inputs):
    """The first output."""
    model = build(result.state)
    if result.state.kind == "chain":
        return model(*inputs.values())
    return next(iter(model(inputs).values()))


def fresh_error(model, result, inputs):
    return relative(answer(result, inputs), run(model, inputs)[0])


class Clock:
    """Moves a second each time that it is read, and may press Ctrl-C."""

    def __init__(self, stop=None):
        self.now, self.stop = 0, stop

    def monotonic(self):
        self.now += 1
        if self.now == self.stop:
            raise KeyboardInterrupt
        return self.now
