"""How near each loader keeps a GPU to the rate of a batch that stays on it, and with how many cores.

    python benchmarks/gpu_training.py [WORKLOAD ...]   # needs torch, psutil and the compiled kernel
    python benchmarks/gpu_training.py --stand-in       # checks this script on a CPU, and saves nothing

The policies get three cameras. lerobot's loader and its ACT take part if lerobot is installed. The pictures
are G1's where that dataset is at hand, and otherwise painted.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.metadata import distributions
from itertools import islice, repeat
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import numpy as np
import torch
from torch import nn

import framefeed as ff
import inputs
from gpu import card_name, textured_frames
from harness import Contender, cpu_s, in_rotation, save, shown, spread
from support import datasets
from support.media import decode_from_start, write_video
from tables import markdown

CAMERAS = tuple(f"observation.images.{name}" for name in ("top", "left", "right"))
ACTION_STEPS, JOINTS = 50, 3
HAS_LEROBOT = any(distributions(name="lerobot"))
RESIDENT = "resident"


class Scale(NamedTuple):
    stand_in: bool
    size: tuple[int, int]
    small_side: int
    episodes: tuple[int, ...]
    batch: int
    channels: int
    workers: tuple[int, ...]
    rounds: int
    pass_s: float


CORES = len(os.sched_getaffinity(0))
# The frames of the full dataset take ten times the memory of look-ahead.
FULL = Scale(False, (480, 640), 224, (300,) * 28, 32, 64, (max(1, CORES // 2), CORES), 5, 3)
TINY = Scale(True, (64, 96), 32, (32,) * 2, 2, 2, (1,), 1, 0)


class Workload(NamedTuple):
    codec: str
    gop: int
    is_augmented: bool = False


WORKLOADS = {
    "resnet": Workload("av1", 2),
    "resnet-vla": Workload("av1", 2, is_augmented=True),
    "resnet-gop30": Workload("h264", 30),
    "act": Workload("av1", 2),
}


def footage(scale):
    return "G1" if inputs.G1.is_dir() and not scale.stand_in else "painted"


def dataset_root(workload, scale):
    """Every episode of every camera is a copy of one clip."""
    (height, width), length = scale.size, scale.episodes[0]

    def build(root):
        frames = textured_frames(length, scale.size)
        if footage(scale) == "G1":
            frames = islice(decode_from_start(inputs.g1_videos()[0]), length)
        clip = write_video(root / "clip.mp4", frames, workload.codec, gop=workload.gop, size=scale.size)

        def copy_clip(path, *_, **__):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(clip, path)

        with mock.patch.object(datasets, "write_video", copy_clip):
            datasets.make_dataset(root, "v3.0", scale.episodes, CAMERAS, size=scale.size, episodes_per_file=1)
        levels = {"mean": [[[0.5]]] * 3, "std": [[[0.25]]] * 3}
        datasets.edit_json(
            root / "meta/stats.json", lambda stats: stats.update(dict.fromkeys(CAMERAS, levels))
        )

    return inputs.built(f"gpu-{footage(scale)}-{workload.codec}-{workload.gop}-{width}x{height}", build)


def convolution(before, after, side=3, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, side, stride, side // 2, bias=False), nn.BatchNorm2d(after))


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.main = nn.Sequential(convolution(before, after, 3, stride), nn.ReLU(), convolution(after, after))
        self.shortcut = convolution(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, values):
        return (self.main(values) + self.shortcut(values)).relu()


def resnet_step(scale, place):
    """A training step of one ResNet-18 over all cameras. Like lerobot's, it waits for its loss."""
    widths = [scale.channels * each for each in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = convolution(3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], ACTION_STEPS * JOINTS)
    model = nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)
    model.to(place, memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=not scale.stand_in)

    def step(batch):
        images = torch.cat([batch[camera].to(place, non_blocking=True) for camera in CAMERAS])
        with torch.autocast(place, torch.bfloat16, enabled=not scale.stand_in):
            guess = model(images.contiguous(memory_format=torch.channels_last) / 255)
        guess = guess.view(len(CAMERAS), -1, ACTION_STEPS, JOINTS).mean(0)
        loss = (guess - batch["action"].to(place, non_blocking=True)).abs().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        loss.item()

    return step


