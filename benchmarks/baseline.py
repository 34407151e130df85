"""This checkout beside another version of framefeed: is any workload more than 5% slower?

    make bench BASELINE=0cc1f62 [BENCHMARKS="clips remote"] [ONLY=blocks]

The two versions run in processes of their own, on the same files and indices. Their output is compared
first. Then each round times both, and they take turns to go first. No peer runs, and no result is stored.

The verdict rests on the rounds' ratios of this checkout's time to the baseline's:

    ok       The median is at most 1.05.
    SLOWER   A confidence interval for the median, of 93% or more, lies wholly above 1.05.
    unclear  Neither holds after 15 rounds, in three pairs of processes. Run it again on a quiet machine.
"""

import argparse
import compileall
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import inputs
import servers
from baseline_workloads import FAMILIES
from harness import ROUNDS, Contender, cpu_s, in_rotation

TOLERATED_RATIO = 1.05
MAX_ATTEMPTS = 3


def _enter(state, source, cache_home):
    os.environ["FRAMEFEED_CACHE_HOME"] = cache_home
    import framefeed

    assert Path(framefeed.__file__).is_relative_to(source), f"{framefeed.__file__} is not in {source}."


def _measure(state, run, seed):
    begin_cpu_s = cpu_s()
    return run(state, seed), cpu_s() - begin_cpu_s


def _on_both(pair, function, *arguments):
    """What is not timed runs in both processes at once."""
    with ThreadPoolExecutor(len(pair)) as pool:
        return list(pool.map(lambda contender: contender(function, *arguments), pair.values()))


@contextmanager
def _opened(workload, sources):
    """A new process for each version, with an empty cache folder."""
    with ExitStack() as stack:
        homes = {who: stack.enter_context(tempfile.TemporaryDirectory()) for who in sources}
        pair = {who: stack.enter_context(Contender(source)) for who, source in sources.items()}
        for who, contender in pair.items():
            contender(_enter, sources[who], homes[who])
        _on_both(pair, workload.open)
        yield pair
        _on_both(pair, dict.clear)


def _rounds(workload, sources, seeds):
    """Each version's (seconds, CPU seconds) by round, or None if their output differs."""
    with _opened(workload, sources) as pair:
        ours, theirs = _on_both(pair, workload.output)
        assert ours, "The workload gives nothing to compare."
        if ours != theirs:
            return None
        if not workload.needs_new_process:
            _on_both(pair, workload.run, 100)

            def run(who, number):
                return pair[who](_measure, workload.run, seeds[number])

            return in_rotation({who: partial(run, who) for who in pair}, len(seeds))
    results = {who: [] for who in sources}
    for seed in seeds:
        with _opened(workload, sources) as pair:
            for who in list(pair)[:: -1 if seed % 2 else 1]:
                results[who].append(pair[who](_measure, workload.run, seed))
    return results


def interval(ratios):
    """A confidence interval for the median that assumes no distribution: of five values, all of them."""
    outside = max(0, (len(ratios) - 5) * 3 // 10)
    return sorted(ratios)[outside], sorted(ratios)[-1 - outside]


def verdict(ratios):
    if len(ratios) < ROUNDS:
        return "unclear"
    if statistics.median(ratios) <= TOLERATED_RATIO:
        return "ok"
    return "SLOWER" if interval(ratios)[0] > TOLERATED_RATIO else "unclear"


def _milliseconds(runs):
    times_ms = [seconds * 1e3 for seconds, _ in runs]
    return f"{statistics.median(times_ms):,.0f} ({min(times_ms):,.0f}–{max(times_ms):,.0f})"


def compare(workload, sources, rounds):
    """The cells of the workload's row, which end with its verdict."""
    ours, theirs = [], []
    for attempt in range(MAX_ATTEMPTS if rounds >= ROUNDS else 1):
        results = _rounds(workload, sources, range(attempt * rounds, (attempt + 1) * rounds))
        if results is None:
            return ["", "", "", "", "", "DIFFERENT OUTPUT"]
        ours += results["ours"]
        theirs += results["baseline"]
        ratios = [mine[0] / other[0] for mine, other in zip(ours, theirs)]
        if verdict(ratios) != "unclear":
            break
    ratio = "{:.2f} ({:.2f}–{:.2f})".format(statistics.median(ratios), *interval(ratios))
    our_cpu_s, their_cpu_s = (sum(cpu for _, cpu in runs) for runs in (ours, theirs))
    cpu_ratio = f"{our_cpu_s / their_cpu_s:.2f}" if their_cpu_s else ""
    return [_milliseconds(ours), _milliseconds(theirs), ratio, cpu_ratio, len(ratios), verdict(ratios)]


def _print_row(*cells):
    widths = (50, 21, 21, 18, 9, 6, 7)
    print("|", " | ".join(f"{cell!s:{width}}" for cell, width in zip(cells, widths)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("baseline", type=Path, help="a folder in which the other version is installed")
    parser.add_argument("families", nargs="*", help=f"all by default: {', '.join(FAMILIES)}")
    parser.add_argument("--only", default="", help="only the workloads whose names have this text")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="fewer only show that the workloads run")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"there is no family called {unknown.pop()!r}. The families are {', '.join(FAMILIES)}.")
    sources = {"ours": inputs.REPOSITORY / "src", "baseline": options.baseline.absolute()}
    for source in sources.values():  # As an installation does, so that no process is timed as it compiles.
        compileall.compile_dir(source, quiet=1)
    servers.keep_to_loopback()
    begin, verdicts = time.perf_counter(), {}
    _print_row(
        "Workload", "This checkout, ms", "Baseline, ms", "Ratio of times", "CPU ratio", "Rounds", "Verdict"
    )
    _print_row(*["---"] * 7)
    for family in options.families or FAMILIES:
        for name, workload in FAMILIES[family]():
            if options.only in (name := f"{family}: {name}"):
                try:
                    cells = compare(workload, sources, options.rounds)
                except (RuntimeError, EOFError) as error:
                    print(f"{name}: {error!s}", file=sys.stderr)
                    cells = ["", "", "", "", "", "FAILED"]
                verdicts[name] = cells[-1]
                _print_row(name, *cells)
    if not verdicts:
        parser.error(f"no workload's name has {options.only!r}.")
    others = {name: each for name, each in verdicts.items() if each != "ok"}
    minutes = (time.perf_counter() - begin) / 60
    print(f"\n{len(verdicts) - len(others)} of {len(verdicts)} workloads are ok, in {minutes:.1f} minutes.")
    for name, each in others.items():
        print(f"{each}: {name}")
    return int(any(each != "unclear" for each in others.values()))


if __name__ == "__main__":
    sys.exit(main())
