"""Synthetic records that grow a real index to a million images in minutes.

A signature is sampled from the Gaussian of a real image's 32 nearest neighbours, centred halfway
between that image and their mean. A keypoint descriptor adds the residuals of two real ones to
their k-means centre. The ``scale`` benchmark compares both with real records.

Every table that a search reads is filled. Descriptions and thumbnails are copied from real images,
keypoint positions are random, and no image file exists, so the index must not be refitted.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from hexsym.hexagonal.keypoints import mirror_descriptors, pack_sign_codes, project_descriptors
from hexsym.learning.distances import find_nearest_centres, normalise_rows
from hexsym.learning.kmeans import fit_kmeans
from hexsym.retrieval.descriptors import ranking_model, records
from hexsym.retrieval.descriptors.ranking_model import assign_groups
from hexsym.retrieval.descriptors.records import (
    collect_hash_codes,
    get_part_names,
    make_signature_dtype,
    quantise_vectors,
    read_signatures,
)
from hexsym.retrieval.index import layout, training
from hexsym.retrieval.index.inverted_file import InvertedFile
from hexsym.retrieval.index.view import View
from hexsym.retrieval.localization import voting
from hexsym.runtime.job import Job
from hexsym_index import Store, Transaction
from hexsym_index.segments import BLOCK_POSTINGS, Storage, rotate_codes

NEIGHBOUR_COUNT = 32
KEYPOINTS_PER_IMAGE = 400
KEYPOINT_CLUSTER_COUNT = 512
IMAGES_PER_COMMIT = 20_000
POSTINGS_PER_CHUNK = 1024 * BLOCK_POSTINGS
SEGMENT_FRACTIONS = 8 / 9.0 ** np.arange(1, 7)
"""The sizes of the largest number of segments that any sequence of updates can produce."""
LATE_INSERT_FRACTION = 0.07
"""The fraction of images inserted after the inverted file is built: just below a refit."""


class SignatureSampler:
    """Samples signatures from the distribution of an index's."""

    def __init__(self, view: View) -> None:
        self.ranking_model = view.generation
        self.real_signatures = read_signatures(
            view.signatures(view.ids()), make_signature_dtype(view.state.parts)
        )
        self.part_vectors = {
            part: normalise_rows(self.real_signatures[part])
            for part in get_part_names(self.real_signatures.dtype)
        }
        overall = self.part_vectors["overall"]
        self.neighbour_indices = np.array(
            [
                np.argpartition(overall @ -row, NEIGHBOUR_COUNT)[:NEIGHBOUR_COUNT].copy()
                for row in overall
            ]
        )

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        parents = rng.integers(len(self.real_signatures), size=count)
        weights = rng.standard_normal((count, NEIGHBOUR_COUNT), np.float32) / NEIGHBOUR_COUNT**0.5
        weights += 0.5 / NEIGHBOUR_COUNT - weights.mean(axis=1, keepdims=True)
        signatures, order = self.real_signatures.take(parents), np.argsort(parents)
        sibling_groups = np.split(order, np.flatnonzero(np.diff(parents[order])) + 1)
        for part, vectors in self.part_vectors.items():
            rows = 0.5 * vectors[parents]
            for siblings in sibling_groups:
                rows[siblings] += (
                    weights[siblings] @ vectors[self.neighbour_indices[parents[siblings[0]]]]
                )
            signatures[part] = quantise_vectors(rows)
            signatures[f"{part}_codes"] = ranking_model.hash_vectors(
                rows, self.ranking_model.planes[part]
            )
        shape = 3, *signatures["region_codes"].shape
        flips = np.bitwise_and.reduce(rng.integers(2**64, size=shape, dtype=np.uint64))
        signatures["region_codes"] ^= flips
        assign_groups(self.ranking_model.groups, signatures["overall"], signatures)
        if categories := self.ranking_model.categories:
            categories.assign_categories(signatures["overall"], [None] * count, signatures)
        return signatures


