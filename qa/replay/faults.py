"""The defects to replay, the errors that users saw, and the expected gate rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from support import defects
from support.sample_project import SampleProject


@dataclass(frozen=True, kw_only=True)
class Defect:
    name: str
    cause: str
    inject: Callable[[SampleProject], str]
    # Each rule that must block it -> substrings of its messages. No other rule may block.
    blocked_by: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    gpu: str = "sm_61"  # the affected user's GPU
    error_patterns: tuple[str, ...] = ()  # regexes that the test log on `gpu` must match
    quoted_error: str = ""  # an error from user reports that needs a real GPU
    pinned_build_prefix: str = ""  # the build that `pin` must select for a K40m on driver 375


_ZEROS = r"Mismatched elements: .*"

DEFECTS = (
    Defect(name="sound", cause="no defect", inject=defects.build_unmodified),
    Defect(
        name="A",
        cause="the package links libnccl, which it neither bundles nor declares",
        inject=defects.link_undeclared_nccl,
        blocked_by={"needed-libs": ("libnccl.so.2",), "failed-tests": ()},
        error_patterns=(r"ImportError: libnccl\.so\.2: .*",),
    ),
    Defect(
        name="B",
        cause="one of its two libraries has no image for the GPU, and a launch error is ignored",
        inject=defects.add_library_for_one_gpu,
        blocked_by={"arch-coverage": ("detectron/_native", "sm_61"), "failed-tests": ("sm_61",)},
        error_patterns=(r"SpatialNarrowAsGradient failed on .*no kernel image.*", _ZEROS),
    ),
    Defect(
        name="C",
        cause="the build ignores the arch list, and has no code for older GPUs",
        inject=defects.ignore_arch_list,
        blocked_by={"arch-coverage": ("_native", "sm_35", "sm_61"), "failed-tests": ("sm_35",)},
        gpu="sm_35",
        error_patterns=(r"AffineChannel failed on .*no kernel image.*",),
        quoted_error="invalid device function",
    ),
    Defect(
        name="K40m-arch",
        cause="the CUDA 8 build has no code for a Tesla K40m",
        inject=defects.omit_kepler_from_cuda_8,
        blocked_by={
            "arch-coverage": ("_native", "sm_35"),
            "ptx-fallback": ("compute_35",),
            "failed-tests": ("sm_35",),
        },
        gpu="sm_35",
        error_patterns=(r"AffineChannel failed on .*no kernel image.*",),
        quoted_error="invalid device function",
    ),
    Defect(
        name="K40m-driver",
        cause="the CUDA 8 build has a cubin for a Tesla K40m that driver 375.39 cannot load",
        inject=defects.assemble_cuda_8_with_ptxas_11,
        blocked_by={"driver-floor": ("450.80.02", "sm_35"), "failed-tests": ("sm_35",)},
        gpu="sm_35",
        error_patterns=(r"AffineChannel failed on .*CUDA_ERROR_INVALID_IMAGE.*",),
    ),
    Defect(
        name="K40m-sound",
        cause="no defect, in builds for CUDA 8.0 and 10.2",
        inject=defects.build_for_cuda_8_and_10,
        gpu="sm_35",
        pinned_build_prefix="cuda80_cudnn71_py27_",
    ),
    Defect(
        name="D",
        cause="one stale object remains from a build for other archs",
        inject=defects.reuse_stale_object,
        blocked_by={"kernel-coverage": ("sum_tensors", "sm_61"), "failed-tests": ("test_sum",)},
        error_patterns=(r"Sum failed on .*no kernel image.*",),
        quoted_error="invalid device function",
    ),
    Defect(
        name="E1",
        cause="the package is built against one cuDNN's header, and loads an older cuDNN",
        inject=defects.bundle_older_cudnn,
        blocked_by={"cudnn-version": ("7.6",), "failed-tests": ()},
        error_patterns=(r"ImportError: gate_ops was compiled against cuDNN 7\.6\.5, but .*",),
    ),
    Defect(
        name="E2",
        cause="the package bundles a cuDNN built for CUDA 9, which predates Turing",
        inject=defects.bundle_cudnn_for_cuda_9,
        blocked_by={"cudnn-arch": ("sm_75",), "failed-tests": ("test_conv", "sm_75")},
        gpu="sm_75",
        error_patterns=(r"Conv failed on .*CUDNN_STATUS_EXECUTION_FAILED",),
    ),
    Defect(
        name="zeros",
        cause="a kernel is present for every GPU, and computes zeros",
        inject=defects.compute_zeros,
        blocked_by={"failed-tests": ("test_spatial_narrow_as",)},
        error_patterns=(_ZEROS,),
    ),
)


def find_gate_mismatches(defect: Defect, reasons: Mapping[str, str]) -> list[str]:
    """Compare `reasons` (the gate's messages by rule) with the rules that `defect` expects."""
    if defect.blocked_by and not reasons:
        return ["the gate did not block the defect"]
    mismatches = [
        f"blocked for the wrong reason: {rule}" for rule in reasons.keys() - defect.blocked_by
    ]
    for rule, keywords in defect.blocked_by.items():
        if rule not in reasons:
            mismatches.append(f"{rule} did not block the release")
        else:
            mismatches += [
                f"{rule} does not mention {keyword}"
                for keyword in keywords
                if keyword not in reasons[rule]
            ]
    return mismatches
