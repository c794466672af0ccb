import numpy as np
import pytest

from hexsym.retrieval.descriptors.records import NO_CATEGORY, make_signature_dtype
from hexsym.retrieval.index import layout, training
from hexsym.retrieval.index.integrity import check_index
from hexsym.retrieval.index.inverted_file import InvertedFile
from hexsym.retrieval.index.merge import merge_indexes
from hexsym.retrieval.index.update import remove_images
from hexsym.retrieval.index.view import View, open_view
from hexsym.retrieval.search.searcher import Searcher
from hexsym.runtime.errors import DamagedError
from hexsym_index import Store


@pytest.fixture(autouse=True)
def low_exhaustive_limit(monkeypatch):
    monkeypatch.setattr(training, "MAX_EXHAUSTIVE_IMAGES", 20)


def read_build_numbers(index):
    """Return the model and inverted file numbers, and assert that no inactive table remains."""
    with open_view(index) as view:
        tables = [name for name in view.txn.table_names() if name.startswith("lists")]
        assert tables == [layout.get_inverted_file_table(view.state.inverted_file_number)] * bool(
            view.state.inverted_file_number
        )
        return view.state.model_number, view.state.inverted_file_number


def search_top_paths(index, query, **options):
    with open_view(index) as view:
        results = Searcher(view, candidates=6).search(query, k=2, **options).results
    return [match.path for match in results]


def test_lists_track_insertions_and_deletions_between_builds(collection):
    files = collection.save_photos(40)
    collection.update_index()
    before, deleted_bytes = read_build_numbers(collection.index), files[7].read_bytes()
    files[7].unlink()
    new_path = collection.save_photo("new.png", 41)
    collection.update_index()
    assert read_build_numbers(collection.index) == before
    assert str(files[7]) not in search_top_paths(collection.index, deleted_bytes)
    for query in deleted_bytes, new_path, collection.scenes[1][:64, 8:72]:
        assert search_top_paths(collection.index, query) == search_top_paths(
            collection.index, query, exhaustive=True
        )


def test_inverted_file_exists_only_above_size_limit(collection, monkeypatch):
    files = collection.save_photos(24)
    with monkeypatch.context() as patch:
        patch.setattr(training, "MAX_EXHAUSTIVE_IMAGES", 100)
        collection.update_index()
    model_number, lists = read_build_numbers(collection.index)
    assert collection.update_index() == {"unchanged": 24}
    assert (lists, read_build_numbers(collection.index)) == (0, (model_number, 1))
    merge_indexes(collection.index, merged := collection.index.with_name("merged"))
    check_index(merged)
    assert read_build_numbers(merged)[1] == 1
    remove_images(files[:4], collection.index)
    assert read_build_numbers(collection.index)[1] == 0


def test_remove_erases_list_entry(collection):
    files = collection.save_photos(30)
    collection.update_index()
    with open_view(collection.index) as view:
        vector = view.signatures([view.find(files[3])])[0][:192]
    remove_images(files[3], collection.index)
    check_index(collection.index)
    assert read_build_numbers(collection.index)[1] == 2
    assert vector not in b"".join(path.read_bytes() for path in collection.index.iterdir())


def test_check_detects_inconsistent_lists(collection):
    collection.save_photos(24)
    collection.update_index()
    with Store(collection.index, writable=True) as store:
        store.write(lambda txn: InvertedFile(txn, View(txn, collection.index).state).delete([5]))
    with pytest.raises(DamagedError, match="lists"):
        check_index(collection.index)


def test_each_entry_is_in_nearest_list_of_its_group(tmp_path):
    state, rng = (
        layout.IndexState(parts=[["overall", 192, 1]], inverted_file_number=1),
        np.random.default_rng(0),
    )
    signatures = np.zeros(900, make_signature_dtype(state.parts))
    signatures["overall"] = rng.integers(-127, 128, (900, 192))
    signatures["category"], signatures["group"] = NO_CATEGORY, np.arange(900) % 2
    signatures["group"][800::7] = 5  # A group that is absent from the sample.

    def build_lists(txn):
        lists = InvertedFile(txn, state)
        entries = lists.make_entries(range(900), signatures)
        lists.fit(entries[:200], 6)
        for chunk in np.array_split(entries, 7):
            lists.insert(chunk)
        centroids = lists.read_centroids("overall")
        chunks = (
            (n, chunk) for n in range(len(centroids)) for chunk in lists.read_list("overall", n)
        )
        return centroids, sorted((id, n) for n, chunk in chunks for id in chunk["id"].tolist())

    with Store(tmp_path, create=True) as store:
        centroids, assignments = store.write(build_lists)
    vectors = centroids["overall"] / np.linalg.norm(centroids["overall"], axis=1, keepdims=True)
    similarities = signatures["overall"] @ vectors.T
    similarities[signatures["group"][:, None] != centroids["category"]] = -np.inf
    assert assignments == list(enumerate(similarities.argmax(axis=1).tolist()))
