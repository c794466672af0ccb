"""Tests of localization and duplicate grouping, in Python and on the command line."""

import json
import shutil
import string

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

from hexsym.cli.main import execute_command
from hexsym.images.box import Box
from hexsym.retrieval.duplicates.detection import find_duplicates
from hexsym.retrieval.index.update import update_index
from hexsym.retrieval.localization.locator import locate, locate_files
from hexsym.runtime.errors import BadInputError, DamagedError
from hexsym.runtime.job import Job
from hexsym_index import Store


def make_dead_leaves(seed, size=(384, 256)):
    """Draw a dead leaves image: overlapping discs with the statistics of a photograph."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", (768, 512), "grey")
    draw = ImageDraw.Draw(image)
    for radius in np.sort(5 / np.sqrt(rng.uniform(0.002, 1, 1200)))[::-1]:
        draw.circle(rng.uniform(0, image.size).tolist(), radius, tuple(rng.integers(256, size=3)))
    return image.resize(size)


def make_letter(seed, lines):
    rng, image = np.random.default_rng(seed), Image.new("L", (620, 877), 255)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(12)
    draw.regular_polygon((95, 85, 45), 6, fill=40)
    draw.text((160, 45), "Hexagon & Daughters", 40, font_size=36)
    draw.text((160, 95), "7 Lattice Lane, Sixways\nTelephone 0123 456 789", 0, font)
    for line in range(lines):
        letters = rng.choice(list(string.ascii_lowercase + " " * 6), 84)
        draw.text((50, 175 + 14 * line), "".join(letters), 0, font)
    return image


def make_checkerboard(period):
    return Image.fromarray(np.uint8((np.indices((256, 384)) // period).sum(axis=0) % 2 * 200))


def add_watermark(image):
    watermarked = image.copy()
    for y in 20, 110, 200:
        ImageDraw.Draw(watermarked).text((60, y), "hexstock pictures", "white", font_size=30)
    return watermarked


def build_index(directory, images):
    (directory / "images").mkdir(exist_ok=True)
    for name, image in images.items():
        image.save(directory / "images" / name, quality=90)
    update_index(directory / "images", directory / "index")
    return directory / "index"


def get_file_name(location):
    return location.path.rpartition("/")[2]


def locate_sources(query, index, **options):
    return locate(np.asarray(query), index, **options).results


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("locating")
    (directory / "images").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = make_dead_leaves(20).transpose(Image.Transpose.ROTATE_90).resize((2816, 4224), 2)
    rotated.save(directory / "images" / "camera.jpg", exif=exif)
    images = {f"{seed}.jpg": make_dead_leaves(seed) for seed in range(4)}
    images |= {f"marked{seed}.jpg": add_watermark(make_dead_leaves(seed)) for seed in (10, 11)}
    images |= {f"page{lines}.png": make_letter(lines, lines) for lines in (3, 4, 30, 31)}
    images |= {
        "checks.png": make_checkerboard(16),
        "thumbnail.jpg": make_dead_leaves(21, (150, 100)),
    }
    index_path = build_index(directory, images)
    shutil.rmtree(directory / "images")  # Locating needs only the index.
    return index_path


@pytest.mark.parametrize(
    ("rotation", "mirrored", "scale"),
    [(0, False, 0.4), (30, False, 1), (-100, True, 1.5), (0, True, 1), (170, False, 0.7)],
)
def test_reports_scale_rotation_and_mirroring(index, rotation, mirrored, scale):
    query = ImageOps.mirror(make_dead_leaves(1)) if mirrored else make_dead_leaves(1)
    query = ImageOps.scale(query.rotate(rotation, Image.Resampling.BICUBIC, expand=True), scale)
    [location] = locate_sources(query, index)
    assert (get_file_name(location), location.mirrored, location.box) == (
        "1.jpg",
        mirrored,
        (0, 0, 384, 256),
    )
    assert location.turn == pytest.approx(rotation, abs=0.3)
    assert location.scale == pytest.approx(scale, rel=0.01)


@pytest.mark.parametrize(("x", "y", "scale"), [(0, 0, 1), (130, 90, 0.8), (262, 175, 3)])
def test_small_crop_is_located_within_one_pixel(index, x, y, scale):
    [location] = locate_sources(
        ImageOps.scale(make_dead_leaves(2).crop((x, y, x + 122, y + 81)), scale), index
    )
    assert get_file_name(location) == "2.jpg"
    assert location.box == pytest.approx((x, y, 122, 81), abs=1)
    assert location.corners[1] == pytest.approx((x + 122, y), abs=1)


def test_tolerates_border_caption_and_stretch(index):
    query = ImageOps.expand(
        make_dead_leaves(3, (430, 256)).point(lambda value: value * 1.2), 48, "white"
    )
    ImageDraw.Draw(query).text((10, 130), "SAMPLE 2468", "red", font_size=40)
    assert list(map(get_file_name, locate_sources(query, index))) == ["3.jpg"]


def test_fine_scales_find_image_inside_wide_border(index):
    [location] = locate_sources(ImageOps.expand(make_dead_leaves(3), (260, 170), "white"), index)
    assert (get_file_name(location), location.box) == ("3.jpg", (0, 0, 384, 256))
    assert location.corners[0] == pytest.approx((-260, -170), abs=2)


@pytest.mark.parametrize(
    ("rotation", "mirrored", "colour"),
    [(0, False, "white"), (25, False, "black"), (-130, True, "grey")],
)
def test_crop_is_located_inside_uniform_margin(index, rotation, mirrored, colour):
    crop = make_dead_leaves(2).crop((120, 70, 270, 190))
    crop = ImageOps.expand(ImageOps.mirror(crop) if mirrored else crop, 30, colour)
    query = crop.rotate(rotation, Image.Resampling.BICUBIC, expand=True, fillcolor=colour)
    [location] = locate_sources(ImageOps.scale(query, 2), index)
    assert (get_file_name(location), location.mirrored) == ("2.jpg", mirrored)
    assert location.box == pytest.approx((120, 70, 150, 120), abs=5)
    assert (location.turn, location.scale) == (
        pytest.approx(rotation, abs=0.5),
        pytest.approx(2, rel=0.02),
    )


def test_query_or_source_may_be_high_resolution(index):
    [location] = locate_sources(make_dead_leaves(20).crop((100, 50, 250, 150)), index)
    assert get_file_name(location) == "camera.jpg"
    assert location.box == pytest.approx((1100, 550, 1650, 1100), abs=6)
    [location] = locate_sources(make_dead_leaves(21, (3000, 2000)), index)
    assert (get_file_name(location), location.box) == ("thumbnail.jpg", (0, 0, 150, 100))
    assert location.scale == pytest.approx(20, rel=0.01)


def test_box_selects_image_within_screenshot(index):
    screen = make_dead_leaves(99, (1600, 1000))
    screen.paste(make_dead_leaves(0, (300, 200)), (900, 100))
    assert not locate_sources(screen, index)
    [location] = locate_sources(screen, index, box=Box(900, 100, 300, 200))
    assert (get_file_name(location), location.box) == ("0.jpg", (0, 0, 384, 256))
    assert location.scale == pytest.approx(300 / 384, rel=0.01)


@pytest.mark.parametrize(
    "make_query",
    [
        lambda: make_dead_leaves(50),
        lambda: add_watermark(make_dead_leaves(51)),
        lambda: make_letter(52, 30),
        lambda: make_letter(53, 3),
        lambda: make_letter(54, 4),
        lambda: make_dead_leaves(55).rotate(20, expand=True),
    ],
    ids=["photograph", "watermark", "letter", "three lines", "four lines", "in a margin"],
)
def test_unrelated_queries_have_no_source(index, make_query):
    located = locate(np.asarray(make_query()), index)
    assert (located.results, located.obstacle) == ((), None)


def test_pages_with_shared_letterhead_match_only_themselves(index):
    skewed = make_letter(30, 30).rotate(2, Image.Resampling.BICUBIC, fillcolor=255)
    assert list(map(get_file_name, locate_sources(skewed, index))) == ["page30.png"]
    assert list(map(get_file_name, locate_sources(make_letter(3, 3).reduce(2), index))) == [
        "page3.png"
    ]
    [location] = locate_sources(make_letter(31, 31).crop((40, 170, 440, 470)), index)
    assert location.box == pytest.approx((40, 170, 400, 300), abs=2)


def test_periodic_pattern_matches_only_as_whole_image(index):
    assert list(map(get_file_name, locate_sources(make_checkerboard(16).reduce(2), index))) == [
        "checks.png"
    ]
    assert locate(np.asarray(make_checkerboard(27)), index).obstacle.startswith("it repeats itself")


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [
        (np.full((200, 300), 90), "too little detail"),
        (np.random.default_rng(0).normal(128, 2, (300, 400)), "too little detail"),
        (np.indices((200, 250))[1], "too little detail"),
        (np.eye(1), "1 x 1 pixels it is too small"),
        (np.eye(12) * 255, "too small"),
        (np.eye(20, 3000) * 255, "too narrow"),
    ],
)
def test_unusable_query_reports_obstacle(index, query, expected_message):
    located = locate(np.uint8(query), index)
    assert not located.results
    assert expected_message in located.obstacle


def test_orphaned_codes_raise_damaged_error(index, tmp_path):
    index = shutil.copytree(index, tmp_path / "index")
    with Store(index, writable=True) as store:
        store.write(lambda txn: txn.table("sketches").drop())
    with pytest.raises(DamagedError, match="belongs to no image"):
        locate_sources(make_dead_leaves(0), index)


def test_k_below_one_is_rejected(index):
    with pytest.raises(BadInputError, match="k must be at least 1"):
        locate_sources(make_dead_leaves(0), index, k=0)


def test_cli_answers_every_query_and_reports_bad_files(index, tmp_path, capsys):
    make_dead_leaves(1).crop((20, 30, 220, 180)).save(tmp_path / "a.png")
    Image.new("L", (80, 80)).save(tmp_path / "b.png")
    (tmp_path / "c.png").write_text("no picture")
    command = ["locate", str(tmp_path), "--index", str(index), "--jobs", "1"]
    assert execute_command([*command, "--json"]) == 1
    out, err = capsys.readouterr()
    crop, blank = map(json.loads, out.splitlines())
    [location] = crop["results"]
    assert (location["box"], location["scale"], location["mirrored"]) == (
        [20, 30, 200, 150],
        1,
        False,
    )
    assert (blank["results"], blank["obstacle"]) == ([], "it has too little detail to locate")
    assert "c.png" in err
    execute_command(command)
    out = capsys.readouterr().out
    assert "20,30,200,150" in out
    assert "b.png: it has too little detail" in out


def test_cli_rejects_empty_directory_and_missing_index(index, tmp_path, capsys):
    assert execute_command(["locate", str(tmp_path), "--index", str(index)]) == 2
    assert "no images in" in capsys.readouterr().err
    assert execute_command(["locate", str(tmp_path), "--index", str(tmp_path / "none")]) == 2
    assert "no index" in capsys.readouterr().err


def test_shared_letterhead_or_watermark_creates_no_duplicates(index, capsys):
    assert execute_command(["duplicates", "--index", str(index), "--jobs", "1"]) == 0
    assert capsys.readouterr().out == "No copies found.\n"


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    original = make_dead_leaves(1)
    images = {
        "a.jpg": original,
        "a-twin.jpg": original,
        "half.png": original.reduce(2),
        "mirror.jpg": ImageOps.mirror(original.resize((300, 200))),
        "enlarged-crop.jpg": original.crop((50, 40, 320, 220)).resize((480, 320)),
        "tenth.jpg": original.crop((200, 100, 322, 181)),
        "other.jpg": make_dead_leaves(2),
    }
    return build_index(tmp_path_factory.mktemp("copies"), images)


def test_best_copy_is_first_and_each_member_is_classified(copies, capsys):
    files = {path: path.read_bytes() for path in copies.with_name("images").iterdir()}
    assert execute_command(["duplicates", "--index", str(copies), "--json", "--jobs", "1"]) == 0
    [group] = map(json.loads, capsys.readouterr().out.splitlines())
    members = [(member["kind"], member["width"], member["height"]) for member in group["members"]]
    assert members == [
        ("best", 384, 256),
        ("identical", 384, 256),
        ("edited", 300, 200),
        ("resized", 192, 128),
        ("enlarged", 480, 320),
        ("cropped", 122, 81),
    ]
    assert [member["mirrored"] for member in group["members"]] == [0, 0, 1, 0, 0, 0]
    assert [member["redundant"] for member in group["members"]] == [0, 1, 0, 0, 0, 0]
    assert [member["derived"] for member in group["members"]] == [0, 0, 0, 1, 0, 0]
    assert group["members"][-1]["box"] == pytest.approx([200, 100, 122, 81], abs=1)
    sizes = {str(path): len(content) for path, content in files.items()}
    assert all(member["bytes"] == sizes[member["path"]] for member in group["members"])
    assert files == {path: path.read_bytes() for path in files}
    execute_command(["duplicates", "--index", str(copies), "--jobs", "1"])
    out = capsys.readouterr().out
    assert "mirror.jpg  (it is mirrored)" in out
    assert "1 group: 1 redundant file " in out


def test_sources_rank_identical_then_sharp_and_upright(copies):
    images = copies.with_name("images")
    first, *others = locate(images / "half.png", copies).results
    assert (get_file_name(first), first.score) == ("half.png", 1)
    assert {"mirror.jpg", "enlarged-crop.jpg"} <= set(map(get_file_name, others))
    [best] = locate_sources(make_dead_leaves(1, (768, 512)), copies, k=1)
    assert len(best.image.paths) == 2
    assert best.score < 1


def test_results_are_independent_of_worker_count(copies):
    images = [copies.with_name("images")]
    assert list(locate_files(images, copies, job=Job(workers=2, solo_seconds=0))) == list(
        locate_files(images, copies)
    )
    assert find_duplicates(copies, job=Job(workers=2, solo_seconds=0)) == find_duplicates(copies)


def test_panorama_does_not_chain_into_one_group(tmp_path):
    wide = make_dead_leaves(3, (768, 512))
    steps = {f"{n}.png": wide.crop((64 * n, 100, 64 * n + 256, 292)) for n in range(9)}
    groups = find_duplicates(build_index(tmp_path, steps))
    offsets = [[int(get_file_name(copy)[0]) for copy in group] for group in groups]
    assert len(offsets) >= 2
    assert all(max(group) - min(group) <= 4 for group in offsets)
    assert not any(copy.redundant for group in groups for copy in group)
    listed = [offset for group in offsets for offset in group]
    assert len(set(listed)) == len(listed)


def test_many_copies_form_one_group(tmp_path):
    original = make_dead_leaves(4)
    images = {f"{n}.jpg": original.resize((384 - 15 * n, 256 - 10 * n)) for n in range(12)}
    [group] = find_duplicates(build_index(tmp_path, images))
    assert list(map(get_file_name, group)) == list(images)


def test_annotated_copy_is_not_best_despite_larger_file(tmp_path):
    plain = make_dead_leaves(5)
    plain.paste("skyblue", (0, 0, 384, 70))
    annotated = plain.copy()
    ImageDraw.Draw(annotated).text((20, 15), "PROOF", "black", font_size=24)
    [group] = find_duplicates(build_index(tmp_path, {"stamped.png": annotated, "plain.jpg": plain}))
    assert [(get_file_name(copy), copy.edited) for copy in group] == [
        ("plain.jpg", False),
        ("stamped.png", True),
    ]


def test_sharp_crop_is_not_redundant_to_thumbnail(tmp_path):
    large = make_dead_leaves(6, (768, 512))
    images = {"thumbnail.jpg": large.reduce(4), "crop.jpg": large.crop((0, 0, 600, 400))}
    [group] = find_duplicates(build_index(tmp_path, images))
    assert [copy.redundant for copy in group] == [False, False]
