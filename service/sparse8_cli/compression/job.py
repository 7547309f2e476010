"""The work of `sparse8 compress`. The output is written last, once the result has been judged."""

from dataclasses import dataclass, replace
from pathlib import Path

from typer import BadParameter

from sparse8 import formats
from sparse8.advice import recorded_warnings
from sparse8.compression import FloatModel, Options, Pipeline, Progress, Samples, report
from sparse8.errors import ParameterError, shown
from sparse8.spec import Metadata, values
from sparse8_cli.compression import plot, sources
from sparse8_cli.compression.report import Report
from sparse8_cli.compression.sources import SampleFiles
from sparse8_cli.data import check_output
from sparse8_cli.options.sources import CheckpointOptions, HubOptions, given
from sparse8_cli.terminal import figure_files


@dataclass(frozen=True)
class Job:
    source: Path
    hub: HubOptions
    checkpoint: CheckpointOptions
    files: SampleFiles
    options: Options
    output: Path
    sweeps: bool
    image: Path | None

    def run(self, progress: Progress) -> Report:
        kind = sources.kind_of(self.source, bool(self.files.text), self.checkpoint)
        self._check_flags(kind)
        self._check_outputs(kind)
        format = formats.format_of(self.output)
        needs_chain = not formats.FORMATS[format].holds_networks
        with recorded_warnings() as warnings:
            model, samples, revision = self._read(kind, progress)
            pipeline = Pipeline(
                model, samples, self.options, progress, needs_chain=needs_chain, sweeps=self.sweeps
            )
        peers = report.Peers(pipeline)  # now, as it takes much memory, and so does a result
        with recorded_warnings() as later:
            result = pipeline.run()
            accuracy = report.accuracy_of(pipeline, result)
        warnings += later
        accuracy["onnxruntime_int8"] = peers.int8()
        name, settings = sources.name_of(self.source), self._reading_options()
        metadata = report.metadata_of(
            pipeline, result, accuracy, name, revision, warnings, settings
        )
        data = formats.write(result.state.replace(metadata=metadata), format)
        found = accuracy | {
            "file": str(self.output),
            "file_bytes": len(data),
            "float_bytes": model.nbytes,
            "from_checkpoint": model.is_picked,
            "searched": self.options.searches,
            "speed": peers.speeds(result),
            "layers": report.layers_of(pipeline, result),
            "warnings": warnings,
        }
        if self.sweeps:
            found["sweep"] = peers.sweep()
        if self.image:
            plot.save(found, self.image)
        formats.write_atomically(self.output, data)
        return found

    def _read(
        self, kind: sources.Kind, progress: Progress
    ) -> tuple[FloatModel, Samples | None, str | None]:
        files, samples, revision = self.files, None, None
        if kind == "hugging face":
            if (self.options.prunes or self.sweeps) and not (files.text or files.calibration):
                raise ParameterError(
                    f"to prune {shown(self.source.as_posix())} as a Hugging Face model, give "
                    "sample texts with --text; for single layers of a folder, give --layer"
                )
            if files.text and not self.source.is_file():
                files.text.open("rb").close()  # a wrong path need not wait for PyTorch to start
            hub_model = sources.HubModel(self.source, self.hub, progress)
            if files.text:
                samples = files.texts(sources.takes_pairs(Metadata(text=hub_model.settings)))
            model, revision = hub_model.export(), hub_model.revision
        elif kind == "onnx":
            model = sources.open_onnx(self.source)
        else:
            model = sources.open_checkpoint(self.source, self.checkpoint)
        if files.calibration:
            samples, columns = files.arrays(model.interface)
            metadata = model.metadata.model_copy(update={"columns": columns or None})
            model = replace(model, metadata=metadata)
        return model, samples, revision

    def _reading_options(self) -> Report:
        flags = vars(self.hub) | vars(self.checkpoint) | {"text_column": self.files.text_columns}
        flags["bias"] = self.checkpoint.bias and self.checkpoint.bias.name
        return {name: value for name, value in flags.items() if value not in (None, [])}

    def _check_flags(self, kind: sources.Kind) -> None:
        if kind != "checkpoint" and (flags := given(self.checkpoint)):
            raise BadParameter(
                f"{flags[0]} is for single layers of a checkpoint, not a whole model"
            )
        if kind != "hugging face" and (flags := given(self.hub)):
            raise BadParameter(f"{flags[0]} is for a Hugging Face model")
        if kind == "onnx" and self.files.text:
            raise BadParameter("an .onnx file has no tokenizer for --text; give --calibration")

    def _check_outputs(self, kind: sources.Kind) -> None:
        format = formats.format_of(self.output)
        values.choice(format, "the output's format", formats.WRITABLE, ParameterError)
        is_checkpoint = kind == "checkpoint" or self.source.is_dir()
        own = formats.checkpoint_files(self.source) if is_checkpoint else [self.source]
        inputs = *own, self.files.calibration, self.files.text, self.checkpoint.bias
        for output in filter(None, (self.output, self.image)):
            check_output(output, *(path for path in inputs if path and path.exists()))
        if self.image:
            figure_files.check(self.image)
