"""Each stage of the retrieval paper that the manual claims must affect ``index`` and ``query``."""

import copy

import numpy as np
import pytest

from hexsym import query, update_index
from hexsym.hexagonal import GaborBank, hexagonal_lattice
from hexsym.hexagonal.colour import lab
from hexsym.hexagonal.gabor_bands import band_filters
from hexsym.images.samples import PHOTO_THEMES, photo
from hexsym.learning import ECM
from hexsym.learning.distances import normalise_rows
from hexsym.retrieval import Ranking, Searcher, describe_query, open_view
from hexsym.retrieval.descriptors import records
from hexsym.retrieval.index import training
from hexsym.retrieval.index.inverted_file import InvertedFile
from hexsym_index import CodeIndex

PHOTOS = {f"/{theme}/{n}": photo(theme, n)[::2, ::2] for theme in PHOTO_THEMES for n in range(8)}
NEW_PHOTO = photo("city", 99)[::2, ::2]


def make_grating(degrees, seed):
    """Return a noisy RGB grating of 144 x 144 pixels, a size that the index does not resample."""
    rng, (y, x), angle = np.random.default_rng(seed), np.indices((144, 144)), np.radians(degrees)
    wave = np.cos(2 * np.pi * (0.13 * (x * np.cos(angle) - y * np.sin(angle)) + rng.random()))
    return np.uint8(128 + 20 * wave + rng.normal(0, 3, wave.shape))[..., None].repeat(3, axis=2)


def read_all_signatures(view):
    dtype = records.make_signature_dtype(view.state.parts)
    return records.read_signatures(view.signatures(view.ids()), dtype)


@pytest.fixture(scope="module")
def grating_index(tmp_path_factory):
    index = tmp_path_factory.mktemp("gratings")
    images = {f"/{angle}/{n}": make_grating(angle, n) for angle in (0, 45, 90) for n in range(4)}
    update_index(images, index)
    return index


@pytest.fixture(scope="module")
def photo_index(tmp_path_factory):
    """An index with an inverted file, as if it had over 4,000 images."""
    index = tmp_path_factory.mktemp("photos")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "MAX_EXHAUSTIVE_IMAGES", 10)
        update_index(PHOTOS, index)
    return index


def test_index_stores_gabor_energies_of_hexagonal_lattice(grating_index):
    image = make_grating(45, 0)
    lattice = hexagonal_lattice(144, 144, 1, sharp=True)
    lightness = lattice.sample(lab(np.moveaxis(image, 2, 0)[:, None])[0])
    filters = band_filters(GaborBank(records.FREQUENCIES, 8), lattice, cutoff=0.08)
    energy = filters.moments(lightness, (16, 16)).mean.reshape(16, 16, 40)
    expected = np.rint(15 * np.log1p(energy / 0.002) / np.log1p(0.08 / 0.002)).clip(0, 15)
    with open_view(grating_index) as view:
        description = records.read_description(view.description(view.find(image)))
    assert description["neighbours"] == 6
    assert np.mean(records.unpack_nibbles(description["cells"]["energy"]) == expected) > 0.999


@pytest.mark.parametrize(
    ("method", "field", "energy_fields"),
    [("default", "cells", ["energy"]), ("paper", "regions", ["shape", "texture"])],
)
def test_query_ranks_by_gabor_energies(grating_index, method, field, energy_fields):
    """Replacing only the Gabor energies moves a query towards the grating that they came from."""
    original, donor = (describe_query(make_grating(degrees, 9)) for degrees in (0, 90))
    record = records.read_description(original.description).copy()
    for name in energy_fields:
        record[field][name] = records.read_description(donor.description)[field][name]
    hybrid = copy.replace(original, description=record.tobytes())
    ranking = Ranking(method=method, categories=False)
    with open_view(grating_index) as view:
        results = [
            Searcher(view).search(item, k=12, ranking=ranking) for item in (original, hybrid)
        ]
    before, after = ({match.path: match.score for match in result.results} for result in results)
    for n in range(4):
        assert after[f"/90/{n}"] > before[f"/90/{n}"]
        assert after[f"/0/{n}"] < before[f"/0/{n}"]
        assert after[f"/90/{n}"] > after[f"/45/{n}"]


