import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone, is_outlier_detector
from sklearn.metrics import get_scorer

from hexsym import BadFileError, BadInputError, inspect
from hexsym.images.samples import cloth
from hexsym.inspection import AnomalyDetector

pytestmark = pytest.mark.filterwarnings("ignore:Too few", "ignore:This model can classify")
IMAGES = np.stack([cloth(60, defect)[0][16:80, 16:80, 1] for defect in (None, "hole")])


@pytest.fixture(scope="module")
def detector():
    normal_images = np.stack([cloth(seed)[0][:64, :64, 1] for seed in range(6)])
    return AnomalyDetector().fit(normal_images)


def test_signs_follow_scikit_learn(detector):
    scores = np.array([result.score for result in inspect(list(IMAGES), detector.model_)])
    assert np.array_equal(detector.score_samples(IMAGES), -scores)
    assert np.array_equal(detector.decision_function(IMAGES), 1 - scores)
    assert detector.predict(IMAGES).tolist() == [1, -1]
    assert is_outlier_detector(detector)
    assert get_scorer("accuracy")(detector, IMAGES, [1, -1]) == 1


def test_paths_give_the_same_scores_and_bad_files_raise(detector, tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(2)]
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    for images in tmp_path, paths, np.array(paths):
        assert np.array_equal(detector.score_samples(images), detector.score_samples(IMAGES))
    (tmp_path / "0.png").write_bytes(b"not an image")
    with pytest.raises(BadFileError):
        detector.predict(paths)


def test_invalid_use_is_rejected(detector):
    with pytest.raises(BadInputError, match="not fitted"):
        clone(detector).predict(IMAGES)
    with pytest.raises(BadInputError, match="at least 3 normal images"):
        AnomalyDetector().fit([cloth(seed)[0] for seed in range(2)])
    with pytest.raises(BadInputError, match=r"got \(128, 192, 3\)"):
        detector.predict(cloth(0)[0])
