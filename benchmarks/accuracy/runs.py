"""Compresses, scores and times one model. Whatever is in its folder already is not made again."""

import json
import sys
import time
from functools import cached_property

import numpy as np
import onnx

import sparse8
from benchmarks.accuracy import cases
from sparse8 import formats
from sparse8.compression.evaluate.judging import Judge, runner_of
from sparse8.compression.whole import Job, Request

PEERS = FLOAT, INT8 = "ONNX Runtime float", "ONNX Runtime int8"
LENGTHS = 32, cases.TOKENS
#: The share of the budget that is left for quantizing the recovered model and checking it.
_FOR_FINISHING = 0.05
_LEAST_MINUTES, _SECONDS_A_RACE = 0.25, 1.5


class Runs:
    def __init__(self, case, folder, minutes, scored):
        self.case, self._folder, self._minutes, self._scored = case, folder, minutes, scored
        folder.mkdir(parents=True, exist_ok=True)
        self._file = folder / "points.json"
        self.points = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._doing = None

    def labels(self):
        """The points that were asked for, and their kinds."""
        found = dict.fromkeys(PEERS, "peer")
        found |= {f"{share:.0%}": "one-shot" for share in self.case.one_shot}
        found |= {self._recovered_label(share): "recovered" for share in self.case.recovered}
        if self.case.max_error:
            found[f"--max-error {self.case.max_error}"] = "search"
        return found

    def compress(self):
        for share in sorted({*self.case.one_shot, *self.case.recovered}, reverse=True):
            recovers = share in self.case.recovered
            label = self._recovered_label(share)
            if f"{share:.0%}" in self.points and (label in self.points or not recovers):
                continue
            job, set_up = self._prepared
            start = time.monotonic() - set_up
            result = job.at(share)
            self._keep(f"{share:.0%}", result, start)
            if recovers:
                left = (1 - _FOR_FINISHING) * self._minutes - (time.monotonic() - start) / 60
                result = job.recovered(result, max(left, _LEAST_MINUTES))
                if result.pruned.recovery.interrupted:
                    raise KeyboardInterrupt
                self._keep(label, result, start)
        if (
            self.case.max_error
            and (label := f"--max-error {self.case.max_error}") not in self.points
        ):
            job, set_up = self._prepared
            start = time.monotonic() - set_up
            self._keep(label, job.run(), start)

    def score(self):
        for label in self.labels():
            if self.points.get(label, {}).get("scored") != self._scored:
                self._say(f"Scoring {label}", 0)
                _, _, truth = self._texts
                figures = {
                    kind: cases.figure(found, self._exact[kind], truth)
                    for kind, found in (
                        self._exact if label == FLOAT else self._outputs(label)
                    ).items()
                }
                self._note(label, scored=self._scored, figures=figures)

    def time(self):
        """Every time, as the kernels may have changed. All three take turns in each race."""
        inputs = self._tokens([" ".join(self._texts[0][:50])]).items()
        batches = [{k: x[:, :length].astype(np.int64) for k, x in inputs} for length in LENGTHS]
        over_float = []
        for label in (label for label in self.labels() if label not in PEERS):
            runner = self._runner(label)
            races = [self._judge.race(runner, batch, _SECONDS_A_RACE) for batch in batches]
            self._note(label, speedups=[race.onnxruntime_int8 / race.ours for race in races])
            over_float.append([race.onnxruntime_int8 / race.onnxruntime_float for race in races])
        size = self._float_file.stat().st_size
        self._note(FLOAT, speedups=np.median(over_float, axis=0).tolist(), bytes=size)
        self._note(INT8, speedups=[1] * len(LENGTHS), bytes=self._judge.int8[1])

    def _recovered_label(self, share):
        return f"{share:.0%}, recovered in {self._minutes:g}"

    @cached_property
    def _texts(self):
        return cases.texts(self.case, self._scored)

    @cached_property
    def _text_model(self):
        from sparse8.torch.huggingface import TextModel

        return TextModel(self.case.hub_id)

    @property
    def _float_file(self):
        return self._folder / "float.onnx"

    @cached_property
    def _model(self):
        if not self._float_file.exists():
            formats.write_atomically(
                self._float_file, self._text_model.export().SerializeToString()
            )
        return onnx.load(self._float_file)

    @cached_property
    def _judge(self):
        return Judge(self._model)

    @cached_property
    def _prepared(self):
        """The job, and the seconds of the work that its points share. Each is charged them."""
        start = time.monotonic()
        job = Job(self._model, Request(max_error=self.case.max_error), self._say)
        job.take(self._tokens(self._texts[0]))
        job.pruner.allocation(0.5)
        _ = job.score, job.stored_graph
        return job, time.monotonic() - start

    def _tokens(self, texts):
        arrays = self._text_model.tokens([[text] for text in texts], cases.TOKENS)
        return {each.name: arrays[each.name] for each in self._model.graph.input}

    @cached_property
    def _exact(self):
        return self._outputs(FLOAT)

    def _outputs(self, label):
        """One text a call, as that is where ONNX Runtime's int8 is most accurate."""
        runner, found = self._runner(label), {}
        for kind, texts in self._texts[1].items():
            arrays = self._tokens(texts)
            lengths = enumerate(arrays["attention_mask"].sum(axis=1))
            calls = (
                {k: x[at : at + 1, :n].astype(np.int64) for k, x in arrays.items()}
                for at, n in lengths
            )
            found[kind] = np.concatenate([runner(call)[0] for call in calls])
        return found

    def _runner(self, label):
        if label in PEERS:
            return self._judge.float_runner if label == FLOAT else self._judge.int8[0]
        return runner_of(sparse8.load(self._path(label)))

    def _path(self, label):
        return self._folder / f"{'-'.join(label.replace('%', '').strip('-').split())}.safetensors"

    def _keep(self, label, result, start):
        formats.write_file(result.definition, self._path(label))
        self.points.pop(label, None)
        self._note(
            label,
            sparsity=result.sparsity,
            minutes=(time.monotonic() - start) / 60,
            steps=result.pruned.recovery and result.pruned.recovery.steps,
            bytes=self._path(label).stat().st_size,
        )

    def _note(self, label, **facts):
        self.points.setdefault(label, {}).update(facts)
        formats.write_atomically(self._file, json.dumps(self.points, indent=1).encode())

    def _say(self, doing, share):
        if doing != self._doing:
            self._doing = doing
            print(f"{time.strftime('%T')} {self.case.title}: {doing}", file=sys.stderr, flush=True)
