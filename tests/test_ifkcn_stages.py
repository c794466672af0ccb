"""Each stage that the manual attributes to IFKCN runs it, and its result reaches the model.

The oracle is the paper's iteration, written directly. With ``m0=1`` it is k-means.
"""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hexsym import train
from hexsym.images.samples import cloth, texture
from hexsym.inspection.model import Inspector
from hexsym.learning import IFKCN

pytestmark = pytest.mark.filterwarnings("ignore:Too few")


def compute_distances(points, centres):
    return np.array([np.square(points - centre).sum(axis=1) for centre in centres])


def compute_rates(points, centres, exponent):
    distances = compute_distances(points, centres) + 1e-300
    ratios = distances.min(axis=0) / distances
    memberships = ratios ** (1 / (exponent - 1)) if exponent > 1 + 1e-9 else 1.0 * (ratios == 1)
    return (memberships / memberships.sum(axis=0)) ** exponent


def run_oracle(network, points, m0):
    # A point is an interval of zero width, which doubles all distances and changes no ratio.
    points, centres = np.float64(points), np.array(network.init, float)
    for step in range(1, network.n_iter_ + 1):
        rates = compute_rates(points, centres, m0 - step * (m0 - 1) / network.max_iter)
        totals = rates.sum(axis=1, keepdims=True)
        np.divide(rates @ points, totals, out=centres, where=totals > 0)
    return centres


def assert_fuzzy_fit(network, points):
    actual = network.prototypes_.lower
    fuzzy_error = np.linalg.norm(actual - run_oracle(network, points, m0=1.05))
    assert 100 * fuzzy_error < np.linalg.norm(actual - run_oracle(network, points, m0=1))


@pytest.fixture
def recorded_fits(monkeypatch):
    fits, fit_chunks = [], IFKCN.fit_chunks

    def record_fit(network, chunks):
        fits.append((network, np.concatenate(chunks)))
        return fit_chunks(network, chunks)

    monkeypatch.setattr(IFKCN, "fit_chunks", record_fit)
    return fits


def make_dataset(**counts):
    return {name: [texture(name, seed, 8) for seed in range(counts[name])] for name in counts}


def test_class_over_its_quota_gets_ifkcn_prototypes(recorded_fits):
    model = train(make_dataset(grass=300, gravel=300))
    prototypes = model.classifier.scorer.prototypes
    assert len(recorded_fits) >= 2
    for class_index, (network, points) in enumerate(recorded_fits[-2:]):
        assert_fuzzy_fit(network, points)
        rates = compute_rates(np.float64(points), network.prototypes_.lower, 1.05)
        expected = rates @ points / rates.sum(axis=1, keepdims=True)
        assert_allclose(prototypes.points[prototypes.classes == class_index], expected, atol=0.02)


def test_class_within_its_quota_keeps_every_row_without_ifkcn(recorded_fits):
    model = train(make_dataset(grass=40, gravel=40))
    assert not recorded_fits
    assert len(model.classifier.scorer.prototypes.points) == model.kept.row_counts.sum()


def test_paper_method_minimises_the_fuzzy_objective():
    dataset = make_dataset(brick=4, grass=4)
    model = train(dataset, method="paper")
    network = model.classifier.scorer.classifier.network_
    images = np.concatenate(list(dataset.values()))
    rows = np.float64(model.descriptor.rows(images)[:, :512])
    exponent = 2 - 1 / network.max_iter
    # The initial prototypes are two of the rows, so one pair must give the first cost.
    costs = [
        np.vdot(compute_rates(rows, pair, exponent), compute_distances(rows, pair))
        for pair in itertools.combinations(rows, 2)
    ]
    assert np.isclose(costs, network.costs_[0], rtol=1e-4, atol=0).any()


def test_memory_bank_holds_ifkcn_prototypes(recorded_fits):
    model = train({"good": [cloth(seed)[0][:96, :96] for seed in range(4)]})
    stored = [bank.prototypes for bank in Inspector.from_model(model).surface.memory_banks.values()]
    assert len(recorded_fits) >= len(stored)
    assert_fuzzy_fit(*recorded_fits[0])
    for prototypes in stored:
        fitted = [network.prototypes_.lower for network, _ in recorded_fits]
        fitted = np.vstack([part for part in fitted if part.shape[1] == prototypes.shape[1]])
        is_fitted = compute_distances(prototypes, fitted).min(axis=0) < 1e-3
        assert is_fitted.mean() > 0.5
