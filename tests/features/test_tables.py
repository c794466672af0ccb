import csv
import json
import os

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

from hexsym import train
from hexsym.cli.main import execute_command
from hexsym.features.descriptor import Descriptor
from hexsym.features.tables import extract_features, write_features
from hexsym.runtime import BadFileError, BadInputError, Job
from hexsym.texture import haralick, interval_vector

NAMES = ["=1+1.png", 'a,"b";=c.png', "café\n.png"]


def create_noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def extract_rows(images, **options):
    return np.array([row for _, row in extract_features(images, **options).rows])


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        Image.fromarray(create_noise(16, 16, seed=seed)).save(name)
    return NAMES


def test_batched_and_streamed_rows_match_texture_functions():
    images = [
        create_noise(20, 30),
        create_noise(1100, 1000),
        create_noise(9, 9),
        create_noise(20, 30, seed=1),
    ]
    measured, paper = (
        extract_rows(images, method="haralick", distance=2),
        extract_rows(images, method="paper"),
    )
    offsets = [(0, 2), (-2, 2), (-2, 0), (-2, -2)]
    for image, row, bounds in zip(images, measured, paper, strict=True):
        angles = haralick(image >> 3, levels=32, offsets=offsets)
        np.testing.assert_allclose(row, [*angles.mean(axis=0), *np.ptp(angles, axis=0)], atol=1e-9)
        np.testing.assert_allclose(bounds, interval_vector(image).table)


def test_default_rows_match_descriptor_intervals():
    tiles = create_noise(3, 32, 32, 1)
    table = extract_features(tiles)
    expected = Descriptor((32, 32)).describe(tiles).table
    np.testing.assert_allclose([row for _, row in table.rows], expected, atol=1e-5)
    assert len(set(table.columns)) == expected.shape[1]


def test_rows_do_not_depend_on_grey_encoding():
    grey = create_noise(20, 20)
    encodings = [grey, np.dstack([grey] * 3), grey.astype(np.uint16) * 257, grey / 255]
    rows = extract_rows(encodings, method="haralick", job=Job(on_note=lambda _: None))
    assert (rows == rows[0]).all()


def test_high_bit_depth_images_share_one_reported_range():
    dim, warnings = create_noise(20, 20).astype(np.uint16), []
    table = extract_features([dim, dim * 16], method="haralick", job=Job(on_note=warnings.append))
    assert "uint16 pixels as 0 to 4095" in warnings[0]
    assert table.settings["ranges"]["uint16"] == (0, 4095)
    single = extract_rows(dim, method="haralick", value_range=(0, 4095))
    assert np.array_equal(next(table.rows)[1], single[0])
    with pytest.raises(BadInputError, match="stream of uint16 images needs a range"):
        extract_features(iter([dim]), method="haralick")


def test_all_bands_are_used_and_band_mismatch_is_rejected():
    cube = create_noise(20, 20, 5)
    table = extract_features([cube, cube[..., :2]], method="haralick", measures=["asm"])
    assert table.columns[2:4] == ["band2_asm", "band2_asm_range"]
    selected = extract_rows(cube, method="haralick", measures=["asm"], bands=[2])
    assert np.array_equal(next(table.rows)[1][2:4], selected[0])
    with pytest.raises(BadFileError, match="has 2 bands, but the other images have 5"):
        next(table.rows)
    with pytest.raises(BadFileError, match="no band 6"):
        extract_rows(cube, method="paper", bands=[6])


def test_no_data_in_unused_band_is_ignored():
    cube = create_noise(20, 20, 5) / 255
    cube[..., 4] = np.nan
    options = {"method": "haralick", "value_range": (0, 1)}
    assert np.array_equal(
        extract_rows(cube, bands=[1], **options), extract_rows(cube[..., 0], **options)
    )


