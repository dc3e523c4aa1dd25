from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_array

from tests.support.models import NOW, make_model, make_view_dataset
from warmstart.offline.training.blend.merging import merge_tables
from warmstart.offline.training.collaborative import ridge
from warmstart.offline.training.collaborative.diffusion import Diffusion, split_into_groups
from warmstart.offline.training.collaborative.factors import normalise_degrees, train_factors
from warmstart.offline.training.collaborative.neighbours import (
    Sequences,
    build_cooccurrence_table,
    build_later_items_table,
    fit_ease,
)
from warmstart.offline.training.collaborative.products import multiply_pruned, to_csr_array, to_sparse_rows
from warmstart.offline.training.progress import Progress
from warmstart.schemas.events import Item
from warmstart.schemas.times import DAY_MS

ONE_DOMAIN = np.zeros(30, np.int16)
ALL_ROWS = np.ones(30, bool)


@pytest.fixture
def matrix():
    return csr_array((np.random.default_rng(0).random((80, 30)) < 0.2).astype(np.float32))


def to_dense(table):
    return to_csr_array(table).toarray()


def test_pruned_product_keeps_largest_entries_per_domain_in_descending_order():
    right = to_sparse_rows(csr_array(np.tile(np.float32([1, 2, 4, 8, 16, 32]), (6, 1))))
    left = to_sparse_rows(csr_array(2 * np.eye(6)))
    domain = np.array([0, 0, 0, 0, 1, 1], np.int16)
    result = multiply_pruned(left, right, np.float32([1, 3, 1, 1, 1, 1]), domain, 2, keep_diagonal=False)
    row_slice = slice(*result.indptr[3:5])
    assert (result.keys[row_slice].tolist(), result.weights[row_slice].tolist()) == ([5, 4, 1, 2], [64, 32, 12, 8])


def test_cooccurrence_table_matches_dense_formula(matrix):
    rated = matrix.toarray()
    degrees = rated.sum(axis=0) + 3
    expected = (rated.T * np.maximum(rated.sum(axis=1), 1) ** -0.8) @ rated / degrees[:, None] / degrees**0.3
    np.testing.assert_allclose(
        to_dense(build_cooccurrence_table(matrix, ALL_ROWS, ONE_DOMAIN, 30, (0.8, 1))),
        expected * (1 - np.eye(30)),
        rtol=1e-4,
    )


def test_later_items_outweigh_earlier_items_within_one_user():
    matrix = csr_array((np.ones(4, np.float32), [7, 3, 5, 9], [0, 3, 4]), (2, 30))
    row = to_dense(build_later_items_table(Sequences(matrix, np.arange(5)), ALL_ROWS, ONE_DOMAIN, 30))[3]
    assert np.flatnonzero(row).tolist() == [5, 7]
    assert row[5] / row[7] == pytest.approx(0.9 / 0.1)


def test_basket_links_equally_to_all_of_the_next_basket_and_not_to_itself():
    items = [Item(str(row), "a") for row in range(30)]
    baskets = {NOW - 2 * DAY_MS: range(4), NOW - DAY_MS: range(4, 24)}
    views = [(user, time, row) for user in range(3) for time, rows in baskets.items() for row in rows]
    successors = to_dense(make_model(make_view_dataset(items, views)).successors)
    assert not successors[:4, :4].any()
    assert not successors[4:, 4:].any()
    np.testing.assert_allclose(successors[:4, 4:24], successors[0, 4])
    assert successors[0, 4] > 0


def test_events_of_one_order_are_a_basket_even_at_different_times():
    items = [Item(str(row), "a") for row in range(8)]
    views = [(user, NOW - 100 * DAY_MS + row * 1000, row) for user in range(3) for row in range(8)]
    dataset = make_view_dataset(items, views)
    orders = np.tile(np.uint64([7, 7, 7, 9, 9, 9, 0, 0]), 3)
    successors = to_dense(make_model(replace(dataset, events=dataset.events._replace(orders=orders))).successors)
    assert not successors[:3, :3].any()
    assert not successors[3:6, 3:6].any()
    assert successors[6, 7] > successors[7, 6] > 0


def test_ease_is_each_items_ridge_regression_on_the_others():
    rated = np.random.default_rng(0).permuted(np.tile(np.arange(30) < 6, (80, 1)), axis=1).astype(np.float32)
    others = rated[:, 1:]
    expected = np.linalg.solve(others.T @ others + 200 * np.eye(29), others.T @ rated[:, 0])
    np.testing.assert_allclose(to_dense(fit_ease(csr_array(rated), 30))[1:, 0], np.maximum(expected, 0), atol=1e-5)


def test_local_ridge_in_overlapping_blocks_matches_the_dense_formula(matrix, monkeypatch):
    monkeypatch.setattr(ridge, "_GROUP_SIZE", 8)
    graph = normalise_degrees(matrix, 0.35, 1).toarray()
    gram = graph.T @ graph
    degrees = matrix.sum(axis=0)
    expected = np.linalg.solve(gram + 10 * gram.diagonal().mean() * np.eye(30), gram)
    expected *= np.outer(degrees**-0.3, degrees**0.33) * (1 - np.eye(30))
    table = ridge.fit_local_ridge(matrix, train_factors(matrix, 0).vectors, 30)
    np.testing.assert_allclose(to_dense(table), np.maximum(expected, 0), atol=1e-6)


def test_on_small_data_diffusion_is_the_exact_walk(matrix):
    graph = normalise_degrees(matrix, 0.4, 0).toarray()
    expected = np.linalg.matrix_power(graph.T @ graph, 4) * matrix.sum(axis=0) ** 0.25
    diffusion = Diffusion(
        matrix, train_factors(matrix, 0).vectors, np.arange(30, dtype=np.int16) % 2, [4], 30, Progress()
    )
    np.testing.assert_allclose(
        to_dense(diffusion.walk_from_own_group(4, ALL_ROWS)), expected / expected.sum(1, keepdims=True), rtol=1e-4
    )


def test_items_with_the_same_users_share_a_group():
    item_clusters = np.arange(40) % 2
    rated = (np.arange(200)[:, None] % 2 == item_clusters) & (np.random.default_rng(0).random((200, 40)) < 0.6)
    groups = split_into_groups(train_factors(csr_array(rated.astype(np.float32)), 0).vectors, np.arange(40), 10)
    assert sorted(item_clusters[group].tolist() for group in groups) == [[n] * 10 for n in (0, 0, 1, 1)]


def test_merge_sums_weighted_tables_and_interleaves_domains():
    first, second = np.zeros((2, 5, 5))
    first[0] = [0, 8, 4, 1, 0]
    second[0] = [0, 0, 3, 0, 1]
    tables = {"first": to_sparse_rows(csr_array(first)), "second": to_sparse_rows(csr_array(second))}
    item_multipliers = np.float32([[1, 1, 1, 1, 0.5], [1, 1, 1, 1, 9]])
    result = merge_tables(tables, {"first": [1, 1], "second": [3, 2]}, item_multipliers, np.int16([0, 0, 0, 1, 1]), 9)
    assert (result.keys.tolist(), result.weights.tolist()) == ([2, 4, 1, 3], [10, 1.5, 8, 1])