class KeypointCodeSampler:
    """Samples keypoint codes from the distribution of some photographs and their reflections."""

    def __init__(self, paths: Iterable[Path]) -> None:
        descriptor_batches = [
            voting.detect_query_keypoints(grey, voting.Scales([level], count)).descriptors
            for grey in map(read_grey_float, paths)
            for level, count in ((0, 280), (5, 85), (10, 35))
        ]
        descriptors = np.concatenate(
            [*descriptor_batches, *map(mirror_descriptors, descriptor_batches)]
        )
        self.real_codes = pack_sign_codes(project_descriptors(descriptors))
        centres = fit_kmeans(
            descriptors[:: 1 + len(descriptors) // 40_000], KEYPOINT_CLUSTER_COUNT, max_iter=8
        ).centres
        clusters = find_nearest_centres(descriptors, centres)
        order = np.argsort(clusters)
        clusters, residuals = clusters[order], (descriptors - centres[clusters])[order]
        self.cluster_starts, self.cluster_sizes = (
            np.searchsorted(clusters, clusters),
            np.bincount(clusters)[clusters],
        )
        # The projection is linear, so the sign of a sum is a comparison of its two terms.
        self.projected_terms = [
            (2000 * project_descriptors(term)).astype(np.int16)
            for term in (centres[clusters] + 0.8 * residuals, -0.4 * residuals)
        ]

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        codes, (base_terms, partner_terms), real_count = (
            np.empty(count, np.uint64),
            self.projected_terms,
            len(self.cluster_sizes),
        )
        rounds, remainder = divmod(count, real_count)
        remainder_rows = np.sort(rng.permutation(real_count)[:remainder])
        batches = [
            (np.arange(start, min(start + 4096, real_count)), rounds)
            for start in range(0, real_count, 4096)
        ]
        offset = 0
        for rows, repeats in [*batches, (remainder_rows, 1)]:
            batch_terms, starts, sizes = (
                base_terms[rows],
                self.cluster_starts[rows],
                self.cluster_sizes[rows],
            )
            for _ in range(repeats):
                partners = starts + (rng.random(len(rows)) * sizes).astype(np.intp)
                signs = np.packbits(batch_terms > partner_terms.take(partners, axis=0), axis=None)
                codes[offset : (offset := offset + len(rows))] = signs.view(">u8")
        return codes


def read_grey_float(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path).convert("L"), np.float32)


def format_neighbour_cosines(signatures: np.ndarray) -> str:
    """Format the mean cosine of an image's 1st, 20th and 300th nearest neighbours."""
    rows = normalise_rows(signatures["overall"])
    cosines = np.sort(rows[::10] @ rows.T, axis=1)[:, [-2, -21, -301]].mean(axis=0)
    return ", ".join(f"{cosine:.2f}" for cosine in cosines)


def format_chance_matches(codes: np.ndarray, unrelated_paths: Iterable[Path]) -> str:
    """Format how many ``codes`` an unrelated query reads, and how many are within 9 bits."""
    codes, suffix_mask = np.sort(codes), np.uint64(2 ** (64 - voting.KEY_BITS) - 1)
    counts = []
    for grey in map(read_grey_float, unrelated_paths):
        keys = voting.make_probes(voting.detect_query_keypoints(grey), 2500).codes
        ranges = zip(
            codes.searchsorted(keys & ~suffix_mask),
            codes.searchsorted(keys | suffix_mask),
            strict=True,
        )
        differences = np.concatenate(
            [codes[start:stop] ^ key for key, (start, stop) in zip(keys, ranges, strict=True)]
        )
        counts.append((len(differences), (np.bitwise_count(differences) <= 9).sum()))
    return "{:,.0f} read, {:,.0f} near".format(*np.mean(counts, axis=0))