def test_stream_is_lazy_and_may_reuse_its_buffer():
    def generate_frames():
        frame = np.empty((40, 40), np.uint8)
        for seed in range(10**9):
            frame[:] = create_noise(40, 40, seed=seed)
            yield frame

    rows = extract_features(generate_frames(), method="haralick").rows
    for expected in extract_rows(
        [create_noise(40, 40, seed=seed) for seed in (0, 1)], method="haralick"
    ):
        assert np.array_equal(next(rows)[1], expected)


def test_csv_jsonl_and_hdf5_outputs_are_equal(files):
    expected = extract_rows(files, method="haralick")
    for out in ("t.csv", "t.jsonl", "t.h5"):
        assert execute_command(["features", *files, "--method", "haralick", "--out", out]) == 0
    with open("t.csv", newline="", encoding="utf-8") as file:
        header, *lines = csv.reader(file)
    assert [line[0] for line in lines] == ["'=1+1.png", *files[1:]]
    assert np.array_equal(np.array([line[1:] for line in lines], float), expected)
    with open("t.jsonl") as file:
        objects = list(map(json.loads, file))
    assert [list(record) for record in objects] == [header] * 3
    assert [list(record.values()) for record in objects] == [
        [name, *row] for name, row in zip(files, expected, strict=True)
    ]
    with h5py.File("t.h5") as file:
        assert file["paths"].asstr()[:].tolist() == files
        assert file["columns"].asstr()[:].tolist() == header[1:]
        assert np.array_equal(file["features"], expected)
        assert json.loads(file.attrs["settings"])["levels"] == 32


@pytest.mark.parametrize("out", ["t.csv", "t.jsonl", "t.h5"])
def test_non_utf8_name_and_empty_table_are_written(files, out):
    os.rename(files[0], name := os.fsdecode(b"\xff.png"))
    assert write_features(extract_features(name, method="paper"), out) == 1
    table = extract_features(create_noise(1, 9), method="paper", job=Job(on_problem=lambda _: None))
    assert write_features(table, out) == 0


def test_no_data_gives_null_and_bad_file_is_reported(files, capsys):
    tifffile.imwrite("gaps.tif", np.full((9, 9), np.nan, np.float32))
    open("empty.png", "w").close()
    command = ["features", "empty.png", "gaps.tif", "--method", "haralick", "--json"]
    assert execute_command(command) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["contrast"] is None
    assert printed.err.count("empty.png") == 1


def test_model_option_uses_model_descriptor(files, capsys):
    model = train(
        {"a": [create_noise(8, 8)], "b": [create_noise(8, 8) // 9]}, job=Job(on_note=print)
    )
    model.save("model.h5")
    capsys.readouterr()
    assert execute_command(["features", files[0], "--model", "model.h5"]) == 0
    header, _ = capsys.readouterr().out.splitlines()
    assert header.count(",") == 2 * len(model.descriptor.names)
    assert execute_command(["features", files[0], "--model", "model.h5", "--out", "model.h5"]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out image.h5", "also an input"),
        ("--out t.xlsx", "must end in"),
        ("--levels 8", "levels cannot be chosen"),
        ("--method paper --measures asm", "measures cannot be chosen"),
        ("--method haralick --range 5,1", "low < high"),
        ("--method gabor", "require --window"),
        ("--window 5", "one image and --out"),
        ("--window 5 --out m.png", "use .tif"),
        ("--window 5 --out image.h5", "also an input"),
        ("--window 5 --out m.h5 --method paper", "haralick or gabor"),
    ],
)
def test_invalid_options_print_one_line_and_write_nothing(files, capsys, options, message):
    with h5py.File("image.h5", "w") as file:
        file["image"] = create_noise(20, 20)
    before = {name: os.stat(name).st_mtime_ns for name in os.listdir()}
    assert execute_command(["features", "image.h5", *options.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert before == {name: os.stat(name).st_mtime_ns for name in os.listdir()}


def test_empty_directory_raises(tmp_path):
    with pytest.raises(BadInputError, match="no image"):
        extract_features(tmp_path)
