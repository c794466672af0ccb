import numexpr
import numpy as np
import pytest

from hexsym.cli.main import execute_command
from hexsym.hexagonal import GaborBank, hexagonal_lattice
from hexsym.runtime import Job, expressions
from hexsym.runtime.memory import MIB
from hexsym.runtime.threads import get_thread_limit
from hexsym.texture import interval_matrix, quantise


@pytest.fixture
def thread_counts(monkeypatch):
    """The thread count at each call of numexpr."""
    counts, original = [], numexpr.evaluate

    def record_call(*args, **options):
        counts.append(numexpr.get_num_threads())
        return original(*args, **options)

    monkeypatch.setattr(numexpr, "evaluate", record_call)
    return counts


def run_on_both_engines(call, thread_counts):
    results = []
    for workers in (1, 4):
        with Job(workers=workers, memory=512 * MIB).budget():
            results.append(call())
    assert thread_counts == [4]
    return results


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32, np.float64])
@pytest.mark.parametrize("expression", ["a * b + a", "where(a > b, a, b)", "maximum(a, b)"])
def test_numpy_and_numexpr_give_equal_values_and_dtype(dtype, expression, thread_counts):
    a, b = (
        np.resize(np.arange(12, dtype=dtype), (expressions.MIN_PARALLEL_SIZE // 4, 4)),
        np.arange(4, dtype=dtype),
    )
    numpy_result, numexpr_result = run_on_both_engines(
        lambda: expressions.evaluate_expression(expression, a=a, b=b[::-1]), thread_counts
    )
    assert numexpr_result.dtype == numpy_result.dtype
    assert (numexpr_result == numpy_result).all()


@pytest.mark.parametrize("dtype", ["u1", "i2", ">u2", "u4", "u8", "f2", "f4", "f8"])
@pytest.mark.parametrize("value_range", [(0, 250), (10, 109)])
def test_quantise_is_independent_of_thread_count(dtype, value_range, thread_counts):
    pixels = np.resize(np.arange(251), (expressions.MIN_PARALLEL_SIZE // 512, 512)).astype(dtype)
    numpy_result, numexpr_result = run_on_both_engines(
        lambda: quantise(pixels, levels=50, value_range=value_range).values, thread_counts
    )
    low, high = value_range
    expected = (pixels.astype(int) - low) * 50 // (high - low + (pixels.dtype.kind != "f"))
    assert (numpy_result == expected.clip(0, 49)).all()
    assert (numexpr_result == numpy_result).all()


@pytest.mark.parametrize(
    "kernel",
    [
        lambda values: interval_matrix(values.reshape(-1, 4, 4, 4).round()).table,
        lambda values: hexagonal_lattice(8, 9).nearest(9 * values, 8 * values[::-1]),
        lambda values: GaborBank().gain(0, 0.3, values / 2, 0.1),
    ],
)
def test_kernels_are_independent_of_thread_count(kernel, thread_counts):
    values = np.random.default_rng(0).random(expressions.MIN_PARALLEL_SIZE)
    np.testing.assert_allclose(
        *run_on_both_engines(lambda: kernel(values), thread_counts), rtol=1e-12
    )


def test_thread_count_depends_on_size_and_budget_and_is_restored(thread_counts):
    original_count = numexpr.get_num_threads()
    for expression, size, memory in (
        ("exp(a)", expressions.MIN_PARALLEL_SIZE // 2 - 1, 384),
        ("exp(a)", expressions.MIN_PARALLEL_SIZE, 96),
        ("a + 1", expressions.MIN_PARALLEL_SIZE, 384),
        ("exp(a)", expressions.MIN_PARALLEL_SIZE // 2, 384),
    ):
        with Job(workers=8, memory=memory * MIB).budget():
            expressions.evaluate_expression(expression, a=np.zeros(size))
    assert thread_counts == [3]
    assert numexpr.get_num_threads() == original_count


@pytest.mark.parametrize("method", ["haralick", "paper"])
def test_features_of_single_16_bit_image_use_idle_cores(method, thread_counts, tmp_path, capsys):
    np.save(
        image_path := tmp_path / "frame.npy", np.resize(np.arange(999, dtype="u2"), (900, 1000))
    )
    outputs = []
    for jobs in "13":
        assert (
            execute_command(["features", str(image_path), "--method", method, "--jobs", jobs]) == 0
        )
        outputs.append(capsys.readouterr().out)
    assert thread_counts == [3]
    assert outputs[0] == outputs[1]


def get_thread_limits(items):
    return [get_thread_limit()] * len(items)


def test_thread_limit_is_one_while_workers_run():
    job = Job(workers=2)
    with job.budget():
        limits = [
            (worker_limit, get_thread_limit())
            for _, worker_limit in job.map(get_thread_limits, "abc", isolate=True)
        ]
        assert limits == [(1, 1)] * 3
        assert get_thread_limit() == 2
    assert list(job.map(get_thread_limits, "a")) == [("a", 2)]


def test_underflow_is_ignored_regardless_of_errstate():
    with np.errstate(all="raise"):
        assert expressions.evaluate_expression("exp(x)", x=np.float32([-200])).tolist() == [0]
