"""Fills the report's template, and writes the file."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2

from jaxrl.metrics.progress import printable
from jaxrl.report import excerpts, sources, timing
from jaxrl.report.folder import Folder
from jaxrl.report.layout import lay_out
from jaxrl.report.overview import Overview
from jaxrl.storage.failures import explained, explaining
from jaxrl.storage.paths import Location, write_atomically


def write_report(workdirs: Sequence[Location], output: Location) -> None:
    """Write one HTML page that compares the runs in `workdirs`."""
    workdirs = list(dict.fromkeys(workdirs))
    runs = []
    for name, path in zip(_names(workdirs), workdirs, strict=True):
        try:
            runs.append(Overview(name, Folder.read(path)))
        except OSError as error:
            raise explained(f"Cannot read {error.filename or path}", error) from error
    page = printable(_render(runs)).encode()
    with explaining(f"Cannot write {output} (see --output)"):
        write_atomically(output, page)


def _names(workdirs: Sequence[Location]) -> list[str]:
    """The runs' names: as few of their paths' last parts as tell them apart."""
    paths = [str(path).split("/") for path in workdirs]
    for depth in range(1, max(map(len, paths)) + 1):
        names = ["/".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            break
    return names


def _render(runs: Sequence[Overview]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "duration": _duration, "sha256": _sha256}
    assets = resources.files(__package__) / "assets"
    folders = [run.folder for run in runs]
    layout = lay_out(
        [run.curves() for run in runs],
        set_names=list(dict.fromkeys(name for folder in folders for name in folder.set_names)),
        source_names=[name for folder in folders for name in folder.source_names],
        best_steps={i: f.best_step for i, f in enumerate(folders) if f.best_step is not None},
    )
    settings = {
        name: [_setting(run, name) for run in runs] for each in runs for name in each.settings
    }
    return environment.get_template("report.html").render(
        style=(assets / "report.css").read_text("utf-8"),
        script=(assets / "report.js").read_text("utf-8"),
        runs=runs,
        layout=layout,
        settings=settings,
        differences={name: values for name, values in settings.items() if len(set(values)) > 1},
        limits={"samples": excerpts, "sources": sources, "timing": timing},
    )


def _setting(run: Overview, name: str) -> str:
    return json.dumps(run.settings[name], ensure_ascii=False) if name in run.settings else "absent"


def _number(value: Any, is_share: bool = False, digits: int = 4) -> str:
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "none"
    if is_share:
        return f"{100 * value:.{digits}g}%"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.{digits}g}"


def _duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:,.1f} min"
    return f"{seconds:,.1f} s"


def _sha256(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
