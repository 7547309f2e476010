"""Triton's statistics extension."""

from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel, Field

from sparse8_service.core.monitoring.counters import Key, ModelCounters, Report


class StatisticDuration(BaseModel):
    count: int = 0
    ns: int = 0

    @classmethod
    def of(cls, count: int, seconds: float = 0.0) -> Self:
        return cls(count=count, ns=round(seconds * 1e9))


class _Phases(BaseModel):
    compute_input: StatisticDuration = Field(description="Its time is part of `compute_infer`.")
    compute_infer: StatisticDuration
    compute_output: StatisticDuration = Field(description="Its time is part of `compute_infer`.")


class InferStatistics(_Phases):
    success: StatisticDuration
    fail: StatisticDuration
    queue: StatisticDuration
    cache_hit: StatisticDuration = StatisticDuration()
    cache_miss: StatisticDuration = StatisticDuration()


class BatchStatistics(_Phases):
    batch_size: int


class MemoryUsage(BaseModel):
    type: str = "CPU"
    id: int = 0
    byte_size: int


class ModelStatistics(BaseModel):
    name: str
    version: str
    last_inference: int = Field(description="Milliseconds since 1970, or 0.")
    inference_count: int = Field(description="Rows; a request that cannot be sliced is one.")
    execution_count: int = Field(description="Calls, after merging and slicing.")
    inference_stats: InferStatistics
    batch_stats: list[BatchStatistics]
    memory_usage: list[MemoryUsage]


class Statistics(BaseModel):
    model_stats: list[ModelStatistics]

    @classmethod
    def of(cls, report: Report, keys: Iterable[Key]) -> Self:
        return cls(model_stats=[_of_version(report, key) for key in keys])


def _of_version(report: Report, key: Key) -> ModelStatistics:
    counters = report.counts.versions.get(key) or ModelCounters()
    size = report.model_bytes.get(key)
    return ModelStatistics(
        name=key[0],
        version=str(key[1]),
        last_inference=int(counters.last_call_at * 1000),
        inference_count=int(counters.call_rows.total),
        execution_count=counters.compute.count,
        inference_stats=InferStatistics(
            success=StatisticDuration.of(counters.answered.count, counters.answered.total),
            fail=StatisticDuration.of(counters.failed.count, counters.failed.seconds),
            queue=StatisticDuration.of(counters.queue.count, counters.queue.total),
            **_phases(counters.computed.count, counters.computed.seconds),
        ),
        batch_stats=[
            BatchStatistics(batch_size=rows, **_phases(calls.count, calls.seconds))
            for rows, calls in sorted(counters.batches.items())
        ],
        memory_usage=[] if size is None else [MemoryUsage(byte_size=size)],
    )


def _phases(count: int, seconds: float) -> dict[str, StatisticDuration]:
    return {
        "compute_input": StatisticDuration.of(count),
        "compute_infer": StatisticDuration.of(count, seconds),
        "compute_output": StatisticDuration.of(count),
    }
