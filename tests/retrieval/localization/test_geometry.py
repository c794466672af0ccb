"""Property tests of the affine geometry."""

import cmath
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hexsym.retrieval.localization import geometry

factors = st.builds(cmath.rect, st.floats(0.3, 3), st.floats(-3.1, 3.1))
shifts = st.builds(complex, st.floats(-40, 60), st.floats(-40, 60))


@given(factors, shifts)
def test_fit_similarity_recovers_transform(factor, shift):
    points = np.array([0, 3 + 1j, -2 + 5j])
    assert geometry.fit_similarity(points, factor * points + shift) == pytest.approx(
        (factor, shift), abs=1e-9
    )


@given(st.floats(0.2, 5), st.floats(-179, 179), st.booleans())
def test_decompose_pose_inverts_mirror_rotation_and_scale(scale, rotation, mirrored):
    # With y down, an anticlockwise turn has a negative angle.
    edit = geometry.make_similarity(cmath.rect(scale, -math.radians(rotation)), 7j)
    edit = edit @ geometry.make_scaling(-1 if mirrored else 1, 1)
    pose = geometry.decompose_pose(np.linalg.inv(edit))
    assert (pose.scale, pose.rotation) == pytest.approx((scale, rotation), abs=1e-6)
    assert pose.mirrored == mirrored
    assert geometry.compute_anisotropy(edit) == pytest.approx(1)


@given(factors, shifts, st.booleans())
def test_coverage_matches_point_sampling(factor, shift, mirrored):
    matrix = geometry.make_similarity(factor, shift, mirrored=mirrored)
    x, y = (np.indices((200, 150)).reshape(2, -1) + 0.5) / 5
    u, v, _ = matrix @ [x, y, np.ones_like(x)]
    expected = np.mean((u > 0) & (u < 50) & (v > 0) & (v < 20))
    image_coverage, target_coverage = geometry.compute_coverage(matrix, (40, 30), (50, 20))
    assert image_coverage == pytest.approx(expected, abs=0.015)
    assert target_coverage == pytest.approx(image_coverage * 1.2 * abs(factor) ** 2, abs=1e-9)
