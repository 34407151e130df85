"""The source files that one batch runs through, on all threads, with helpers off.

    PYTHONPATH=SOURCE:tests python benchmarks/batch_path.py [--list]

SOURCE is `src`, or a folder that holds another version of framefeed. A file counts if a function of it is
called. The batch is 32 shuffled samples of the G1 dataset, with one frame and 100 actions each.
"""

import os
import sys
import threading
from collections import defaultdict
from pathlib import Path

import framefeed as ff
import inputs

PACKAGE = Path(ff.__file__).parent


class Tracer:
    """Threads that outlive a pass must be traced from their start, so it is on throughout."""

    def __init__(self):
        self.calls, self.threads = defaultdict(int), set()
        threading.setprofile(self)
        sys.setprofile(self)

    def __call__(self, frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE)):
            self.calls[frame.f_code.co_filename] += 1
            self.threads.add(threading.get_ident())

    def report(self, name, run):
        self.calls.clear()
        self.threads.clear()
        run()
        calls, threads = dict(self.calls), len(self.threads)
        print(f"{name}: {len(calls)} files, {sum(calls.values()):,} calls, {threads} threads")
        for file in sorted(calls) if "--list" in sys.argv else ():
            print(f"{calls[file]:8,} {Path(file).relative_to(PACKAGE)}")


def main():
    os.environ["FRAMEFEED_HELPERS"] = "0"
    options = {"delta_steps": {"action": range(100)}, "return_uint8": True, "array_type": "numpy"}
    root, tracer = inputs.dataset("g1"), Tracer()

    def one_batch_loader():
        """Its pass is one batch, so no other is decoded ahead. The samples lie in all of the files."""
        dataset = ff.LeRobotDataset(root, **options)
        return dataset.select(range(0, len(dataset), -(-len(dataset) // 32))).to_dataloader(32, shuffle=True)

    list(one_batch_loader())  # So that no import is counted.
    print(PACKAGE)
    loader = one_batch_loader()
    tracer.report("A dataset's first batch, which opens its files", lambda: list(loader))
    tracer.report("A later pass of one batch", lambda: list(loader))
    batches = iter(ff.LeRobotDataset(root, **options).to_dataloader(32, shuffle=True))
    for _ in range(40):
        next(batches)
    tracer.report("Ten batches in mid-pass", lambda: [next(batches) for _ in range(10)])
    batches.close()


if __name__ == "__main__":
    main()
