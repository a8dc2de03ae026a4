"""Expected results of `verify --arch` for released artifacts."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from qa.corpus.results import Mismatch, Outcome
from support.corpus.cli_client import CliReport, CudagateCli, Json, matches_any_finding
from support.corpus.releases import Release


@dataclass(frozen=True)
class Expectation:
    """The expected result for one --arch value. Findings are regexes for "check: message"."""

    archs: str
    coverage: str = ""  # for each declared arch, in order
    errors: tuple[str, ...] = ()  # exhaustive, except for the release's known defect
    warnings: tuple[str, ...] = ()  # not exhaustive
    binaries: Mapping[str, str] = field(default_factory=dict)  # path suffix → coverage
    flags: tuple[str, ...] = ()
    waiver: Mapping[str, str] | None = None


_HOPPER_ONLY = {"check": "arch-coverage", "binary": "_C_flashattention3.so", "reason": "for Hopper"}

# Keyed by a glob for the file name prefix.
EXPECTATIONS: dict[str, tuple[Expectation, ...]] = {
    "libfaiss-1.9.0": (
        Expectation("sm_70", "none", ("arch-coverage: .*V100",)),
        Expectation("sm_61", "none", ("arch-coverage: .*GTX 1080",)),
    ),
    "torchvision-0.4.0": (
        Expectation("sm_30", "none", ("arch-coverage",)),
        Expectation(
            "sm_37,sm_75,sm_86", "compatible native jit", warnings=("arch-coverage: .*JIT",)
        ),
    ),
    "xgboost-1.2.1": (
        Expectation("sm_80", "partial", ("kernel-coverage: .*nccl",)),
        Expectation("sm_75", "compatible"),
    ),
    "xformers-0.0.29": (
        Expectation(
            "sm_120",
            "none",
            ("arch-coverage: .*_C_flashattention3.so",),
            binaries={"_C.so": "jit", "_C_flashattention3.so": "none"},
        ),
        Expectation("sm_120", waiver=_HOPPER_ONLY),
    ),
    # The libraries for older CUDA versions cannot target sm_120, and are not loaded there.
    "bitsandbytes-0.48.2": (
        Expectation("sm_120"),
        Expectation("sm_120", "native", flags=("--binary", "*cuda128.so")),
    ),
    "torch-1.0.1": (
        Expectation(
            "sm_75",
            "compatible",
            ("cudnn-arch: .*libcaffe2_gpu.so has linked in cuDNN 7.4.2 for CUDA 9.0",),
            binaries={"libcaffe2_detectron_ops_gpu.so": "compatible"},
        ),
    ),
    "libxgboost-1.5.0": (Expectation("sm_70", "none", ("device-code",)),),
    "cudnn-7.6.5": (Expectation("sm_35,sm_61,sm_70,sm_75", "native native native native"),),
    "nvidia_cublas-13": (Expectation("75,80,90,100,120"),),
    "cupy_cuda80": (Expectation("sm_35,sm_61", "jit native"),),
    "cupy_cuda100": (Expectation("sm_35..sm_75"),),
    "torchvision-0.8.2": (Expectation("sm_35..sm_75"),),
    "nvidia_nvjpeg_cu12": (Expectation("sm_50..sm_120"),),
    # The two archs have different instances of two templates; the host registers those of sm_80.
    "onnxruntime_gpu-1.18.0": (
        Expectation("sm_80"),
        Expectation("sm_75", errors=("kernel-coverage",)),
    ),
    # The bundled nvJPEG has compute_121 PTX, which covers the generations after sm_120.
    "torchvision-0.29.1*x86_64": (Expectation("12.0+PTX"),),
    # The range includes a GPU newer than the driver, which is not a defect of the wheel.
    "warp_lang-1.20.1": (Expectation("sm_75..sm_120", flags=("--driver", "580")),),
    # Model-labelled from `cuobjdump -sass -fun`; the host registers each of these kernels.
    # gemv_kernel_g64 only exits on sm_70, and has 343 instructions on sm_75. There is no
    # gemmv2_forward_4bit_cuda_m128n64k32 for sm_70, and it has 759 on sm_75.
    "ctranslate2-4.5.0": (
        Expectation("sm_60..sm_86", errors=("hollow-kernels", "kernel-coverage: .*gemmv2_forward")),
        Expectation("sm_75..sm_86"),
    ),
    # gpuInterpolator_g<unsigned int> only exits on sm_100, and has 178 instructions on sm_90.
    "isce3-0.25.7": (Expectation("sm_100", errors=("hollow-kernels: .*gpuInterpolator_g",)),),
    # CUB's DeviceScanKernel for __half is absent for sm_52, and has 1,286 instructions on sm_60.
    "cupy_cuda12x-14.2.0*linux": (
        Expectation("sm_52", errors=("kernel-coverage",)),
        Expectation("sm_60"),
    ),
    # Host code selects its vector widths and its TMA and CUTLASS kernels by arch.
    "torch-2.10.0": (Expectation("80,86,90,100,120"),),
    "torch-2.14.1": (Expectation("80,86,90,100,120"),),
    # Each of these is checked against the archs that it was built for.
    "cumm_cu120-0.4.11": (Expectation("sm_50..sm_90"),),
    "faiss_gpu-1.7.2": (Expectation("sm_35..sm_75"),),
    "jax_cuda12_plugin-0.4.35": (Expectation("sm_50..sm_90"),),
    "libnvjpeg-static-12.3": (Expectation("sm_50..sm_120"),),
    "nvidia_curand_cu12-10.3": (Expectation("sm_50..sm_90"),),
    "pytorch_scatter-2.1.2": (Expectation("sm_35..sm_89"),),
    "tensorflow_addons-0.13.0": (Expectation("sm_52,sm_75", "native jit"),),
    "torchaudio-2.5.1": (Expectation("sm_50..sm_90"),),
    "torchvision-0.10.1": (Expectation("sm_35..sm_86"),),
}


def check_declared_archs(
    release: Release, path: Path, program: CudagateCli, outcome: Outcome
) -> None:
    for prefix, expectations in EXPECTATIONS.items():
        for expectation in expectations if fnmatch(release.file, f"{prefix}*") else ():
            label = " ".join(
                [expectation.archs, *expectation.flags, *(["waived"] if expectation.waiver else [])]
            )
            report = _run_verify(path, expectation, program, f"{release.file}.{label}")
            outcome.counts["claims"] += 1
            outcome.checked_kinds.add(Mismatch.CLAIM)
            outcome.details.append(f"--arch {label}: {report.document['verdict']}")
            mismatches = _find_mismatches(release, expectation, report)
            outcome.mismatches += [(Mismatch.CLAIM, f"{label}: {line}") for line in mismatches]


def _run_verify(
    path: Path, expectation: Expectation, program: CudagateCli, report_name: str
) -> CliReport:
    flags = ["--isolated", "--arch", expectation.archs, *expectation.flags]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as waivers:
        if expectation.waiver:
            print(json.dumps([expectation.waiver]), file=waivers, flush=True)
            flags += ["--waivers", waivers.name]
        return program.run_json("verify", path, *flags, report_name=report_name)


def _find_mismatches(
    release: Release, expectation: Expectation, report: CliReport
) -> Iterator[str]:
    result: Json = report.document["artifacts"][0]
    errors = report.list_findings("error")
    if result["verdict"] != (verdict := "blocked" if expectation.errors or errors else "pass"):
        yield f"expected {verdict}"
    if (
        expectation.coverage
        and (coverage := " ".join(result["coverage"].values())) != expectation.coverage
    ):
        yield f"coverage is {coverage}, expected {expectation.coverage}"
    for suffix, level in expectation.binaries.items():
        rows = [row for path, row in result["binaries"].items() if path.endswith(suffix)]
        if [" ".join(row.values()) for row in rows] != [level]:
            yield f"{suffix}: expected {level}"
    for error in errors:
        if not release.expects_finding(error) and not any(
            matches_any_finding(pattern, [error]) for pattern in expectation.errors
        ):
            yield f"unexpected error: {error}"
    for actual, expected in (
        (errors, expectation.errors),
        (report.list_findings("warning"), expectation.warnings),
    ):
        yield from (
            f"missed {pattern}" for pattern in expected if not matches_any_finding(pattern, actual)
        )