def test_index_stores_pignistic_probabilities_of_ecm(photo_index):
    with open_view(photo_index) as view:
        ids, signatures = view.ids(), read_all_signatures(view)
        vectors = view.generation.embedding.transform(list(map(view.records, ids)))["overall"]
        training_order = np.argsort([view.image(id).digest for id in ids])
    points = normalise_rows(vectors[:, :24])
    ecm = ECM(n_clusters=3, alpha=2, beta=1.3, max_set_size=2, n_init=1, max_iter=15, tol=1e-3)
    probabilities = ecm.fit(points[training_order]).predict_proba(points)
    assert np.array_equal(signatures["group"], probabilities.argmax(axis=1))
    assert signatures["group_probability"] == pytest.approx(255 * probabilities.max(axis=1), abs=1)


def test_ecm_groups_partition_inverted_file(photo_index):
    with open_view(photo_index) as view:
        inverted_file, groups = (
            InvertedFile(view.txn, view.state),
            read_all_signatures(view)["group"],
        )
        list_groups = inverted_file.read_centroids("overall")["category"]
        assert set(list_groups) == {0, 1, 2}
        for list_number, group in enumerate(list_groups):
            for entries in inverted_file.read_list("overall", list_number):
                assert (groups[entries["id"]] == group).all()


def test_default_method_boosts_only_ecm_group_of_query(photo_index):
    boosted = query(NEW_PHOTO, photo_index, k=40)
    baseline = query(NEW_PHOTO, photo_index, k=40, ranking=Ranking(categories=False))
    baseline_scores = {match.id: match.score for match in baseline.results}
    raised = [match for match in boosted.results if match.score > baseline_scores[match.id] + 1e-6]
    assert {match.category for match in raised} == {boosted.category}


def test_paper_method_ranks_ecm_group_of_query_first(photo_index):
    result = query(NEW_PHOTO, photo_index, k=40, ranking=Ranking(method="paper"))
    is_in_group = [match.category == result.category for match in result.results]
    assert 0 < sum(is_in_group) < 40
    assert [match.score > 0.5 for match in result.results] == is_in_group


def test_index_inserts_every_code_in_multi_index_hash(photo_index):
    with open_view(photo_index) as view:
        assert view.region_codes.tables == 4
        for id, signature in zip(view.ids(), read_all_signatures(view), strict=True):
            for code in records.collect_hash_codes(signature[None])[0]:
                assert id in view.region_codes.probe(code[None], radius=0).owners


def test_hash_retrieves_near_duplicate_missing_from_lists(photo_index, monkeypatch):
    original, read_list = PHOTOS["/desert/3"], InvertedFile.read_list
    with open_view(photo_index) as view:
        id = view.find(original)

        def read_list_without_original(*arguments):
            return (entries[entries["id"] != id] for entries in read_list(*arguments))

        monkeypatch.setattr(InvertedFile, "read_list", read_list_without_original)
        assert Searcher(view, candidates=6).search(original ^ 1, k=1).results[0].id == id


def test_paper_method_takes_candidates_from_hash(photo_index, monkeypatch):
    probe = CodeIndex.probe
    with open_view(photo_index) as view:
        searcher, ranking = Searcher(view, candidates=12), Ranking(method="paper")
        best_id = searcher.search(NEW_PHOTO, k=1, ranking=ranking).results[0].id

        def probe_without_best(*arguments, **options):
            matches = probe(*arguments, **options)
            matches.owners[matches.owners == best_id] = (best_id + 20) % 40
            return matches

        monkeypatch.setattr(CodeIndex, "probe", probe_without_best)
        assert searcher.search(NEW_PHOTO, k=1, ranking=ranking).results[0].id != best_id


@pytest.mark.parametrize("method", ["default", "paper"])
def test_small_or_exhaustive_search_skips_hash(grating_index, photo_index, monkeypatch, method):
    monkeypatch.setattr("hexsym.retrieval.View.region_codes", None)
    for index, exhaustive in (grating_index, False), (photo_index, True):
        with open_view(index) as view:
            options = {"k": 1, "ranking": Ranking(method=method), "exhaustive": exhaustive}
            assert Searcher(view, candidates=3).search(NEW_PHOTO, **options).results
