"""Write one HTML file that shows what a run has learned, or compares several."""

import argparse
import sys

from jaxrl.errors import InputError
from jaxrl.metrics.progress import printable
from jaxrl.storage.paths import locate_workdir


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        action="append",
        required=True,
        help="a running or finished run; repeat it to overlay several",
    )
    parser.add_argument(
        "--output", metavar="FILE", help="by default report.html in the first workdir"
    )


def run(flags: argparse.Namespace) -> None:
    if flags.overrides:
        name = next(iter(flags.overrides))
        raise InputError(f"A report shows runs as they are stored, and takes no --config.{name}.")
    if not all(flags.workdir):
        raise InputError("--workdir is empty.")
    if flags.output is not None and not flags.output.lower().endswith((".html", ".htm")):
        raise InputError(f"--output={flags.output} must name a file that ends in .html.")
    from jaxrl.report.page import write_report

    workdirs = [locate_workdir(workdir) for workdir in flags.workdir]
    output = locate_workdir(flags.output) if flags.output else workdirs[0] / "report.html"
    write_report(workdirs, output)
    print(printable(f"wrote {output}"), file=sys.stderr)
