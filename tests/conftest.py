import json
import os
import shutil
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from safetensors.numpy import save_file

from hexsym.runtime import workers

OFFLINE_FLAGS = [
    *("--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic", "--no-first-run"),
]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def allow_forking():
    """Fork workers as the command does, although pytest-xdist has a thread of its own.

    Forked workers start faster and see a test's patches. test_workers.py tests the other method.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "_is_fork_safe", lambda: sys.platform == "linux")
        yield


@pytest.fixture(scope="session")
def backbone_file(tmp_path_factory):
    """A narrow MobileNetV3-Large with random weights, named as timm names them."""
    rng, tensors = np.random.default_rng(0), {}

    def add_convolution(name, norm, outputs, inputs, kernel_size=1):
        kernel = rng.normal(
            0, 1.2 / kernel_size / inputs**0.5, (outputs, inputs, kernel_size, kernel_size)
        )
        tensors[f"{name}.weight"] = kernel
        tensors[f"{norm or name}.bias"] = rng.normal(0, 0.2, outputs)
        if norm:
            tensors[f"{norm}.running_mean"] = rng.normal(0, 0.2, outputs)
            for parameter in "weight", "running_var":
                tensors[f"{norm}.{parameter}"] = rng.uniform(0.7, 1.4, outputs)

    add_convolution("conv_stem", "bn1", 8, 3, 3)
    add_convolution("blocks.0.0.conv_dw", "blocks.0.0.bn1", 8, 1, 3)
    add_convolution("blocks.0.0.conv_pw", "blocks.0.0.bn2", 8, 8)
    width = 8
    for stage, count in enumerate([2, 3, 4, 2, 3], 1):
        for prefix in (f"blocks.{stage}.{n}." for n in range(count)):
            expanded_width = 2 * width
            add_convolution(prefix + "conv_pw", prefix + "bn1", expanded_width, width)
            add_convolution(
                prefix + "conv_dw", prefix + "bn2", expanded_width, 1, 5 if stage in (2, 5) else 3
            )
            add_convolution(
                prefix + "conv_pwl", prefix + "bn3", width := 8 + 2 * stage, expanded_width
            )
            if stage in (2, 4, 5):
                add_convolution(prefix + "se.conv_reduce", None, 4, expanded_width)
                add_convolution(prefix + "se.conv_expand", None, expanded_width, 4)
    add_convolution("blocks.6.0.conv", "blocks.6.0.bn1", 40, width)
    add_convolution("conv_head", None, 48, 40)
    path = tmp_path_factory.mktemp("backbone") / "random.safetensors"
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, path)
    return path


def make_transformer_tensors(rng, prefix, layer_names, width):
    """Return 12 random blocks, given the names of a block's eight layers in order of use."""
    tensors, hidden = {}, 2 * width
    shapes = [(width,), *[(width, width)] * 4, (width,), (hidden, width), (width, hidden)]
    for block in range(12):
        for name, shape in zip(layer_names, shapes, strict=True):
            weight = rng.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
            tensors[f"{prefix}.{block}.{name}.weight"] = weight
            tensors[f"{prefix}.{block}.{name}.bias"] = rng.normal(0, 0.05, shape[0])
    return tensors


def save_random_checkpoint(rng, tensors, shapes, directory):
    tensors |= {name: rng.normal(len(shape) == 1, 0.1, shape) for name, shape in shapes.items()}
    path = directory / "model.safetensors"
    save_file({name: tensor.astype(np.float32) for name, tensor in tensors.items()}, path)
    return path


@pytest.fixture(scope="session")
def dinov2_file(tmp_path_factory):
    """A DINOv2 of width 128 with random weights, named as transformers names them."""
    rng = np.random.default_rng(0)
    names = ["norm1", *(f"attention.attention.{name}" for name in ("query", "key", "value"))]
    names += ["attention.output.dense", "norm2", "mlp.fc1", "mlp.fc2"]
    shapes = {
        "embeddings.patch_embeddings.projection.weight": (128, 3, 14, 14),
        "embeddings.patch_embeddings.projection.bias": (128,),
        "embeddings.cls_token": (1, 1, 128),
        "embeddings.position_embeddings": (1, 26, 128),
        "layernorm.weight": (128,),
        "layernorm.bias": (128,),
    }
    for block, index in np.ndindex(12, 2):
        shapes[f"encoder.layer.{block}.layer_scale{index + 1}.lambda1"] = (128,)
    tensors = make_transformer_tensors(rng, "encoder.layer", names, 128)
    return save_random_checkpoint(rng, tensors, shapes, tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="session")
def clip_file(tmp_path_factory):
    """A CLIP of width 64 with random weights, beside a tokenizer of a few merges."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("clip")
    merges = ["d o", "o g</w>", "do g</w>", "b e", "a c", "be ac", "beac h</w>", "o n</w>", "e a"]
    tokens = [token + suffix for suffix in ("", "</w>") for token in map(chr, range(33, 324))]
    tokens += [*(merge.replace(" ", "") for merge in merges), "<start>", "<end>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    start, end = ([token, vocabulary[token]] for token in tokens[-2:])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    tokenizer = {
        "version": "1.0",
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Whitespace"}, byte_level],
        },
        "post_processor": byte_level | {"type": "RobertaProcessing", "cls": start, "sep": end},
        "model": {
            "type": "BPE",
            "end_of_word_suffix": "</w>",
            "vocab": vocabulary,
            "merges": merges,
        },
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))

    names = ["layer_norm1", *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out"))]
    names += ["layer_norm2", "mlp.fc1", "mlp.fc2"]
    shapes = {
        "vision_model.embeddings.patch_embedding.weight": (64, 3, 32, 32),
        "vision_model.embeddings.class_embedding": (64,),
        "vision_model.embeddings.position_embedding.weight": (50, 64),
        "text_model.embeddings.position_embedding.weight": (77, 64),
        "text_model.embeddings.token_embedding.weight": (len(tokens), 64),
        "visual_projection.weight": (32, 64),
        "text_projection.weight": (32, 64),
    }
    for norm in (
        "vision_model.pre_layrnorm",
        "vision_model.post_layernorm",
        "text_model.final_layer_norm",
    ):
        shapes |= {f"{norm}.weight": (64,), f"{norm}.bias": (64,)}
    tensors = make_transformer_tensors(rng, "vision_model.encoder.layers", names, 64)
    tensors |= make_transformer_tensors(rng, "text_model.encoder.layers", names, 64)
    return save_random_checkpoint(rng, tensors, shapes, directory)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no Chromium on PATH")
    api.expect.set_options(timeout=30_000)
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=executable, args=[*OFFLINE_FLAGS, "--disable-gpu"]
        )


@pytest.fixture(scope="module")
def shared_tab(browser):
    """One tab for all tests, since opening one is slow. Each server's port is a new origin."""
    page, errors = browser.new_page(), []
    local_prefixes = ("http://127.0.0.1:", "file:", "data:")
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "request",
        lambda request: request.url.startswith(local_prefixes) or errors.append(request.url),
    )
    return page, errors


@pytest.fixture
def tab(shared_tab):
    """A browser tab that must raise no script error and make no external request."""
    page, errors = shared_tab
    errors.clear()
    page.set_viewport_size({"width": 1000, "height": 600})
    page.emulate_media(media="screen", color_scheme="light")
    yield page
    page.goto("about:blank")
    page.unroute_all(behavior="ignoreErrors")
    assert errors == []