def grow_index(
    index: Path, image_count: int, code_sampler: KeypointCodeSampler | None, thumbnails: list[bytes]
) -> None:
    """Grow an index to ``image_count`` images; without ``code_sampler`` they have no keypoints."""
    rng = np.random.default_rng(0)
    with Store(index, writable=True) as store:
        with store.read() as txn:
            view = View(txn, index)
            sampler, state, real_count = SignatureSampler(view), view.state, len(view)
            descriptions = [
                _shrink_description(view.description(image_id)) for image_id in view.ids()[::20]
            ]
            real_postings = list(view.patch_codes.postings())
        postings = [collect_hash_codes(sampler.real_signatures)]

        def add_images(txn: Transaction, ids: range, signatures: np.ndarray) -> None:
            training.write_signatures(txn, ids, signatures, state, with_codes=False)
            for image_id in ids:
                key, digest = (
                    layout.encode_id(image_id),
                    (image_id * 2**256 // image_count).to_bytes(32),
                )
                txn.table(layout.IMAGES).put(
                    key, layout.encode_json([digest.hex(), 384, 256, 1, None])
                )
                txn.table(layout.DIGESTS).put(digest, key)
                txn.table(layout.IMAGE_FILES).put(
                    key + key, layout.encode_json([f"generated/{image_id}", None])
                )
                txn.table("descriptions").put(key, descriptions[image_id % len(descriptions)])
                for extractor_name in state.extractor_names:  # Prevents a backfill on update.
                    txn.table(layout.get_descriptor_table(extractor_name)).put(key, b"")
                if code_sampler:
                    txn.table("sketches").put(key, thumbnails[image_id % len(thumbnails)])
            if state.inverted_file_number:
                inverted_file = InvertedFile(txn, state)
                inverted_file.insert(inverted_file.make_entries(ids, signatures))
            state.next_image_id = state.next_file_number = ids.stop
            state.write(txn)

        state.inverted_file_number, state.fitted_image_count = 0, image_count
        for start, stop in itertools.pairwise(
            [real_count, round(image_count * (1 - LATE_INSERT_FRACTION)), image_count]
        ):
            for first_id in range(start, stop, IMAGES_PER_COMMIT):
                ids = range(first_id, min(first_id + IMAGES_PER_COMMIT, stop))
                signatures = sampler.sample(len(ids), rng)
                store.write(functools.partial(add_images, ids=ids, signatures=signatures))
                codes, image_indices = collect_hash_codes(signatures)
                postings.append((codes, first_id + image_indices))
            if not state.inverted_file_number:
                training.rebuild_inverted_file(store, str(index), Job())
                state.inverted_file_number = 1

        codes, image_ids = map(np.concatenate, zip(*postings, strict=True))
        tags, boundaries = (
            image_ids.astype(np.uint64) << 32,
            len(codes) * SEGMENT_FRACTIONS.cumsum()[:3],
        )
        splits = (np.split(values, boundaries.astype(int)) for values in (codes, tags))
        segments_by_size = list(zip(*splits, strict=True))
        tables = [
            [
                [(rotate_codes(segment_codes, 16 * table), values)]
                for segment_codes, values in segments_by_size
            ]
            for table in range(4)
        ]
        _replace_codes(store, layout.get_hash_table(state.model_number), tables)
        if code_sampler:
            segments = _sample_keypoint_segments(
                code_sampler, real_postings, range(real_count, image_count), rng
            )
            _replace_codes(store, layout.PATCH_CODES, [segments])


def _shrink_description(stored: bytes) -> bytes:
    """Keep 4 × 4 cells of a description, which saves 6 GB per million images."""
    record, shrunk = (
        records.read_description(stored),
        np.zeros((), records.make_description_dtype(4, 4)),
    )
    for name in record.dtype.names:
        shrunk[name] = record[name][::3, ::3][:4, :4] if name == "cells" else record[name]
    shrunk["grid"] = 4, 4
    return shrunk.tobytes()


def _sample_keypoint_segments(
    sampler: KeypointCodeSampler, real_postings: list, ids: range, rng: np.random.Generator
):
    """Yield each segment's postings in sorted chunks. ``real_postings`` join the largest."""
    real_codes = np.concatenate([batch.codes for batch in real_postings])
    payloads = np.concatenate([batch.payloads for batch in real_postings])
    tags = (
        np.concatenate([batch.owners for batch in real_postings]).astype(np.uint64) << 32 | payloads
    )
    positions = rng.choice(payloads, POSTINGS_PER_CHUNK)

    def sample_chunks(
        image_ids: range, is_largest: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        codes = sampler.sample(KEYPOINTS_PER_IMAGE * len(image_ids), rng)
        codes.sort()
        chunk_indices = (
            codes[POSTINGS_PER_CHUNK::POSTINGS_PER_CHUNK].searchsorted(real_codes)
            if is_largest
            else -1
        )
        for chunk_index, start in enumerate(range(0, len(codes), POSTINGS_PER_CHUNK)):
            chunk, real_indices = (
                codes[start : start + POSTINGS_PER_CHUNK],
                np.flatnonzero(chunk_indices == chunk_index),
            )
            chunk_tags = rng.integers(image_ids.start, image_ids.stop, len(chunk), np.uint64) << 32
            chunk_tags |= np.roll(positions, chunk_index)[: len(chunk)]
            yield (
                np.append(chunk, real_codes[real_indices]),
                np.append(chunk_tags, tags[real_indices]),
            )

    edges = [0, *(len(ids) * SEGMENT_FRACTIONS.cumsum()).astype(int), len(ids)]
    for start, stop in itertools.pairwise(edges):
        if stop - start > 10:
            yield sample_chunks(ids[start:stop], start == 0)


def _replace_codes(store: Store, name: str, tables: list) -> None:
    """Write each hash table's segments whole: inserting and merging would take half an hour."""
    store.write(lambda txn: txn.table(name).drop())

    def write_blocks(
        txn: Transaction, table: int, codes: np.ndarray, tags: np.ndarray
    ) -> np.ndarray:
        storage = Storage(txn, name, len(tables))
        blocks = storage.write_blocks(codes, tags)
        storage.header.posting_count += 0 if table else len(codes)
        storage.save_header()
        return blocks

    def save_segments(txn: Transaction, table: int, segments: list[np.ndarray]) -> None:
        Storage(txn, name, len(tables)).save_segments(table, segments)

    for table, segments in enumerate(tables):
        written = [
            np.concatenate(
                [
                    store.write(
                        functools.partial(write_blocks, table=table, codes=codes, tags=tags)
                    )
                    for codes, tags in chunks
                ]
            )
            for chunks in segments
        ]
        store.write(functools.partial(save_segments, table=table, segments=written))
