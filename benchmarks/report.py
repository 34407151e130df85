"""Write the results into the tables of the docs, and draw the README's chart."""

import json
import re
from collections import defaultdict
from pathlib import Path

import bags_speed
import chart
import clips
import datasets_speed
import derived_columns
import droid
import hdf5_speed
import images
import kernel
import look_ahead
import mixture
import recordings
import remote
import rlds_speed
import table_formats
import training
import videos_speed
import zarr_speed
from harness import RESULTS
from tables import markdown, seconds

DOCS = Path(__file__).parents[1] / "docs"


def rows_of(name):
    return json.loads((RESULTS / f"{name}.json").read_text())["rows"]


def machine():
    """A sentence for each machine that the results come from, since the pages name none themselves."""
    parts = defaultdict(list)
    for path in sorted(RESULTS.glob("*.json")):
        if path.stem not in ("gpu", "gpu_training", "cores"):  # These have no table.
            described = json.loads(path.read_text())["machine"]
            parts["{cores} cores of {cpu}, with Python {python}".format(**described)].append(path.stem)
    if len(parts) == 1:
        return f"All figures in the manual are from {next(iter(parts))}."
    return " ".join(f"Those of {', '.join(names)} are from {each}." for each, names in parts.items())


def costs(rows):
    keys = ("workers", "first_batch_ms", "cpu_ms_a_sample", "peak_pss_mb")
    cells = [
        [name, who, *(f"{rows[name][who][key]:g}" for key in keys)]
        for name in ("act", "window")
        for who in ("framefeed", *datasets_speed.PEERS)
    ]
    return markdown(
        ["Workload", "Reader", "Workers", "First batch, ms", "CPU ms a sample", "Peak PSS, MB"], cells
    )


def videos(rows):
    four, opening = rows["four frames of a GOP over its last alone"], rows["opening one hour, ms"]
    return (
        f"{videos_speed.table(rows)}\n\nFour frames of one GOP take {four['h264']}× (H.264) and "
        f"{four['hevc']}× (HEVC) the time of the last alone.\n"
        f"Opening a one-hour MP4 takes {opening['median']} ms."
    )


def mixing(rows):
    header = [
        "Shuffle",
        "Episodes in a batch",
        "In 50 batches",
        "Share within 1 s of a batch mate",
        "Batches between adjacent frames",
    ]
    return markdown(
        header, [[name, *row.values()] for name, row in rows.items() if "episodes_in_a_batch" in row]
    )


def openpi(rows):
    return markdown(
        ["Reader", "CPU ms a sample"], [[who, seconds(ms, 1)] for who, ms in rows["cpu_ms"].items()]
    )


def main():
    datasets, sizes = rows_of("datasets"), rows_of("scale")
    sections = {
        "machine": machine(),
        "datasets": datasets_speed.table(datasets),
        "costs": costs(datasets),
        "videos": videos(rows_of("videos")),
        "clips": clips.table(rows_of("clips")),
    }
    sections |= droid.tables(rows_of("droid")) | {"mixing": mixing(sizes)}
    sections |= training.tables(rows_of("training"))
    sections["mixture"] = mixture.table(rows_of("mixture"))
    sections |= kernel.tables(rows_of("kernel"))
    s3, mcap = rows_of("remote"), rows_of("recordings")
    sections |= {"remote": remote.rates_table(s3), "first_batch": remote.first_batch_table(s3)}
    sections |= {"recordings": recordings.peers_table(mcap), "lengths": recordings.lengths_table(mcap)}
    sections["opening"] = recordings.opening_table(mcap)
    sections["bags"] = bags_speed.table(rows_of("bags"))
    sections["tables"] = table_formats.table(rows_of("table_formats"))
    sections["zarr"] = zarr_speed.table(rows_of("zarr_speed"))
    sections["look_ahead"] = look_ahead.table(rows_of("look_ahead"))
    sections["images"] = images.table(rows_of("images"))
    sections["derived"] = derived_columns.tables(rows_of("derived_columns"))
    sections["openpi"] = openpi(rows_of("openpi_speed"))
    sections |= hdf5_speed.tables(rows_of("hdf5_speed"))
    sections |= rlds_speed.tables(rows_of("rlds_speed"))
    pattern = re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.S)
    for page in DOCS.glob("*.md"):
        # Python-Markdown takes a line straight after a table for one more row.
        page.write_text(pattern.sub(lambda m: f"{m[1]}{sections[m[2]]}\n\n{m[3]}", page.read_text()))
    (DOCS / "ratios.svg").write_text(chart.svg(rows_of("training"), datasets))


if __name__ == "__main__":
    main()
