from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from hexsym.features.extractor import EXTRACTORS, Extractor, Statistic
from hexsym.images import samples
from hexsym.retrieval.index.integrity import check_index
from hexsym.retrieval.index.update import update_index
from hexsym.retrieval.index.view import open_view
from hexsym.runtime import Job


@dataclass(frozen=True)
class CornerExtractor(Extractor):
    """A linear mixture of the top-left pixel's channels, which built-in descriptors barely see."""

    name = "corner"
    version = 1
    weights: np.ndarray

    def statistics(self, tiles, valid, pixels):
        return [Statistic("corner", tiles[:, 0, 0] / 255 @ self.weights)]


@pytest.fixture
def corner_extractor(monkeypatch):
    monkeypatch.setitem(EXTRACTORS, "corner", f"{__name__}:CornerExtractor")
    return CornerExtractor(np.eye(3, 5, dtype=np.float32))


class PhotoCollection:
    """A directory of small photographs and its index."""

    def __init__(self, directory, scenes):
        self.photos, self.index, self.scenes = directory / "photos", directory / "index", scenes
        self.photos.mkdir()
        self.errors, self.warnings = [], []

    def save_photo(self, name, number):
        """Save a photograph whose content is unique to ``number``."""
        path = self.photos / name
        path.parent.mkdir(parents=True, exist_ok=True)
        shift, scene = divmod(number, len(self.scenes))
        Image.fromarray(self.scenes[scene][:64, shift : shift + 64]).save(path)
        return path

    def save_photos(self, count, directory="", start=0):
        return [self.save_photo(f"{directory}{n}.png", n) for n in range(start, start + count)]

    def make_job(self, **options):
        self.errors.clear()
        self.warnings.clear()
        return Job(
            on_problem=lambda error: self.errors.append(str(error)),
            on_note=self.warnings.append,
            **options,
        )

    def update_index(self, *paths, **options):
        """Update and check the index, and return the nonzero counts."""
        report = update_index(paths or self.photos, self.index, job=self.make_job(), **options)
        if not options.get("dry_run"):
            check_index(self.index)
        return {name: count for name, count in vars(report).items() if count}

    def list_images(self, **options):
        with open_view(self.index, **options) as view:
            return [view.image(id) for id in view.ids()]

    def list_paths(self):
        prefix = f"{self.photos}/"
        return {path.removeprefix(prefix) for image in self.list_images() for path in image.paths}


@pytest.fixture(scope="session")
def scenes():
    return [samples.photo(theme, 1)[64:192:2, ::2] for theme in samples.PHOTO_THEMES]


@pytest.fixture
def collection(tmp_path, scenes):
    return PhotoCollection(tmp_path, scenes)
