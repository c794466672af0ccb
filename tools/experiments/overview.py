"""Draw the README's figure: the results of the demo's commands on the demo's images."""

import argparse
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

import hexsym
from hexsym.display.drawing import Cell, save_picture, sheet, stack_images
from hexsym.images.palette import get_class_colour
from hexsym.images.samples import write_samples

QUERY_COLOUR = get_class_colour(0)


def draw_overview(samples: Path) -> Image.Image:
    model = hexsym.train(samples / "textures")
    label_cells = [
        Cell(
            Image.open(prediction.path),
            [
                "unknown" if prediction.unknown else prediction.label,
                f"belief {prediction.belief:.2f}",
            ],
        )
        for prediction in hexsym.classify(samples / "frames", model)
    ]
    index, query_path, crop_path = (
        samples / "index",
        samples / "queries/similar.jpg",
        samples / "queries/crop.jpg",
    )
    hexsym.update_index(samples / "photos", index)
    match_cells = [
        Cell(Image.open(match.path), [f"score {match.score:.2f}"])
        for match in hexsym.query(query_path, index, k=2).results
    ]
    located = hexsym.locate(crop_path, index).results[0]
    source = Image.open(located.path)
    ImageDraw.Draw(source).polygon(list(located.corners), outline=QUERY_COLOUR, width=6)
    query_cells = [Cell(Image.open(query_path), ["a new picture"], QUERY_COLOUR), *match_cells]
    locate_cells = [
        Cell(Image.open(crop_path), ["a crop"], QUERY_COLOUR),
        Cell(source, ["its source and place"]),
    ]
    searches = [
        sheet(query_cells, side=156, title="hexsym query"),
        sheet(locate_cells, side=156, title="hexsym locate"),
    ]
    return stack_images(
        [
            sheet(label_cells, columns=7, side=110, title="hexsym classify"),
            stack_images(searches, horizontal=True),
        ]
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="tools/experiment overview", description=__doc__)
    parser.add_argument("out", help="the image to write, such as docs/overview.jpg")
    output_path = parser.parse_args(argv).out
    with tempfile.TemporaryDirectory() as samples:
        write_samples(samples)
        save_picture(draw_overview(Path(samples)), output_path)
