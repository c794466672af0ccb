"""ECM against evclust, Dempster's rule against py_dempster_shafer, k-means against scikit-learn."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from benchmarks.harness import Row, measure_peak_allocation, measure_time, run_hexsym
from hexsym.belief import Masses, dempster, subsets
from hexsym.learning import ECM
from hexsym.learning.kmeans import fit_kmeans

TABLES = {"butterfly": (2, 2), "fourclass": (2, 4), "iris": (4, 3)}
"""The number of numeric columns and of clusters in each data set."""
SINGLE_ITERATION_TOLERANCE = np.inf
"""With this tolerance evclust stops after one iteration."""


def check_ecm_agreement(data_directory: Path) -> Iterator[Row]:
    """Run both implementations from the same prototypes to convergence, and compare them."""
    from evclust.ecm import ecm

    for name, (column_count, cluster_count) in TABLES.items():
        path = data_directory / "tables" / f"{name}.csv"
        rows = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(column_count))
        initial_centres = fit_kmeans(rows, cluster_count).centres + 0.01
        reference = ecm(rows, cluster_count, g0=initial_centres, delta=10, epsi=1e-9, disp=False)
        model = ECM(
            n_clusters=cluster_count, delta=10, init=initial_centres, tol=0, max_iter=5000
        ).fit(rows)
        mass_error = np.abs(
            model.predict_masses(rows).mass(reference["F"]) - reference["mass"]
        ).max()
        centre_error = np.abs(model.prototypes_ - reference["g"]).max()
        assert max(mass_error, centre_error) < 1e-4, (name, mass_error, centre_error)
        details = f"masses within {mass_error:.0e} of evclust's, centres within {centre_error:.0e}"
        yield Row(f"ECM on {name}", details=details)


def benchmark_ecm_iteration(row_count: int, cluster_count: int) -> Row:
    from evclust.ecm import ecm

    rows = make_blobs(row_count, 80, centers=cluster_count, cluster_std=4, random_state=0)[0]
    initial_centres = fit_kmeans(rows, cluster_count).centres
    start_time = time.perf_counter()
    reference = ecm(
        rows,
        cluster_count,
        g0=initial_centres,
        delta=100,
        epsi=SINGLE_ITERATION_TOLERANCE,
        disp=False,
    )
    baseline_seconds = time.perf_counter() - start_time
    model = ECM(n_clusters=cluster_count, beta=2, delta=100, init=initial_centres, max_iter=1)
    assert np.allclose(model.fit(rows).prototypes_, reference["g"])
    model.set_params(max_iter=20, tol=0)
    seconds = measure_time(lambda: model.fit(rows)) / model.n_iter_
    return Row(
        f"ECM, one iteration, {row_count:,} x 80, c = {cluster_count}",
        seconds,
        "evclust",
        baseline_seconds,
        100,
    )


def benchmark_dempster(
    description: str, focal_sets: np.ndarray, count: int, baseline_count: int
) -> Row:
    """Combine ``count`` pairs. The baseline is extrapolated from ``baseline_count`` pairs."""
    from pyds import MassFunction

    values = np.random.default_rng(0).dirichlet(np.ones(len(focal_sets)), (2, count))
    first, second = (Masses(focal_sets, operand) for operand in values)
    groups = [frozenset(np.flatnonzero(members).tolist()) for members in focal_sets]
    left, right = (
        [
            MassFunction(dict(zip(groups, row, strict=True)))
            for row in operand[:baseline_count].tolist()
        ]
        for operand in values
    )
    expected = left[0] & right[0]
    assert np.allclose(
        dempster(first, second).mass(focal_sets)[0], [expected[key] for key in groups]
    )
    baseline_seconds = measure_time(
        lambda: [a & b for a, b in zip(left, right, strict=True)], max_seconds=1
    )
    return Row(
        f"Dempster's rule, {count:,} pairs, {description}",
        measure_time(lambda: dempster(first, second), repeats=20, max_seconds=1),
        "py_dempster_shafer",
        baseline_seconds * count / baseline_count,
        100,
        details=""
        if baseline_count == count
        else f"baseline extrapolated from {baseline_count:,} pairs",
    )


def benchmark_kmeans(row_count: int) -> Row:
    rows = make_blobs(row_count, 48, centers=64, cluster_std=9, random_state=0)[0].astype(
        np.float32
    )
    baseline = KMeans(64, init=rows[:64], n_init=1, max_iter=20, tol=0)
    result = fit_kmeans(rows, rows[:64], max_iter=20, tol=0)
    assert adjusted_rand_score(result.labels, baseline.fit(rows).labels_) > 0.98
    return Row(
        f"k-means, up to 20 iterations, {row_count:,} x 48, k = 64",
        measure_time(lambda: fit_kmeans(rows, rows[:64], max_iter=20, tol=0)),
        "scikit-learn",
        measure_time(lambda: baseline.fit(rows)),
    )


def benchmark_large_ecm(row_count: int) -> Row:
    rows = make_blobs(row_count, 16, centers=5, random_state=0)[0].astype(np.float32)
    fit = ECM(n_clusters=5, n_init=1, max_iter=5).fit
    return Row(
        f"ECM, up to 5 iterations, {row_count:,} x 16, c = 5",
        measure_time(lambda: fit(rows), repeats=1),
        peak_mib=measure_peak_allocation(lambda: fit(rows)),
        details="memory allocated in addition to the input",
    )


def benchmark_cluster_command(data_directory: Path) -> Row:
    process = run_hexsym("cluster", data_directory / "neu", "--json", "--jobs", 1)
    rows = [json.loads(line) for line in process.stdout.splitlines()]
    true_labels, cluster_labels = (
        [Path(row["path"]).parent.name for row in rows],
        [row["cluster"] for row in rows],
    )
    details = (
        f"chose {len(set(cluster_labels))} clusters for {len(set(true_labels))} classes; "
        f"adjusted Rand index {adjusted_rand_score(true_labels, cluster_labels):.2f}"
    )
    description = f"cluster {len(rows)} steel surfaces, command line"
    return Row(description, process.seconds, peak_mib=process.peak_mib, details=details)


def run_benchmarks(data_directory: Path, quick: bool) -> Iterator[Row]:
    pair_count = 10_000
    yield benchmark_dempster(
        "8 classes, single classes and Ω", subsets(8, largest=1)[1:], pair_count, pair_count
    )
    yield benchmark_dempster(
        "8 classes, all 255 sets", subsets(8)[1:], pair_count, 5 if quick else 50
    )
    yield benchmark_dempster(
        "300 classes", subsets(300, largest=1)[1:], pair_count, 5 if quick else 50
    )
    yield benchmark_kmeans(10_000 if quick else 100_000)
    yield benchmark_large_ecm(100_000 if quick else 2_000_000)
    for cluster_count in (5,) if quick else (5, 8):
        yield benchmark_ecm_iteration(1000, cluster_count)
    yield from check_ecm_agreement(data_directory)
    yield benchmark_cluster_command(data_directory)
