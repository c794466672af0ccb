import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hexsym.learning.distances import normalise_rows
from hexsym.retrieval.descriptors.records import NO_CATEGORY, Regions, make_signature_dtype
from hexsym.retrieval.search.rankers import (
    Ranking,
    apply_rocchio_feedback,
    compute_diffusion_scores,
    score_chunks,
    select_top_indices,
)
from hexsym.retrieval.search.region_matching import (
    compute_image_distances,
    compute_region_distances,
    match_regions,
)
from hexsym.runtime.errors import BadInputError

seeds = st.integers(0, 2**32 - 1)

SIGNATURE_DTYPE = make_signature_dtype([("overall", 192, 6), ("colour", 32, 2), ("shape", 64, 2)])


def score_signatures(query, signatures, ranking=None, **feedback):
    return score_chunks((ranking or Ranking()).ranker(query, **feedback), [signatures])


def make_signatures(vectors, seed=0):
    """Return signatures with these "overall" ``vectors`` and random other fields."""
    rng = np.random.default_rng(seed)
    signatures = np.frombuffer(
        bytearray(rng.bytes(len(vectors) * SIGNATURE_DTYPE.itemsize)), SIGNATURE_DTYPE
    )
    signatures["overall"] = 0
    signatures["overall"][:, : vectors.shape[1]] = np.rint(127 * normalise_rows(vectors))
    signatures["regions"]["area"][:, 0] |= 1
    signatures["regions"]["area"][::2, 5:] = 0
    signatures["group"], signatures["category"] = 0, NO_CATEGORY
    return signatures


def make_random_signatures(count, seed):
    return make_signatures(np.random.default_rng(seed).normal(size=(count, 30)), seed)


def test_region_matching_matches_hand_computed_example():
    distances = np.array([[[1.0, 2.0], [2.0, 5.0]]])
    flow = match_regions(np.array([0.5, 0.5]), np.array([[0.25, 0.75]]), distances)
    assert flow[0].tolist() == [[0.25, 0.25], [0, 0.5]]


@given(seeds, st.floats(0, 1))
def test_region_matching_matches_loop_oracle(seed, colour):
    records = make_random_signatures(2, seed)["regions"]
    one, other = map(Regions.from_records, records)
    pairs = []
    for i, j in np.ndindex(8, 8):
        shape = np.sqrt(np.mean((one.shape[i] - other.shape[j]) ** 2))
        texture = np.sqrt(np.mean((one.texture[i] - other.texture[j]) ** 2))
        structure_distance = np.mean([shape, texture, abs(one.area[i] - other.area[j])])
        colour_distance = np.linalg.norm(one.colour[i] - other.colour[j]) / 2
        pairs.append((colour * colour_distance + (1 - colour) * structure_distance, i, j))
    query_remaining, other_remaining, total = one.area.copy(), other.area.copy(), 0
    for distance, i, j in sorted(pairs):
        amount = min(query_remaining[i], other_remaining[j])
        query_remaining[i], other_remaining[j], total = (
            query_remaining[i] - amount,
            other_remaining[j] - amount,
            total + amount * distance,
        )
    assert compute_image_distances(one, Regions.from_records(records), colour) == pytest.approx(
        [0, total], abs=1e-3
    )


@given(seeds)
def test_region_matching_conserves_area_and_is_symmetric(seed):
    records = make_random_signatures(4, seed)["regions"]
    query, others = Regions.from_records(records[0]), Regions.from_records(records)
    flow = match_regions(query.area, others.area, compute_region_distances(query, others, 0.5))
    assert flow.sum(axis=1) == pytest.approx(others.area, abs=1e-5)
    assert flow.sum(axis=2) == pytest.approx(np.tile(query.area, (4, 1)), abs=1e-5)
    table = np.array(
        [compute_image_distances(Regions.from_records(record), others, 0.5) for record in records]
    )
    assert table == pytest.approx(table.T, abs=1e-4)


def test_rocchio_uses_documented_weights():
    moved = apply_rocchio_feedback(
        np.array([1.0, 0, 0]), np.array([[0, 1.0, 0]]), np.array([[0, 0, 1.0]])
    )
    assert moved / moved[0] == pytest.approx([1, 0.75, -0.15])


