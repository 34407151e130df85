"""`framefeed bench`: speed on the user's own data, where the time goes, and what would help."""

from functools import partial
from typing import Annotated, Any

import typer

from framefeed.cli import options
from framefeed.cli.terminal import print_json, print_table, say
from framefeed.errors import BadValueError, counted
from framefeed.integrations.lerobot.speed import measure_lerobot
from framefeed.progress import progress
from framefeed.tools.bench import measure_speed
from framefeed.tools.opening import open_inspector
from framefeed.tools.workloads import Settings, byte_size


def bench(
    source: options.SourceArgument,
    batch_size: Annotated[int, typer.Option(min=1, max=4096)] = 32,
    window: Annotated[int, typer.Option(min=1, max=256, help="Frames of each camera in a sample.")] = 1,
    actions: Annotated[int, typer.Option(min=1, max=4096, help="Action steps in a sample.")] = 100,
    image_size: options.ImageSize = None,
    augment: options.AugmentOption = None,
    seconds: Annotated[float, typer.Option(help="The length of each measurement.")] = 3,
    compare: Annotated[bool, typer.Option(help="Measure lerobot too, if it is installed.")] = True,
    decode_parallelism: options.Parallelism = None,
    camera: options.Cameras = None,
    tolerance_s: options.Tolerance = 1e-4,
    frames_by: options.FramesBy = "time",
    storage_option: options.StorageOptions = None,
    revision: options.Revision = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure speed, and find the setting that helps most. Gives the wait, memory and each stage's time."""
    if not 0 < seconds <= 3600:
        raise BadValueError(f"--seconds must be above 0 and at most 3600, not {seconds}.")
    settings = Settings(batch_size, window, actions, options.parse_size(image_size), seconds, augment)
    read_options = options.read_options(
        camera, storage_option, revision, frames_by, tolerance_s, decode_parallelism
    )
    report = measure_speed(
        partial(open_inspector, source, read_options),
        settings,
        measure_lerobot if compare else None,
        progress,
    )
    if as_json:
        print_json(report)
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    sample = f"{counted(len(report['cameras']), 'camera')} x {counted(report['window'], 'frame')}"
    threads = counted(report["threads"], "thread")
    augmented = f", augmented by {report['augment']}" if report["augment"] else ""
    say(f"{report['source']}: batches of {report['batch_size']}, {sample}, {threads}{augmented}")
    say()
    say(f"Speed        {report['samples_per_s']:,.0f} samples/s")
    say(f"First batch  {report['first_batch_s']:.2f} s after opening")
    say(f"Peak memory  {byte_size(report['peak_memory_bytes'])}")
    pictures = report["packets_per_sample"]
    say(f"Decoded      {pictures:g} picture{'s' * (pictures != 1)} a sample")
    if (peer := report["lerobot"]) and "skipped" in peer:
        say(f"lerobot      not measured: {peer['skipped']}")
    elif peer:
        ratio = report["samples_per_s"] / max(peer["samples_per_s"], 0.1)
        speed = f"{peer['samples_per_s']:,.0f} samples/s with num_workers={peer['num_workers']}"
        say(f"lerobot      {speed}; framefeed runs at {ratio:.1f}x")
        if (share := peer.get("transforms_share", 0)) >= 0.5:
            say(f"             Its transforms are the slow part: they take {share:.0%} of a sample's time.")
    say()
    stages = report["stage_ms_per_batch"]
    rows = ([stage, f"{ms:.2f}", f"{ms / sum(stages.values()):.0%}"] for stage, ms in stages.items())
    print_table(["stage, on one thread", "ms a batch", "share"], rows)
    if report["transforms_are_slowest"]:
        say("The transforms, in deliver, are the slow part. A smaller --image-size makes them quicker.")
    say()
    rows = (
        [f"{each['setting']}: {each['price']}", f"{each['samples_per_s']:,.0f}", f"{each['gain']:.1f}x"]
        for each in report["trials"]
    )
    print_table(["setting", "samples/s", "gain"], rows)
    say()
    best = report["best_setting"]
    say(f"What helps most: {best}." if best else "None of these helps much.")
