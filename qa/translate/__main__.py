"""Translate and compile a seeded random sample of the kernels of ten released packages."""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from cudagate.emulator.library import ensure_library
from cudagate.output.progress_display import ProgressDisplay
from cudagate.util import progress
from cudagate.util.errors import CudagateError
from qa.translate.kernels import TranslationResult, sample_kernels, translate_kernel
from support.corpus import releases

PACKAGES = (
    "ctranslate2-4.8.5-*x86_64",
    "cupy_cuda13x-14.2.0-*x86_64",
    "cupy_cuda80-4.0.0",
    "libfaiss-1.9.0",
    "llama.cpp-7880",
    "onnxruntime_gpu-1.18.0",
    "pytorch_scatter-2.1.2",
    "torchvision-0.29.1-*x86_64",
    "xformers-0.0.29",
    "xgboost-3.2.0",
)
MIN_SUCCESS_RATE = 0.99


def run_benchmark(args: argparse.Namespace) -> int:
    selected_releases = releases.select_releases(args.packages or PACKAGES)
    artifacts = releases.fetch_releases(
        selected_releases, args.directory or releases.get_default_directory()
    )
    ensure_library()
    translate = partial(translate_kernel, generate_code=not args.no_compile)
    all_results: list[TranslationResult] = []
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for artifact in artifacts:
            kernel_count, modules = sample_kernels(artifact, args.seed, args.count)
            results = list(pool.map(translate, modules, modules.values()))
            failures = Counter(result.failure for result in results if result.failure)
            accepted_count = len(results) - failures.total()
            print(
                f"{accepted_count} of {len(results)} sampled, of {kernel_count} in {artifact.name}",
                flush=True,
            )
            for failure, count in failures.most_common():
                print(f"    {count}: {failure}", flush=True)
            all_results += results
    if not all_results:
        print("These packages ship no PTX for any kernel.")
        return 1
    durations = [result.seconds for result in all_results if not result.failure]
    success_rate, action = (
        len(durations) / len(all_results),
        "translate" if args.no_compile else "compile",
    )
    print(
        f"\nseed {args.seed}: {len(durations)} of {len(all_results)} kernels {action} "
        f"({success_rate:.1%})"
    )
    if durations:
        print(f"time per kernel: median {median(durations):.2f} s, maximum {max(durations):.1f} s")
    return int(success_rate < MIN_SUCCESS_RATE)


def main() -> int:
    parser = argparse.ArgumentParser(prog="nox -s translate --", description=__doc__)
    parser.add_argument("packages", nargs="*", help="other releases of the corpus, by name or glob")
    parser.add_argument("--seed", type=int, default=1226)
    parser.add_argument("--count", type=int, default=30, help="kernels from each package")
    parser.add_argument("--no-compile", action="store_true", help="only translate, which is faster")
    parser.add_argument("--directory", type=Path, help="where the corpus is, or is fetched to")
    args = parser.parse_args()
    if args.count < 1:
        parser.error("--count must be at least 1")
    try:
        with progress.use_listener(ProgressDisplay()):
            return run_benchmark(args)
    except CudagateError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