@given(seeds, st.integers(1, 40), st.sampled_from([0, 0.3, 0.5, 1]), st.booleans())
def test_only_identical_image_scores_one(seed, count, colour, paper):
    signatures = make_random_signatures(count, seed)
    ranking = Ranking(colour=colour, method="paper" if paper else "default")
    scores = score_signatures(signatures[0], signatures, ranking)
    assert scores[0] == pytest.approx(1)
    assert ((scores[1:] >= 0) & (scores[1:] < 1)).all()


@given(seeds)
def test_scores_are_order_invariant_and_reranking_lowers_none(seed):
    signatures = make_random_signatures(50, seed)
    scores = score_signatures(signatures[0], signatures)
    assert score_signatures(signatures[0], signatures[::-1])[::-1] == pytest.approx(
        scores, abs=1e-4
    )
    assert (
        scores >= score_signatures(signatures[0], signatures, Ranking(diffusion=False)) - 1e-6
    ).all()


def test_diffusion_matches_matrix_formula():
    nodes = normalise_rows(np.random.default_rng(0).normal(size=(120, 6)))
    similarities = nodes @ nodes.T
    memberships = ((similarities - np.sort(similarities)[:, [-11]]) / 0.1 + 0.5).clip(0, 1)
    affinity = (
        similarities.clip(0) ** 3
        * (memberships * memberships.T + 0.1 * (memberships + memberships.T))
        * (1 - np.eye(120))
    )
    step = 0.95 * affinity / np.sqrt(np.outer(affinity.sum(axis=0), affinity.sum(axis=0)))
    step[1], step[:, 1] = 0, 0
    powers = [np.linalg.matrix_power(step, n) for n in range(16)]
    expected = ((powers[15] + 0.05 * sum(powers[:15])) @ affinity[0])[2:]
    expected /= np.sort(expected)[-20:].mean()
    assert compute_diffusion_scores(nodes[:1], nodes[1:2], nodes[2:]) == pytest.approx(
        expected, abs=1e-3
    )


def test_diffusion_ranks_chain_above_nearer_distractors():
    rng = np.random.default_rng(0)
    angles = np.linspace(0, 1.3, 25)
    chain = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1)
    distractors = rng.normal([0.6, 0, 0.8], 0.03, (100, 3))
    signatures = make_signatures(np.vstack([chain, distractors]))
    baseline = score_signatures(signatures[0], signatures, Ranking(diffusion=False))
    assert select_top_indices(baseline, 25).max() >= 25
    assert select_top_indices(score_signatures(signatures[0], signatures), 25).max() == 24


def test_isolated_match_outranks_dense_cluster():
    rng = np.random.default_rng(0)
    distractors = rng.normal(size=(400, 100)) + 10 * np.eye(100)[0]
    match = distractors[0] - 8 * np.eye(100)[0] + rng.normal(size=100)
    signatures = make_signatures(np.vstack([distractors, match]))
    assert select_top_indices(score_signatures(signatures[0], signatures), 2).tolist() == [0, 400]


@pytest.mark.parametrize("method", ["default", "paper"])
def test_feedback_raises_liked_and_lowers_unliked(method):
    signatures = make_random_signatures(60, 0)
    signatures[[11, 21]] = signatures[[10, 20]]
    signatures["overall"][[11, 21], 40] = 20
    ranking = Ranking(method=method, diffusion=False)

    def compute_margin(liked, unliked):
        feedback = {"liked": signatures[[liked]], "unliked": signatures[[unliked]]}
        scores = score_signatures(signatures[0], signatures, ranking, **feedback)
        return scores[11] - scores[21]

    assert compute_margin(10, 20) > 0 > compute_margin(20, 10)


def test_paper_method_ranks_category_first():
    signatures = make_random_signatures(30, 0)
    signatures["category"] = np.arange(30) % 3
    order = select_top_indices(
        score_signatures(signatures[1], signatures, Ranking(method="paper")), 10
    )
    assert (order % 3 == 1).all()


@pytest.mark.parametrize("options", [{"method": "best"}, {"colour": 1.1}, {"colour": np.nan}])
def test_invalid_ranking_options_are_rejected(options):
    with pytest.raises(BadInputError):
        Ranking(**options)
