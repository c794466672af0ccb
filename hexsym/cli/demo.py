"""``hexsym demo``: runs the main commands on generated images."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

from hexsym.cli.console import Console, format_box
from hexsym.cli.main import execute_command
from hexsym.images.samples import CROP_BOX, CROP_SOURCE, write_samples
from hexsym.runtime.errors import BadFileError, HexsymError

EXAMPLE = """
hexsym demo
hexsym demo playground/
"""

_STEPS = {
    "train {good} --model {inspector}": "Train an anomaly detector on 36 normal images of cloth.",
    "inspect {parts} --model {inspector} --overlay {marked}": (
        "Detect defects. Each directory name is the ground truth; boxes are x,y,width,height."
    ),
    "train {textures} --model {model}": "Train a classifier on six textures, 12 examples of each.",
    "classify {frames} --model {model}": (
        "Classify new images. Each file name is the ground truth; leopard is an unknown class."
    ),
    "map {scene} --model {model} --out {labels} --overlay {overlay}": (
        "Segment a scene. It is streamed in blocks, so it could be gigapixels."
    ),
    "index {photos} --index {index}": "Index 40 landscapes. A rerun processes only changed files.",
    "query {photo} --index {index} -k 5": "Retrieve images similar to a new one of mountains.",
    "locate {crop} --index {index}": "Find the source of a crop, which is {source} at {box}.",
}
_OUTPUT_PATHS = {
    "inspector": "cloth.h5",
    "marked": "marked",
    "model": "surfaces.h5",
    "labels": "labels.png",
    "overlay": "overlay.png",
    "index": "photos.index",
}
_SAMPLE_DIRECTORY = "samples"
_INPUT_PATHS = {
    # (sample path, placeholder for the user's data)
    "good": ("cloth/train", "PARTS"),
    "parts": ("cloth/test", "FRAMES"),
    "textures": ("textures", "EXAMPLES"),
    "frames": ("frames", "FRAMES"),
    "scene": ("scene.png", "SCENE.tif"),
    "photos": ("photos", "~/Pictures"),
    "photo": ("queries/similar.jpg", "PHOTO.jpg"),
    "crop": ("queries/crop.jpg", "CROP.jpg"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", nargs="?", metavar="DIR", help="keep the samples and results in this directory"
    )


def run(args: argparse.Namespace, console: Console) -> None:
    samples = {key: f"{_SAMPLE_DIRECTORY}/{sample}" for key, (sample, _) in _INPUT_PATHS.items()}
    ground_truth = {"source": os.path.basename(CROP_SOURCE), "box": format_box(CROP_BOX)}
    with _prepare_directory(args.directory) as directory, contextlib.chdir(directory):
        console.print_line("# Generating sample cloth, textures and landscapes.")
        write_samples(_SAMPLE_DIRECTORY)
        for template, description in _STEPS.items():
            command = template.format(**samples, **_OUTPUT_PATHS)
            console.print_line()
            console.print_line(f"# {description.format(**ground_truth)}")
            console.print_line(f"$ hexsym {command}")
            sys.stdout.flush()
            _run_step(f"{command} --quiet" if args.quiet else command)
    console.print_line()
    if args.directory is None:
        console.print_line("No files were kept. To keep the images and maps: hexsym demo DIR")
    else:
        console.print_line(f"The files are in {directory}; see marked/ and overlay.png.")
    console.print_line()
    console.print_line("With your images (PARTS has normal images; EXAMPLES, class directories):")
    placeholders = {key: placeholder for key, (_, placeholder) in _INPUT_PATHS.items()}
    for template in _STEPS:
        console.print_line(f"  hexsym {template.format(**placeholders, **_OUTPUT_PATHS)}")


@contextlib.contextmanager
def _prepare_directory(directory: str | None) -> Iterator[str]:
    """Yield ``directory``, or a temporary one. Raise if the demo would overwrite a file in it."""
    if directory is None:
        with tempfile.TemporaryDirectory(prefix="hexsym-demo-") as temporary_directory:
            yield temporary_directory
        return
    for name in (_SAMPLE_DIRECTORY, *_OUTPUT_PATHS.values()):
        if os.path.lexists(os.path.join(directory, name)):
            raise BadFileError(directory, f"already contains {name}; use an empty directory")
    os.makedirs(directory, exist_ok=True)
    yield directory


def _run_step(command: str) -> None:
    status = execute_command(command.split())
    if status > 128:  # An interrupt or a closed pipe, which needs no message.
        raise SystemExit(status)
    if status:
        raise HexsymError(f"the demo stopped, because {command.split()[0]} failed")
