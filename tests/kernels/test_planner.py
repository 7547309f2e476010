"""The choice of layouts and kernels, and the estimate of a call's cost."""

from itertools import pairwise

import numpy as np
import pytest

import sparse8
from sparse8.kernels import planner
from sparse8.kernels.constants import MAX_TILE
from sparse8.kernels.cpu import ISA
from sparse8.kernels.layouts.base import KernelOption
from sparse8.kernels.stages import dynamic_quantization
from sparse8.kernels.structs import TileKernel
from tests.layers import random_state


def packed(block, sparsity, shape=(512, 768), **weights):
    return sparse8.SparseLinear(random_state(*shape, block, sparsity, **weights))


def test_an_unpruned_layer_keeps_only_the_dense_layout():
    assert packed((1, 4), 0).packed.layout_names == ["dense"]


@pytest.mark.parametrize(
    ("block", "layout"), [((1, 4), "grouped"), ((8, 1), "gathered"), ((1, 1), "gathered1")]
)
def test_a_block_shape_gets_a_layout_that_pads_it_little(block, layout):
    assert any(name.startswith(layout) for name in packed(block, 0.95).packed.layout_names)


@pytest.mark.parametrize("block", [(1, 4), (4, 1)])
@pytest.mark.parametrize(
    ("sparsity", "share"), [(0.75, 1), (0.8, 1), (0.85, ISA.most_memory), (0.9, ISA.most_memory)]
)
@pytest.mark.parametrize("shape", [(384, 384), (1009, 1531)])
def test_a_pruned_layer_stays_within_its_share_of_the_dense_size(block, sparsity, share, shape):
    """Up to 80%, keeping up with an unpruned layer on few rows comes before the memory budget."""
    layer = packed(block, sparsity, shape, spread=30)
    assert layer.nbytes <= share * shape[0] * shape[1]


@pytest.mark.parametrize("block", [(1, 4), (2, 4), (4, 4), (4, 1), (8, 1), (1, 1)])
@pytest.mark.parametrize("sparsity", [0.2, 0.4, 0.5, 0.6, 0.7, 0.75])
def test_a_pruned_layer_is_planned_to_keep_up_with_an_unpruned_one(block, sparsity):
    unpruned, pruned = (packed(block, each, (256, 768), spread=30) for each in (0, sparsity))
    for rows in (*range(1, 18), 33, 64):
        assert 0.95 * pruned.cost(rows) <= unpruned.cost(rows), rows
    assert pruned.nbytes < 2 * unpruned.nbytes


@pytest.mark.parametrize("block", [(2, 4), (4, 4)])
def test_tall_blocks_share_their_indices(block):
    assert {"grouped2", "grouped4"} & set(packed(block, 0.8, spread=30).packed.layout_names)


@pytest.mark.skipif(not ISA.saturates, reason="only paths that saturate have acc16 steps")
def test_small_weights_cost_less_than_large_ones():
    assert packed((1, 4), 0.5, spread=20).cost(64) < 0.9 * packed((1, 4), 0.5).cost(64)


def test_the_cost_of_a_narrow_layer_counts_its_float_stages():
    assert (
        packed((1, 4), 0.9, (2, 768)).cost(90_000)
        > 90_000 * 768 * dynamic_quantization.SECONDS_A_VALUE / 2
    )


def test_rows_are_covered_by_the_cheapest_kernels():
    kernel_options = [
        KernelOption(rows, None, None, None, cycles) for rows, cycles in [(1, 10), (16, 45)]
    ]
    chosen, cycles = planner.schedule(kernel_options, overhead=0)
    assert [kernel_options[chosen[rows]].rows for rows in (1, 4, 5, 17, MAX_TILE + 1)] == [
        1,
        1,
        16,
        16,
        16,
    ]
    assert [cycles[rows] for rows in (1, 4, 5, 17, 21)] == [10, 40, 45, 55, 90]


def test_the_overhead_of_a_tile_favours_fewer():
    kernel_options = [
        KernelOption(rows, None, None, None, cycles) for rows, cycles in [(1, 10), (16, 45)]
    ]
    assert planner.schedule(kernel_options, overhead=30)[0][1:3] == [0, 1]


def test_the_cost_grows_with_rows_and_weights_and_adds_up_over_a_chain():
    full, pruned = (packed((1, 4), sparsity, (1536, 1536)) for sparsity in (0, 0.9))
    costs = [pruned.cost(rows) for rows in range(300)]
    assert costs[0] == 0
    assert all(fewer < more for fewer, more in pairwise(costs))
    assert pruned.cost(6400) == pytest.approx(100 * pruned.cost(64), rel=0.2)
    assert full.cost(64) > 3 * pruned.cost(64)
    assert sparse8.Model([full, pruned]).cost(64) == pytest.approx(full.cost(64) + pruned.cost(64))


def test_a_misspelt_or_missing_field_of_a_record_is_an_error():
    fields = {"rows": 1, "prepare": 2, "multiply": 3, "finish": 4, "corrections": 5}
    with pytest.raises(TypeError, match="layout"):
        TileKernel.new(**fields)
    with pytest.raises(TypeError, match="layuot"):
        TileKernel.new(**fields, layout=np.zeros(1), layuot=np.zeros(1))


def test_single_weights_are_as_fast_under_the_default_block_as_under_their_own():
    weight = packed((1, 1), 0.9, (128, 512), spread=30).to_dense()
    default, own = (sparse8.SparseLinear.from_dense(weight, 1.0, block=b) for b in [(1, 4), (1, 1)])
    assert default.cost(128) <= 1.1 * own.cost(128)


@pytest.mark.parametrize("sparsity", [0, 0.5, 0.75])
def test_a_layer_on_sequences_keeps_one_layout_that_is_as_good_on_many_rows(sparsity):
    state = random_state(256, 768, (1, 4), sparsity, spread=40)
    alone = sparse8.SparseLinear(state)
    on_sequences = sparse8.SparseLinear(state, _usage=planner.Usage(on_sequences=True))
    assert len(on_sequences.packed.layout_names) == 1
    assert on_sequences.cost(MAX_TILE) <= 1.1 * alone.cost(MAX_TILE)
