"""Check that models and indexes built on x86-64 give the same results on ARM, and the reverse.

The arguments are a command that starts an aarch64 Python with hexsym's dependencies;
tools/check-arm supplies it. Each architecture builds every artifact, then queries both copies.
"""

import json
import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from hexsym.backbone.registry import resolve_checkpoint
from hexsym.images.samples import cloth, write_samples

PROJECT = Path(__file__).resolve().parent.parent
PYTHON_COMMANDS = {"x86_64": [sys.executable], "aarch64": sys.argv[1:]}

INFERENCE_TOLERANCE = 0.002
"""The maximum difference when both architectures read the same artifact."""
TRAINING_TOLERANCES = {"query": 0.05, "classify": INFERENCE_TOLERANCE, "inspect": 0.5}
"""The maximum difference when each builds its own, by first query command. Training amplifies
rounding errors, most of all in an MLP with three images. Predicted labels must always be equal.
"""

# Each artifact's name, its build command and its query commands. The slowest come first.
ARTIFACT_COMMANDS = {
    "cloth-backbone.h5": (
        "train few/cloth --backbone weights.safetensors",
        "inspect few/parts",
        "classify few/parts/hole.png",
    ),
    "photos.index": (
        "index few/photos",
        "query queries/similar.jpg -k 99",
        "locate queries/crop.jpg",
        "index few/photos queries/similar.jpg",
        "query queries/similar.jpg -k 99",
    ),
    "photos-backbone.index": (
        "index fewest/photos --backbone weights.safetensors",
        "query queries/similar.jpg -k 99",
    ),
    "surfaces.h5": ("train few/textures", "classify frames", "map few/scene.png --out {own}.png"),
    "cloth.h5": ("train few/cloth", "inspect few/parts"),
}
# The emulator takes seconds per image, so artifacts are built from a few of the samples.
SUBSETS = {
    "few/textures": ("textures", "*/*-0[1-4].png"),
    "few/photos": ("photos", "*/*-[1-3].jpg"),
    "fewest/photos": ("photos", "[bm]*/*-[1-2].jpg"),
}
# Starting Python is slow there too, so one process runs all the commands of an artifact.
RUNNER_SCRIPT = """
import platform, sys
from hexsym.cli.main import execute_command
assert platform.machine() == sys.argv[1], platform.machine()
for line in sys.argv[2:]:
    if execute_command([*line.split(), "--json"]):
        sys.exit(f"failed: hexsym {line}")
    print("\\f")
"""


def run_commands(architecture: str, command_lines: list[str]) -> list[list[dict]]:
    """Run hexsym commands on one architecture, and return the JSON records of each."""
    command = [*PYTHON_COMMANDS[architecture], "-c", RUNNER_SCRIPT, architecture, *command_lines]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{process.stderr}Status {process.returncode} on {architecture}.")
    return [
        list(map(json.loads, output.splitlines())) for output in process.stdout.split("\f\n")[:-1]
    ]


def write_inputs() -> None:
    write_samples(".")
    os.symlink(resolve_checkpoint("mobilenet"), "weights.safetensors")
    for subset, (directory, pattern) in SUBSETS.items():
        for path in Path(directory).glob(pattern):
            destination = Path(subset, path.relative_to(directory))
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, destination)
    Image.open("scene.png").crop((0, 0, 256, 192)).save("few/scene.png")
    patches = {f"cloth/good/{seed}": (seed, None) for seed in range(3)}
    for name, (seed, defect) in (
        patches | {"parts/good": (3, None), "parts/hole": (4, "hole")}
    ).items():
        pixels, mask = cloth(seed, defect)
        y, x = np.argwhere(mask)[0] - 24 if defect else (0, 0)
        os.makedirs(os.path.dirname(f"few/{name}"), exist_ok=True)
        Image.fromarray(pixels[y : y + 64, x : x + 64]).save(f"few/{name}.png")