def dataset_options(root):
    window = {"action": [n / 30 for n in range(ACTION_STEPS)]}
    return {"repo_id": "bench/gpu", "root": root, "delta_timestamps": window, "return_uint8": True}


def our_loader(root, is_augmented, scale, hardware_decode, look_ahead):
    options = dataset_options(root) | {"device": "cuda", "hardware_decode": hardware_decode}
    if is_augmented:
        augment = ff.Augment(crop_scale=(0.9, 0.9), brightness=0.3, contrast=0.4, saturation=0.5, hue=0.08)
        options |= {"image_size": (scale.small_side,) * 2, "augment": augment}
    dataset = ff.LeRobotDataset(**options)
    return dataset.to_dataloader(scale.batch, True, drop_last=True, look_ahead=look_ahead)


def lerobot_loader(root, is_augmented, scale, workers):
    from lerobot.datasets import LeRobotDataset
    from torchvision.transforms import v2

    crop = v2.RandomResizedCrop(scale.small_side, (0.9, 0.9), (scale.size[1] / scale.size[0],) * 2)
    transforms = v2.Compose([crop, v2.ColorJitter(0.3, 0.4, 0.5, 0.08)]) if is_augmented else None
    return torch.utils.data.DataLoader(
        LeRobotDataset(**dataset_options(root), image_transforms=transforms),
        scale.batch,
        True,
        drop_last=True,
        pin_memory=not scale.stand_in,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="fork",
    )


def endless(loader):
    while True:
        yield from loader


def open_resnet(state, workload, scale, is_resident, make_loader, *settings):
    """Returns one sample's pictures with no augmentation, for comparison."""
    if scale.stand_in:
        from support.stand_in_gpu import stand_in_gpu

        state["stack"] = ExitStack()
        state["stack"].enter_context(stand_in_gpu())
        torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    root = dataset_root(workload, scale)
    batches = endless(make_loader(root, workload.is_augmented, scale, *settings))
    state["batches"] = repeat(next(batches)) if is_resident else batches
    state["step"] = resnet_step(scale, "cpu" if scale.stand_in else "cuda")
    sample = make_loader(root, False, scale, *settings).dataset[21]
    return np.stack([sample[camera].cpu().numpy() for camera in CAMERAS])


def timed_pass(batches, scale, passes):
    """Yields batches for the caller to train on, and then appends the rate and the busy cores to `passes`."""
    # Workers deliver in waves. What any loader has made ahead is used up first, and whole waves are timed.
    wave = max(scale.workers)
    yield from islice(batches, 4 * wave)
    count, begin, begin_cpu_s = 0, time.perf_counter(), cpu_s()
    while count < 2 * wave or time.perf_counter() - begin < scale.pass_s:
        yield from islice(batches, wave)
        count += wave
    wall_s = time.perf_counter() - begin
    passes.append((count * scale.batch / wall_s, (cpu_s() - begin_cpu_s) / wall_s))


def resnet_pass(state, scale):
    passes = []
    for batch in timed_pass(state["batches"], scale, passes):
        state["step"](batch)
    torch.cuda.empty_cache()  # The other contenders share the card.
    return passes[0]


