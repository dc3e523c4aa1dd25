import numpy as np
import pytest
from scipy.optimize import approx_fprime

from warmstart.offline.training.blend.weights import Features, Weights, compute_softmax_loss, fit_weights


def make_synthetic_features(group_count=1500, group_size=20):
    """Return features whose labels have odds proportional to the first table's links squared. The rest is noise."""
    rng = np.random.default_rng(0)
    candidate_count = group_count * group_size
    links = rng.exponential(size=(2, 2, candidate_count))
    odds = links[:, 0].sum(axis=0).reshape(group_count, group_size) ** 2
    labels = np.eye(group_size)[(np.log(odds) + rng.gumbel(size=odds.shape)).argmax(axis=1)].ravel()
    repeat_indices = np.arange(0, candidate_count, 7)
    columns = {
        "sampling_weights": np.ones(candidate_count),
        "labels": labels,
        "regimes": np.repeat(np.arange(group_count) % 2 == np.arange(2)[:, None], group_size, axis=1),
        "links": links,
        "counts": rng.normal(size=(1, candidate_count)),
        "live": rng.exponential(size=(2, candidate_count)),
        "repeats": np.vstack([np.ones(len(repeat_indices)), rng.random((7, len(repeat_indices)))]),
        "prior": np.ones(candidate_count),
        "surges": rng.exponential(0.02, size=(5, candidate_count)),
        "imputed_shares": rng.exponential(0.02, size=(5, candidate_count)),
        "uncertainties": rng.exponential(0.2, size=(5, candidate_count)),
        "is_single_user": rng.random(candidate_count) < 0.3,
        "log_terms": rng.normal(size=(3, candidate_count)),
        "log_quality": np.zeros(candidate_count),
        "cosines": rng.normal(size=(1, candidate_count)),
    }
    arrays = {name: column.astype(np.float32) for name, column in columns.items()}
    return Features(starts=np.arange(0, candidate_count, group_size), repeat_indices=repeat_indices, **arrays)


def test_analytic_gradient_matches_finite_differences():
    features = make_synthetic_features(group_count=10)
    initial_weights = Weights.initial(2, 2, 1, 1)
    initial_weights = initial_weights._replace(single_user_damping=np.array([-0.5]), half_lives=np.full(5, 2.0))
    numeric = approx_fprime(
        initial_weights.flatten(),
        lambda vector: compute_softmax_loss(initial_weights.unflatten(vector), features)[0],
        1e-3,
    )
    np.testing.assert_allclose(compute_softmax_loss(initial_weights, features)[1].flatten(), numeric, atol=0.03)


def test_fit_weights_recovers_the_signal_and_ignores_noise():
    _, fitted = fit_weights(Weights.initial(2, 2, 1, 1), make_synthetic_features(), max_iterations=100)
    assert (fitted.tables[:, 1] < 0.05 * fitted.tables[:, 0]).all()
    assert fitted.inverse_temperature == pytest.approx([2, 2], abs=0.4)
    assert np.abs([*fitted.counts.ravel(), *fitted.vectors.ravel(), *fitted.exponents]).max() < 0.1