def collect_results(name: str) -> dict[tuple[str, str], list]:
    """Return the query results of artifact ``name``, by (build, query) architecture."""
    build_command, *query_commands = ARTIFACT_COMMANDS[name]
    option = "--index" if name.endswith(".index") else "--model"
    for build_architecture in PYTHON_COMMANDS:
        run_commands(
            build_architecture, [f"{build_command} {option} {build_architecture}-{name} --jobs 1"]
        )
    results = {}
    for query_architecture in PYTHON_COMMANDS:
        copies = {
            build_architecture: f"{build_architecture}-{query_architecture}-{name}"
            for build_architecture in PYTHON_COMMANDS
        }
        command_lines = []
        for build_architecture, copy_name in copies.items():
            (shutil.copytree if option == "--index" else shutil.copy)(
                f"{build_architecture}-{name}", copy_name
            )
            command_lines += [
                f"{command.format(own=copy_name)} {option} {copy_name} --jobs 1"
                for command in query_commands
            ]
            command_lines.append(f"check {option} {copy_name}")
        outputs = iter(run_commands(query_architecture, command_lines))
        for build_architecture, copy_name in copies.items():
            results[build_architecture, query_architecture] = [
                dict(extract_values(command, next(outputs), copy_name))
                for command in query_commands
            ]
            next(outputs)
    return results


def extract_values(command: str, records: list[dict], copy_name: str):
    """Yield (key, value) for every output of ``command`` that must agree across architectures."""
    if command.startswith("map"):
        yield "labels", np.asarray(Image.open(f"{copy_name}.png")).tobytes()
    elif command.startswith("index"):
        yield from ((key, records[0][key]) for key in ("added", "unchanged"))
    elif command.startswith("inspect"):  # The regions of a faint anomaly may differ.
        yield from flatten_json([(result["flawed"], result["score"]) for result in records], "")
    elif command.startswith("query"):  # Images with almost equal scores may swap ranks.
        yield from ((match["path"], match["score"]) for match in records[0]["results"])
    else:
        yield from flatten_json(records, "")


def flatten_json(value: object, path: str):
    if isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten_json(child, f"{path}/{key}")
    else:
        yield path, value


def find_max_difference(first: dict, second: dict) -> tuple[float, str]:
    """Return the maximum difference, relative for numbers above 1, and its key."""

    def compute_difference(left: object, right: object) -> float:
        if isinstance(left, float) and isinstance(right, float):
            return abs(left - right) / max(1, abs(left))
        return 0 if left == right else math.inf

    return max((compute_difference(first.get(key), second.get(key)), key) for key in first | second)


def main() -> int:
    os.environ |= {
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": f"{PROJECT}:{PROJECT / 'index'}",
        # Compiling NumPy's modules anew in each emulated process would take most of the time.
        "PYTHONPYCACHEPREFIX": os.path.abspath("bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    write_inputs()
    (host, arm), failure_count = PYTHON_COMMANDS, 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, results in zip(
            ARTIFACT_COMMANDS, pool.map(collect_results, ARTIFACT_COMMANDS), strict=True
        ):
            for title, first, second, tolerance in (
                ("built on x86-64", (host, host), (host, arm), INFERENCE_TOLERANCE),
                ("built on ARM", (arm, host), (arm, arm), INFERENCE_TOLERANCE),
                (
                    "built on each",
                    (host, host),
                    (arm, arm),
                    TRAINING_TOLERANCES[ARTIFACT_COMMANDS[name][1].split()[0]],
                ),
            ):
                difference, key = max(
                    map(find_max_difference, results[first], results[second], strict=True)
                )
                failure_count += (failed := not difference <= tolerance)
                detail = f", in {key}: more than {tolerance}" if failed else ""
                print(
                    f"{name}, {title}: the architectures differ by {difference:.1g}{detail}",
                    flush=True,
                )
    return bool(failure_count)


with TemporaryDirectory() as scratch:
    os.chdir(scratch)
    sys.exit(main())
