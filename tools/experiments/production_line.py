"""Camera fault checks, defect areas and defect types on the sets in DATA/parts and DATA/flaws.

usage: tools/experiment production_line DATA faults|defects [SET...]
"""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import hexsym
from hexsym.features.pixel_format import PixelFormat
from hexsym.images.raster import open_raster
from hexsym.inspection.camera_faults import FrameLimits, measure_frame

_SPLIT_COUNT, _DEGRADED_COUNT, _NORMAL_COUNT, _EXAMPLES_PER_TYPE = 20, 6, 30, 5
_DEGRADATIONS = {
    "exposure × 0.3": lambda image: image.point(lambda value: 0.3 * value),
    "blur σ 2": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "blur σ 4": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
    "noise σ 25": lambda image: np.uint8(np.random.default_rng(0).normal(image, 25).clip(0, 255)),
    "grey": lambda image: image.convert("L"),
    "BGR": lambda image: np.atleast_3d(image)[..., ::-1],
}


def report_faults(directory):
    """Print the false fault rate over random splits, and the faults found in degraded frames."""
    paths = sorted(directory.glob("**/good/*"))
    pixels = PixelFormat(len(Image.open(paths[0]).getbands()))
    rows = np.array([measure_frame(open_raster(path), pixels) for path in paths])
    # The views of one part, named PART-VIEW, stay together in the order.
    parts = np.unique([path.with_name(path.name.split("-")[0]) for path in paths], return_inverse=1)
    cells = []
    for count in 4, 20, min(80, 2 * len(paths) // 3):
        faults = []
        for seed in range(_SPLIT_COUNT):
            order = np.random.default_rng(seed).permutation(len(paths))[parts[1]].argsort()
            limits = FrameLimits.fit(rows[order[:count]])
            faults += [bool(limits.find_fault(row)) for row in rows[order[count:]]]
        cells.append(f"false faults from {count}: {np.mean(faults):.2%}")
    for name, degrade in _DEGRADATIONS.items():
        images = (degrade(Image.open(paths[index])) for index in order[-_DEGRADED_COUNT:])
        faults = [limits.find_fault(measure_frame(open_raster(x), pixels)) for x in images]
        cells.append(f"{name}: {dict(Counter(fault.cause for fault in faults if fault))}")
    print(directory.name, *cells, sep="; ", flush=True)


def find_defects(directory):
    """Yield the path, type and mask of each anomalous image that has a mask."""
    for path in sorted([*directory.glob("test/*/*"), *directory.glob("flawed/*")]):
        defect_type = path.parent.name
        masks = list(directory.glob(f"ground_truth/{defect_type}/{path.stem}*.png"))
        if defect_type == "flawed":
            defect_type = path.stem.split("-")[0].rstrip("0123456789")
            masks = [directory / "masks" / f"{path.stem}.png"]
        if masks:
            yield path, defect_type, masks[0]


def report_defects(directory):
    """Print how often the worst defect has the right type, and its area relative to the mask's."""
    counts, cases, is_right, ratios = Counter(), [], [], []
    with tempfile.TemporaryDirectory() as work:
        for path, defect_type, mask in find_defects(directory):
            counts[defect_type] += 1
            if counts[defect_type] > _EXAMPLES_PER_TYPE:
                cases.append((path, defect_type, mask))
                continue
            for name, source in ("flawed", path), ("masks", mask):
                (target := Path(work, name, defect_type)).mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target / f"{path.stem}{source.suffix}")
        normal = sorted([*directory.glob("train/good/*"), *directory.glob("good/*")])
        normal = normal[:: len(normal) // _NORMAL_COUNT][:_NORMAL_COUNT]
        examples = {name: Path(work, name) for name in ("flawed", "masks")}
        model = hexsym.train({"good": normal}, **examples, false_alarms=0.2)
    for path, defect_type, mask_path in cases:
        [result], mask = hexsym.inspect(path, model), np.asarray(Image.open(mask_path).convert("L"))
        if overlapping := [defect for defect in result.flaws if mask[defect.box.slices].any()]:
            is_right.append(overlapping[0].type == defect_type)
            areas = [(d.area, result.mask()[d.box.slices].sum()) for d in overlapping]
            ratios.append(np.sum(areas, axis=0) / np.count_nonzero(mask))
    print(
        f"{directory.name}: {len(ratios)} of {len(cases)} located; {np.mean(is_right):.0%} have "
        f"the right one of {len(counts)} types; quartiles of the area ratio, as measured and by "
        f"cells alone: {np.quantile(ratios, [0.25, 0.5, 0.75], axis=0).T.round(2).tolist()}",
        flush=True,
    )


def main(arguments):
    data, task, *names = arguments
    for directory in sorted([*Path(data).glob("parts/*/"), *Path(data).glob("flaws/*/")]):
        if not names or directory.name in names:
            {"faults": report_faults, "defects": report_defects}[task](directory)