def run_resnet(workload, scale):
    loaders = {RESIDENT: (our_loader, "off", 0)}
    for route, mode in ({"": "auto"} if workload.gop == 2 else {", CPU": "off", ", auto": "auto"}).items():
        loaders[f"framefeed{route}, cold"] = our_loader, mode, 0
        loaders[f"framefeed{route}, look-ahead"] = our_loader, mode, "auto"
    if HAS_LEROBOT:
        loaders |= {f"lerobot, {each} workers": (lerobot_loader, each) for each in scale.workers}
    sample = ff.LeRobotDataset(**dataset_options(dataset_root(workload, scale)))[21]
    expected, runs = np.stack([sample[camera] for camera in CAMERAS]).astype(int), {}
    with ExitStack() as stack:
        processes = {name: stack.enter_context(Contender()) for name in loaders}
        for name, process in processes.items():
            found = process(open_resnet, workload, scale, name == RESIDENT, *loaders[name])
            if np.abs(found - expected).mean() > 2:
                raise SystemExit(f"{name} gave other pictures than framefeed gives on the CPU.")
            runs[name] = lambda _, process=process: process(resnet_pass, scale)
        return in_rotation(runs, scale.rounds)


class _MeasuredError(BaseException):
    """It ends lerobot's trainer."""


def train_act(state, root, scale, name, workers):
    """lerobot's own trainer cannot pause, so its passes follow one another."""
    from lerobot.scripts import lerobot_train

    from framefeed.cli.app import main

    passes = []

    def measured(loader):
        batches = endless(loader)
        if name == RESIDENT:  # The trainer changes the dict that it gets.
            batches = map(dict, repeat(next(batches)))
        for _ in range(scale.rounds):
            yield from timed_pass(batches, scale, passes)
        raise _MeasuredError

    arguments = ["--dataset.repo_id=bench/gpu", "--policy.type=act", "--policy.push_to_hub=false"]
    arguments += ["--trackio.enable=false", "--policy.pretrained_backbone_weights=null"]
    if scale.stand_in:
        from support.training import SMALL_ACT as arguments

        torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(lerobot_train, "cycle", measured),
        suppress(_MeasuredError),
    ):
        arguments = [*arguments, f"--dataset.root={root}", f"--output_dir={folder}/run", "--steps=100000"]
        arguments += [f"--batch_size={scale.batch}", f"--num_workers={workers}"]
        sys.argv = ["lerobot-train", *arguments, "--dataloader_multiprocessing_context=fork"]
        if workers:
            lerobot_train.main()
        else:
            main(["train", *arguments])
        raise RuntimeError("The trainer ended before it was measured.")
    return passes


def run_act(workload, scale):
    root, passes = dataset_root(workload, scale), {}
    loaders = {RESIDENT: 0, "framefeed train": 0} | {f"lerobot, {n} workers": n for n in scale.workers}
    for name, workers in loaders.items():
        with Contender() as process:
            passes[name] = process(train_act, root, scale, name, workers)
    return passes


def summary(passes):
    rates, cores = zip(*passes)
    return {"samples_per_s": spread(rates, 2), "cores": spread(cores)["median"]}


def table(rows):
    lines = []
    for workload, row in rows.items():
        for name, each in row["loaders"].items():
            share = each["samples_per_s"]["median"] / row["loaders"][RESIDENT]["samples_per_s"]["median"]
            lines.append([workload, name, shown(each["samples_per_s"]), f"{share:.0%}", each["cores"]])
    return markdown(["Workload", "Loader", "Samples/s", "Of resident", "Cores busy"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--stand-in", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}. Choose from {', '.join(WORKLOADS)}.")
    scale, card = (TINY, None) if options.stand_in else (FULL, card_name())
    rows = {}
    for name in options.workloads or WORKLOADS:
        if name == "act" and not HAS_LEROBOT:
            print("act is left out, since lerobot is not installed.")
            continue
        passes = (run_act if name == "act" else run_resnet)(WORKLOADS[name], scale)
        loaders = {loader: summary(each) for loader, each in passes.items()}
        rows[name] = {"gpu": card, "footage": footage(scale), "loaders": loaders}
        if card:  # Each workload is kept at once, in case a later one fails.
            save("gpu_training", rows, ["torch", "av"])
    print(table(rows))
    if not card:
        print("That was a stand-in on the CPU. These figures say nothing about any GPU.")


if __name__ == "__main__":
    main()
