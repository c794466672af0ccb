"""A new architecture needs only a subclass and a registry entry."""

import re
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from safetensors.numpy import save_file

import hexsym
from hexsym.backbone.base import Backbone, Checkpoint, Preset
from hexsym.backbone.registry import BACKBONES
from hexsym.backbone.weights import Layer
from hexsym.features.learned import LearnedFeatures
from hexsym.images.samples import cloth
from hexsym.inspection.model import Inspector


class PatchEmbedding(Backbone):
    """The first layer of a vision transformer: a linear map of 14 x 14 patches."""

    checkpoint = Checkpoint("test/patches", 0, "")
    marker_tensor, marker_layer, embedding_layer = "patches.weight", "projection", "pooled"
    strides: ClassVar = {"tokens": 14, "rectified": 14}
    presets: ClassVar = dict.fromkeys(
        ["features", "classification", "inspection", "retrieval"], Preset((*strides, "pooled"), 56)
    )
    input_mean, input_std, size_multiple = np.float32(0.5), np.float32(0.25), 14

    @classmethod
    def convert_checkpoint(cls, read_tensor):
        yield "projection", Layer(read_tensor("patches.weight"), np.zeros(8, np.float32))

    @classmethod
    def estimate_memory(cls, weight_count, side):
        return 0

    def _forward(self, images, layers, centred):
        count, height, width, _ = images.shape
        patches = (images - self.input_mean).reshape(count, height // 14, 14, width // 14, 42)
        patches = patches.swapaxes(2, 3).reshape(count, height // 14, width // 14, -1)
        tokens = patches / self.input_std @ self._layers["projection"].dequantise()
        outputs = {
            "tokens": tokens,
            "rectified": tokens.clip(0),
            "pooled": tokens.mean(axis=(1, 2)),
        }
        return {layer: outputs[layer] for layer in layers}


@pytest.mark.filterwarnings("ignore:Too few")
def test_registered_architecture_trains_saves_and_inspects(monkeypatch, tmp_path):
    kernel = np.random.default_rng(0).normal(0, 0.04, (14 * 14 * 3, 8)).astype(np.float32)
    save_file({"patches.weight": kernel}, checkpoint := tmp_path / "patches.safetensors")
    monkeypatch.setitem(BACKBONES, "patches", PatchEmbedding)
    grids = LearnedFeatures.load(checkpoint, zoom=1).compute_grids(np.ones((30, 55, 1), "f4"))
    assert [grid.shape for grid in grids.values()] == [(2, 4, 8)] * 2

    images = [cloth(seed)[0][:64, :64] for seed in range(4)]
    model = hexsym.train({"good": images}, backbone=checkpoint)
    assert Inspector.from_model(model).part.reader.backbone.layers == ("tokens", "rectified")
    model.save(path := tmp_path / "model.h5")
    [result] = hexsym.inspect(cloth(60, "hole")[0][16:80, 16:80], path)
    assert result.flawed

    monkeypatch.delitem(BACKBONES, "patches")
    with pytest.raises(hexsym.BadFileError, match="its backbone is none of"):
        hexsym.inspect(images, path)


def test_only_the_backbone_package_names_architectures_and_layers():
    """Help texts may show the name that ``--backbone`` takes."""
    package, violations = Path(hexsym.__file__).parent, []
    for name, backbone in BACKBONES.items():
        layers = {layer for preset in backbone.presets.values() for layer in preset.layers}
        for path in package.rglob("*.py"):
            subpackage = path.relative_to(package).parts[0]
            words = [backbone.__name__, *(f'"{layer}"' for layer in layers)]
            words += (
                []
                if subpackage == "cli"
                else [f'load."{name}"', f'== "{name}"', f"backbone {name}"]
            )
            if subpackage == "display":
                words.remove(f'"{backbone.embedding_layer}"')  # "head" is also an HTML tag.
            if subpackage != "backbone":
                matches = re.findall("|".join(words), path.read_text(), re.IGNORECASE)
                violations += [(path.name, match) for match in matches]
    assert violations == []
