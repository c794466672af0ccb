import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from hexsym_index import CodeIndex, DamagedError, Store, segments
from hexsym_index import search as buckets


def convert_to_tuples(matches):
    columns = matches.rows, matches.distances, matches.owners, matches.payloads, matches.codes
    return list(zip(*(column.tolist() for column in columns), strict=True))


def search_by_linear_scan(postings, queries, *, radius=64, k=None):
    matches = []
    for row, query in enumerate(queries):
        candidates = [(row, (query ^ c).bit_count(), o, p, c) for c, o, p in postings]
        matches += sorted(match for match in candidates if match[1] <= radius)[:k]
    return matches


def have_common_bucket(a, b, tables, bits):
    difference = f"{a ^ b:064b}"
    return any("1" not in difference[64 * table // tables :][:bits] for table in range(tables))


def patch_small_limits(patch):
    """Make a few dozen codes fill several segments, windows and merge steps."""
    patch.setattr(segments, "BLOCK_POSTINGS", 3)
    patch.setattr(buckets, "BLOCK_POSTINGS", 3)
    patch.setattr(buckets, "WINDOW_BLOCKS", 2)
    patch.setattr(segments, "MERGE_RATIO", 2)
    patch.setattr(segments, "MERGE_STEP_BLOCKS", 2)
    patch.setattr(buckets, "MAX_PENDING_HITS", 4)


def flip_bits(code, bits):
    return code ^ sum(1 << bit for bit in bits)


clustered_codes = st.builds(
    flip_bits,
    st.sampled_from([0, 2**64 - 1, 0x0123456789ABCDEF]),
    st.sets(st.integers(0, 63), max_size=6),
)
codes = clustered_codes | st.integers(0, 2**64 - 1)
owners = st.integers(0, 6) | st.sampled_from([1024, 2**32 - 1])
queries = st.lists(codes, max_size=4)


class AgainstLinearScan(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patch = pytest.MonkeyPatch()
        patch_small_limits(self.patch)
        self.directory = tempfile.mkdtemp()
        self.store = Store(self.directory, create=True)
        self.postings = []

    def teardown(self):
        self.store.close()
        self.patch.undo()
        shutil.rmtree(self.directory)

    def apply_write(self, method, *args):
        self.store.write(lambda txn: method(CodeIndex(txn, "codes", tables=self.tables), *args))

    def run_query(self, method, *args, **options):
        with self.store.read() as txn:
            return convert_to_tuples(
                method(CodeIndex(txn, "codes", tables=self.tables), *args, **options)
            )

    @initialize(tables=st.integers(1, 5), cost=st.sampled_from([0.0, 0.05, 100.0]))
    def choose_parameters(self, tables, cost):
        self.tables = tables
        for name in ("BUCKET_COST", "CANDIDATE_COST", "BLOCK_COST", "STEP_COST"):
            self.patch.setattr(buckets, name, cost)

    @rule(new=st.lists(st.tuples(codes, owners, st.integers(0, 2**32 - 1)), min_size=1), n=owners)
    def insert(self, new, n):
        new = new * (1 + n % 3)
        self.apply_write(CodeIndex.insert, *zip(*new, strict=True))
        self.postings += new

    @rule(deleted_owners=st.lists(owners, max_size=2))
    def delete(self, deleted_owners):
        self.apply_write(CodeIndex.delete, deleted_owners)
        self.postings = [posting for posting in self.postings if posting[1] not in deleted_owners]

    @rule(compact=st.booleans())
    def reopen(self, compact):
        if compact:
            self.store.compact()
        self.store.close()
        self.store = Store(self.directory, writable=True)
        self.store.verify()

    @rule(queries=queries, k=st.integers(1, 12), radius=st.integers(0, 12), bits=st.integers(1, 12))
    def search(self, queries, k, radius, bits):
        assert self.run_query(CodeIndex.nearest, queries, k) == search_by_linear_scan(
            self.postings, queries, k=k
        )
        near = search_by_linear_scan(self.postings, queries, radius=radius)
        assert self.run_query(CodeIndex.within, queries, radius) == near
        assert self.run_query(CodeIndex.probe, queries, bits=bits, radius=radius, limit=10_000) == [
            match
            for match in near
            if have_common_bucket(queries[match[0]], match[4], self.tables, bits)
        ]

    @invariant()
    def check_postings(self):
        with self.store.read() as txn:
            index = CodeIndex(txn, "codes")
            stored = [
                posting
                for batch in index.postings()
                for posting in zip(*(v.tolist() for v in vars(batch).values()), strict=True)
            ]
            assert len(index) == len(self.postings)
        assert sorted(stored) == sorted(self.postings)


TestAgainstLinearScan = AgainstLinearScan.TestCase
TestAgainstLinearScan.settings = settings(max_examples=20, stateful_step_count=25)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store", create=True) as store:
        yield store


def make_random_codes(count, seed=0):
    return np.random.default_rng(seed).integers(2**64, size=count, dtype=np.uint64)


def insert_codes(store, codes, owners, tables=1):
    store.write(lambda txn: CodeIndex(txn, "codes", tables=tables).insert(codes, owners))


def read_segments(store):
    with store.read() as txn:
        return segments.Storage(txn, "codes", 1).load_segments(0)


def test_nearest_is_exact_by_hashing_and_by_scanning(store, monkeypatch):
    rng = np.random.default_rng(1)
    noise = (
        make_random_codes(120_000, 2)
        & make_random_codes(120_000, 3)
        & make_random_codes(120_000, 4)
    )
    codes = rng.choice(make_random_codes(50), 120_000) ^ noise
    for part in np.split(np.arange(len(codes)), [100_000, 119_000]):
        insert_codes(store, codes[part], part, tables=4)
    queries = np.concatenate([codes[:40] ^ np.uint64(5), make_random_codes(3, 5)])
    distances = np.bitwise_count(queries[:, None] ^ codes)
    expected = np.argsort(distances, axis=1, kind="stable")[:, :10]
    monkeypatch.setattr(buckets, "BLOCK_COST", 0)
    for cost in (0, 10**12):
        monkeypatch.setattr(buckets, "STEP_COST", cost)
        with store.read() as txn:
            actual = CodeIndex(txn, "codes").nearest(queries, 10)
        assert np.array_equal(actual.owners.reshape(-1, 10), expected)


def test_probe_limit_reads_codes_adjacent_to_query(store):
    insert_codes(store, np.arange(20_000), np.arange(20_000))
    with store.read() as txn:
        actual = CodeIndex(txn, "codes").probe([0, 4090, 19_999, 2**63], bits=16, limit=4)
    assert sorted(zip(actual.rows.tolist(), actual.codes.tolist(), strict=True)) == [
        *((0, code) for code in range(4)),
        *((1, code) for code in range(4088, 4092)),
        *((2, code) for code in range(19_996, 20_000)),
    ]


def test_glance_identifies_only_live_codes(store):
    codes = np.arange(5000, dtype=np.uint64) << 44
    insert_codes(store, codes, np.arange(5000))
    store.write(lambda txn: CodeIndex(txn, "codes").delete([4001]))
    with store.read() as txn:
        matches = CodeIndex(txn, "codes").glance(codes[[4000, 9]], bits=18, radius=1, limit=8)
        indices, actual = matches.identify(np.arange(len(matches.rows)))
    pairs = zip(matches.rows[indices].tolist(), actual.owners.tolist(), strict=True)
    assert sorted(pairs) == [(0, 4000), (0, 4002), (1, 8), (1, 9), (1, 11)]
    assert np.array_equal(actual.codes, codes[actual.owners])


def test_glance_drops_queries_above_hit_limit(store, monkeypatch):
    monkeypatch.setattr(buckets, "MAX_FIRST_TABLE_HITS", 40)
    insert_codes(store, np.repeat([1, 2, 3], [5, 100, 20]), np.arange(125))
    with store.read() as txn:
        matches = CodeIndex(txn, "codes").glance([1, 2, 3], bits=64, radius=0, limit=200)
    assert np.bincount(matches.rows).tolist() == [5, 0, 20]


def test_many_inserts_leave_few_segments_of_full_blocks(store):
    for batch in range(40):
        insert_codes(store, make_random_codes(9000, batch), np.full(9000, batch))
    actual = read_segments(store)
    assert len(actual) <= 3
    assert sum(map(len, actual)) < 1.1 * 360_000 / segments.BLOCK_POSTINGS
    assert store.size() - store.wasted() < 17 * 360_000


def test_bulk_deletion_purges_postings_and_tombstones(store):
    insert_codes(store, make_random_codes(100_000), np.arange(100_000) // 100)
    store.write(lambda txn: CodeIndex(txn, "codes").delete(range(900)))
    assert sum(segment["count"].sum() for segment in read_segments(store)) == 10_000
    with store.read() as txn:
        assert len(segments.Storage(txn, "codes", 1).deletions) == 0


def test_interrupted_merge_is_resumed_without_loss(store, monkeypatch):
    patch_small_limits(monkeypatch)
    codes = make_random_codes(121)
    insert_codes(store, codes[:60], range(60))
    steps, merge = iter(range(3)), segments._run_merge_step

    def merge_or_interrupt(*args):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return merge(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(segments, "_run_merge_step", merge_or_interrupt)
        insert_codes(store, codes[60:120], range(60, 120))
    small, large = read_segments(store)
    assert len(large) <= 2 * len(small)
    insert_codes(store, codes[120:], [120])
    *_, small, large = read_segments(store)
    assert len(large) > 2 * len(small)
    with store.read() as txn:
        assert CodeIndex(txn, "codes").within(codes, 0).owners.tolist() == list(range(121))


def test_stored_bytes_match_documented_layout(store):
    store.write(lambda txn: CodeIndex(txn, "c", tables=2).insert([0x0102030405060708], [9], [7]))
    with store.read() as txn:
        records = {key.hex(): value.hex() for key, value in txn.table("c").items()}
    one, two, zero = "0100000000000000", "0200000000000000", "0000000000000000"
    assert records == {
        "630000000000000000": "0807060504030201",
        "630000000000000001": "0403020108070605",
        "68": two + one + two + zero + zero,
        "6d0000000000": "0807060504030201" * 2 + zero + one,
        "6d0100000000": "0403020108070605" * 2 + one + one,
        "6e00000000": "09000000" + one,
        "740000000000000000": "0700000009000000",
        "740000000000000001": "0700000009000000",
    }


def test_missing_block_raises_damaged_error(store):
    insert_codes(store, [1, 2], [1, 2])
    store.write(lambda txn: txn.table("codes").delete(b"c" + bytes(8)))
    with store.read() as txn, pytest.raises(DamagedError, match="missing"):
        CodeIndex(txn, "codes").nearest([1], 1)


def test_drop_allows_new_table_count(store):
    insert_codes(store, [1], [1], tables=1)
    with pytest.raises(ValueError, match="made with 1 tables, not 2"):
        insert_codes(store, [2], [2], tables=2)
    store.write(lambda txn: CodeIndex(txn, "codes").drop())
    insert_codes(store, [2], [2], tables=2)
    with store.read() as txn:
        assert CodeIndex(txn, "codes").nearest([1], 5).codes.tolist() == [2]


@pytest.mark.parametrize(
    ("codes", "owners", "message"),
    [
        ([1.5], [1], "codes must be"),
        ([-1], [1], "codes must be"),
        (np.array([-1]), [1], "codes must be"),
        (np.zeros((2, 2), int), [1, 2], "shape"),
        ([1], [2**32], "owners must be"),
        ([1, 2], [1], "2 codes, 1 owners"),
    ],
)
def test_invalid_postings_are_rejected(store, codes, owners, message):
    with pytest.raises(ValueError, match=message):
        insert_codes(store, codes, owners)
