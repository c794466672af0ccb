"""Recall and time of the text lists, in generated indexes of up to a million embeddings.

An embedding is the mean of a real image's 16 nearest neighbours, plus the residuals of two other
real images from their own neighbours' means. Only the tables that ranking reads are filled.
"""

import functools
import hashlib
import tempfile
from pathlib import Path

import numpy as np

import hexsym
from benchmarks.harness import Row, measure_cpu_time
from hexsym.backbone.registry import TEXT_BACKBONE, load_text_encoder
from hexsym.learning.distances import normalise_rows
from hexsym.retrieval.descriptors.extractor_rows import ROW_DTYPE
from hexsym.retrieval.descriptors.text_encoder import embed_text
from hexsym.retrieval.index import layout
from hexsym.retrieval.index.text_lists import build_text_lists, read_embeddings
from hexsym.retrieval.index.view import open_view
from hexsym.retrieval.search.text_search import MEAN_WEIGHT, rank_by_direction
from hexsym.runtime.job import Job

_NEIGHBOUR_COUNT, _CHUNK_SIZE, _TOP_COUNT = 16, 20_000, 20
_TEXT_COUNT = 50


def generate_embeddings(real, count):
    """Yield chunks of ``count`` unit embeddings that are distributed like ``real``."""
    rng = np.random.default_rng(0)
    means = real[np.argsort(-real @ real.T)[:, :_NEIGHBOUR_COUNT]].mean(axis=1)
    residuals = (real - means) * 0.5**0.5
    for _ in range(count // _CHUNK_SIZE):
        parents, first, second = rng.integers(len(real), size=(3, _CHUNK_SIZE))
        yield normalise_rows(means[parents] + residuals[first] - residuals[second]).astype(
            ROW_DTYPE
        )


def write_embeddings(txn, start, rows):
    for id, row in enumerate(rows, start):
        key = layout.encode_id(id)
        txn.table(layout.IMAGES).put(key, b"")
        txn.table(layout.get_descriptor_table(TEXT_BACKBONE)).put(key, row.tobytes())
        if start == 0:  # Only the centroids' sample is read from this table.
            txn.table(layout.DIGESTS).put(hashlib.sha256(key).digest(), key)


def measure_lists(state, real, texts, count, index):
    state.next_image_id, state.inverted_file_number, scores = count, 1, []
    with layout.open_store(index, writable=True, create=True) as store:
        store.write(state.write)
        for number, rows in enumerate(generate_embeddings(real, count)):
            store.write(functools.partial(write_embeddings, start=number * _CHUNK_SIZE, rows=rows))
            scores.append(texts @ rows.astype(np.float32).T)
        build_text_lists(store, state, Job())
    exact = np.argpartition(-np.hstack(scores), _TOP_COUNT)[:, :_TOP_COUNT]
    with open_view(index) as view:
        search = functools.partial(rank_by_direction, view, depth=_TOP_COUNT, exhaustive=False)
        recalls = [
            np.isin(ids, search(text)[0]).mean() for text, ids in zip(texts, exact, strict=True)
        ]
        seconds = measure_cpu_time(functools.partial(search, texts[0]), 3)
    details = f"{np.mean(recalls):.1%} of the exhaustive top 20; worst text {min(recalls):.0%}"
    return Row(f"Ranking {count:,} images by text", seconds, details=details)


def run_benchmarks(data_directory, quick):
    encoder = load_text_encoder(TEXT_BACKBONE)
    lines = (data_directory / "captions/captions.tsv").read_text().splitlines()[:_TEXT_COUNT]
    texts = np.array([embed_text(encoder, line.split("\t")[1])[0] for line in lines])
    with tempfile.TemporaryDirectory() as work_directory:
        index = Path(work_directory, "real")
        hexsym.update_index(data_directory / "captions/images", index, backbone=TEXT_BACKBONE)
        with open_view(index) as view:
            state, real = view.state, read_embeddings(view.txn, TEXT_BACKBONE, view.ids())[1]
        texts -= MEAN_WEIGHT * real.mean(axis=0)
        for count in (100_000,) if quick else (100_000, 1_000_000):
            yield measure_lists(state, real, texts, count, Path(work_directory, str(count)))
