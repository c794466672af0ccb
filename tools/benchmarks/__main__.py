"""Time hexsym against baseline libraries, and print the results as Markdown tables."""

import argparse
import importlib
from pathlib import Path

from benchmarks.harness import Row

AREAS = sorted(
    path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if path.stem != "harness"
)


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:.{(value < 100) + (value < 10)}f} {unit}"


def format_cells(row: Row) -> list[str]:
    ratio = row.baseline_seconds / row.seconds if row.seconds and row.baseline_seconds else None
    is_missed = ratio and row.target_ratio and ratio < row.target_ratio
    return [
        row.description,
        format_duration(row.seconds),
        f"{row.baseline}: {format_duration(row.baseline_seconds)}"
        if row.baseline_seconds
        else row.baseline,
        f"{ratio:.{(ratio < 20) + (ratio < 1)}f}×" if ratio else "",
        f"{row.target_ratio:g}×{' **missed**' if is_missed else ''}" if row.target_ratio else "",
        f"{row.peak_mib:.0f}" if row.peak_mib is not None else "",
        row.details,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    parser.add_argument("data", type=Path, help="the data directory (see docs/figures/README.md)")
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"any of {', '.join(AREAS)}")
    parser.add_argument("--quick", action="store_true", help="skip the largest inputs")
    args = parser.parse_intermixed_args()
    if unknown := set(args.areas) - set(AREAS):
        parser.error(f"unknown area: {', '.join(sorted(unknown))}")
    for area in args.areas or AREAS:
        print(f"\n### {area}\n\n| Task | hexsym | Baseline | Ratio | Target | Peak MiB | Details |")
        print("|---|--:|---|--:|--:|--:|---|")
        for row in importlib.import_module(f"benchmarks.{area}").run_benchmarks(
            args.data, args.quick
        ):
            print(f"| {' | '.join(format_cells(row))} |", flush=True)


main()
