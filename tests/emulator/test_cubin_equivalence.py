"""Cubin verification with nvcc and ptxas 12.9, for cudagate builds and released packages."""

import zipfile
from dataclasses import replace

import pytest

from cudagate.builder.capture.collector import collect_saved_ptx
from cudagate.builder.capture.recorder import BuildRecorder
from cudagate.builder.capture.store import CaptureStore
from cudagate.builder.capture.tracer import TracedProcess
from cudagate.builder.programs.versions import get_nvidia_tool_version
from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.emulator import launched_code
from cudagate.emulator.cubin_verification import verify_cubins
from cudagate.emulator.launched_code import LaunchedCode
from cudagate.emulator.trace import EventKind, TraceEvent
from cudagate.packages.device_code import get_saved_ptx_path, read_saved_ptx, write_saved_ptx
from cudagate.packages.metadata import Manifest
from cudagate.packages.reader import read_artifact
from cudagate.repositories.conda import ptxas as conda_ptxas
from cudagate.testing.results import JobOutcome, JobResult
from cudagate.testing.session import apply_cubin_verification
from cudagate.util.errors import CannotCheckError
from support.fatbin_editor import edit_fatbins, scramble_machine_code
from support.fixtures.device_code import build_library, compile_cuda
from support.fixtures.packages import make_wheel
from support.fixtures.toolchain import get_cuda_tools

pytestmark = [pytest.mark.network, pytest.mark.toolchain]

SOURCE = """
extern "C" __global__ void step(float *x) {
#ifdef __CUDA_ARCH__
  x[threadIdx.x] += __CUDA_ARCH__;
#endif
}
"""
LIBRARY = "demo/libstep.so"
SM_75, SM_80, SM_86 = GPUS = Arch(75), Arch(80), Arch(86)
CUDAGATE_MANIFEST = Manifest(
    cell="cuda129_py313",
    cuda=Version.from_parts(12, 9),
    python=Version.from_parts(3, 13),
    cubins=(SM_75, SM_80),
    ptx=(SM_80,),
    min_drivers={},
    keeps_ptx=True,
)


@pytest.fixture(autouse=True)
def register_local_ptxas():
    ptxas = get_cuda_tools() / "bin/ptxas"
    conda_ptxas.cache_assembler(ptxas, get_nvidia_tool_version(ptxas))


def compile_step_kernel(*archs, output="-fatbin", flags=()):
    return compile_cuda(archs, sources={"step.cu": SOURCE}, output=output, flags=flags)


class CubinBuild:
    """sm_75, sm_80 and compute_80 images, from a traced ptxas."""

    def __init__(self, directory, options=()):
        self.directory = directory
        self.store = CaptureStore(directory / "store")
        ptxas = get_cuda_tools() / "bin/ptxas"
        for arch in (75, 80):
            (directory / f"a {arch}.ptx").write_bytes(
                compile_step_kernel(f"compute_{arch}", output="-ptx")
            )
            self.run(ptxas, f"-arch=sm_{arch}", *options, f"a {arch}.ptx", "-o", f"{arch}.cubin")
        images = [f"--image3=kind=elf,sm={arch},file={arch}.cubin" for arch in (75, 80)]
        (directory / "80.ptx").write_bytes((directory / "a 80.ptx").read_bytes())
        images.append("--image3=kind=ptx,sm=80,file=80.ptx")
        self.run(get_cuda_tools() / "bin/fatbinary", "-64", "--create=all.fatbin", *images)
        self.library = build_library((directory / "all.fatbin").read_bytes())

    def run(self, *argv):
        assert not TracedProcess(
            argv, BuildRecorder(self.store).select_handler, cwd=self.directory
        ).wait()

    def change(self, name, transform):
        def edit_images(images):
            return [transform(image) if image.name == name else image for image in images]

        self.library = edit_fatbins(self.library, "", edit_images)

    def pack(self, manifest=CUDAGATE_MANIFEST):
        return make_wheel(self.directory / "dist", {LIBRARY: self.library}, manifest=manifest)

    def finish(self):
        wheel = self.pack()
        write_saved_ptx(collect_saved_ptx(wheel, self.store), get_saved_ptx_path(wheel))
        return get_saved_ptx_path(wheel)

    def verify_build(self, manifest=CUDAGATE_MANIFEST, **options):
        return verify_wheel_cubins(self.pack(manifest), self.library, **options)


def verify_wheel_cubins(wheel, content, **options):
    (path := wheel.parent.parent / "installed.so").write_bytes(content)
    return verify_cubins(wheel, read_artifact(wheel), {LIBRARY: path}, GPUS, **options)


def make_launch_events(image, ptx):
    location = {"binary": LIBRARY, "fatbin_number": 1, "fatbin_count": 1, "kernel": "step"}
    return [TraceEvent(EventKind.LAUNCH, image=image, ptx=ptx, **location)]


def get_unverified_reason(verification, events):
    return LaunchedCode(verification).explain_unverified(events)


def make_job_result(gpu, verification, ptx=None):
    """Return the result of a job on `gpu` whose tests all passed, after cubin verification."""
    passed_result = JobResult(
        file="", sha256="", arch=gpu, runner="", suite="", outcome=JobOutcome.PASSED
    )
    return apply_cubin_verification(
        passed_result, LaunchedCode(verification), make_launch_events(gpu.sm, ptx or gpu.sm)
    )


@pytest.fixture
def build(tmp_path):
    return CubinBuild(tmp_path)


@pytest.mark.parametrize("options", [(), ("-O0", "--maxrregcount=24"), ("--generate-line-info",)])
def test_each_cubin_of_a_build_is_paired_with_ptx_of_the_same_arch(tmp_path, options):
    build = CubinBuild(tmp_path, options)
    build.finish()

    verification = build.verify_build()

    sm_75_ptx, sm_80_ptx = (text for _, text in sorted(verification.saved_ptx.items()))
    assert b"0f443B8000" in sm_75_ptx and b"0f44480000" in sm_80_ptx  # 750.0 and 800.0
    assert not verification.errors and make_job_result(SM_75, verification).bound


@pytest.mark.parametrize("is_corrupted_during_build", [False, True])
def test_a_corrupt_cubin_fails_on_the_gpus_that_load_it(build, is_corrupted_during_build):
    build.finish()
    build.change("sm_80", scramble_machine_code)
    if is_corrupted_during_build:
        build.finish()

    verification = build.verify_build()

    assert [make_job_result(gpu, verification).outcome for gpu in GPUS] == [
        "passed",
        "failed",
        "failed",
    ]
    assert "sm_80 cubin is none that the build made" in make_job_result(SM_86, verification).reason


def test_modified_shipped_ptx_fails_unless_only_a_comment_changed(build):
    build.finish()
    build.change(
        "compute_80", lambda image: replace(image, data=image.data.replace(b"ret;", b"ret; // end"))
    )
    assert make_job_result(SM_80, build.verify_build()).bound

    build.change(
        "compute_80", lambda image: replace(image, data=image.data.replace(b"add.f32", b"mul.f32"))
    )
    assert (
        "is not the shipped compute_80 PTX assembled"
        in make_job_result(SM_80, build.verify_build()).reason
    )


def test_saved_ptx_that_does_not_assemble_to_its_cubin_is_never_run(build):
    path = build.finish()
    saved_ptx = read_saved_ptx(path)
    modified_modules = {
        name: ptx.replace(b"0f443B8000", b"0f44480000") for name, ptx in saved_ptx.modules.items()
    }
    write_saved_ptx(replace(saved_ptx, modules=modified_modules), path)

    verification = build.verify_build()

    assert len(verification.saved_ptx) == 1
    assert make_job_result(SM_75, verification).is_failure
    assert "is not its saved PTX assembled" in make_job_result(SM_75, verification).reason


def write_empty_archive(path):
    zipfile.ZipFile(path, "w").close()


@pytest.mark.parametrize(
    "corrupt_file",
    [lambda path: path.unlink(), lambda path: path.write_text("text"), write_empty_archive],
)
def test_a_cudagate_build_without_valid_saved_ptx_is_unchecked(build, corrupt_file):
    corrupt_file(build.finish())

    result = make_job_result(SM_75, build.verify_build(), "compute_80")

    assert (result.outcome, result.bound) == ("unchecked", False)
    assert ".ptx/demo-1.0" in result.reason and "build it again" in result.reason


def test_older_and_downloaded_artifacts_pass_unverified(build):
    for verification in (
        build.verify_build(replace(CUDAGATE_MANIFEST, keeps_ptx=False)),
        build.verify_build(for_release=False),
    ):
        result = make_job_result(SM_75, verification, "compute_80")
        assert (result.outcome, result.bound) == ("passed", False)
        assert "compute_80 ran in place of sm_75" in result.unbound


def test_prebuilt_cubins_are_accepted_unless_modified(build):
    prebuilt_fatbin = compile_cuda(("sm_75", "compute_80"), output="-fatbin")
    build.library = build_library(prebuilt_fatbin)
    build.finish()
    verification = build.verify_build()
    assert not verification.errors and not verification.saved_ptx

    build.change("sm_75", scramble_machine_code)
    assert build.verify_build().find_error(SM_75)


def test_an_unpublished_ptxas_leaves_a_build_unverified_but_compared(build):
    path = build.finish()
    saved_ptx = read_saved_ptx(path)
    write_saved_ptx(
        replace(saved_ptx, index=replace(saved_ptx.index, ptxas=Version.from_parts(8, 0, 1))), path
    )
    build.change("sm_80", scramble_machine_code)

    verification = build.verify_build()

    assert (
        "ptxas 8.0.1 is not published" in make_job_result(SM_75, verification, "compute_80").unbound
    )
    assert make_job_result(SM_80, verification).is_failure


def test_a_ptxas_that_cannot_be_fetched_leaves_a_build_unchecked(build, monkeypatch):
    def fail_fetch(version, name):
        raise CannotCheckError(f"ptxas {version} could not be fetched")

    monkeypatch.setattr(conda_ptxas, "_download_tool", fail_fetch)
    path = build.finish()
    saved_ptx = read_saved_ptx(path)
    write_saved_ptx(
        replace(saved_ptx, index=replace(saved_ptx.index, ptxas=Version.from_parts(12, 1, 1))), path
    )

    assert make_job_result(SM_75, build.verify_build(), "compute_80").outcome == "unchecked"


def verify_released_package(tmp_path, content):
    return verify_wheel_cubins(make_wheel(tmp_path / "dist", {LIBRARY: content}), content)


@pytest.mark.parametrize("flags", [(), ("-lineinfo", "-Xptxas=-O0")])
def test_a_released_cubin_is_verified_by_shipped_ptx_of_its_arch(tmp_path, flags):
    verification = verify_released_package(
        tmp_path, build_library(compile_step_kernel("sm_75", "sm_80", "compute_80", flags=flags))
    )

    assert get_unverified_reason(verification, make_launch_events("sm_80", "compute_80")) == ""
    assert get_unverified_reason(verification, make_launch_events("compute_80", "compute_80")) == ""
    assert "makes other code of it" in get_unverified_reason(
        verification, make_launch_events("sm_75", "compute_80")
    )
    assert get_unverified_reason(verification, []) == "no kernel ran"


def test_a_cubin_without_a_note_uses_the_options_of_the_ptx_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(launched_code, "read_note_options", lambda cubin: [])  # as before CUDA 12.8
    code = compile_step_kernel("sm_75", "sm_80", "compute_80", flags=("-lineinfo", "-Xptxas=-O0"))

    assert (
        get_unverified_reason(
            verify_released_package(tmp_path, build_library(code)),
            make_launch_events("sm_80", "compute_80"),
        )
        == ""
    )


def test_a_cubin_mismatch_in_a_released_package_passes_unverified(tmp_path):
    verification = verify_released_package(
        tmp_path, build_library(compile_step_kernel("sm_80", "compute_75"))
    )

    result = make_job_result(SM_80, verification, "compute_75")

    assert (result.outcome, result.bound) == ("passed", False)
    assert "makes other code of it" in result.unbound


def test_a_library_over_the_assembly_budget_is_not_verified(tmp_path, monkeypatch):
    monkeypatch.setattr(launched_code, "MAX_ASSEMBLED_SIZE", 10)
    verification = verify_released_package(
        tmp_path, build_library(compile_step_kernel("sm_75", "sm_80", "compute_80"))
    )

    assert "a job assembles at most" in get_unverified_reason(
        verification, make_launch_events("sm_80", "compute_80")
    )


def test_an_artifacts_options_cannot_name_a_file(tmp_path):
    ptxas = conda_ptxas.find_assembler(Version.from_parts(12, 9))
    with pytest.raises(conda_ptxas.AssemblyError, match="names a file"):
        ptxas.assemble_ptx(b"", ["--output-file", str(tmp_path / "written")])


def explain_foreign_ptx(tmp_path, code, image, ptx):
    (event,) = make_launch_events(image, ptx)
    return LaunchedCode(verify_released_package(tmp_path, build_library(code))).explain_foreign_ptx(
        event
    )


def test_ptx_for_the_cubin_arch_is_accepted_without_assembling(tmp_path, monkeypatch):
    monkeypatch.setattr(launched_code, "MAX_ASSEMBLED_SIZE", 0)
    code = compile_step_kernel("sm_75", "sm_80", "compute_80")

    assert not explain_foreign_ptx(tmp_path, code, "sm_80", "compute_80")
    assert explain_foreign_ptx(tmp_path, code, "sm_75", "compute_80")


def test_a_cubin_from_older_ptx_is_not_the_shipped_ptx_of_its_arch(tmp_path):
    code = compile_step_kernel("compute_80", flags=("-gencode=arch=compute_75,code=sm_80",))

    assert explain_foreign_ptx(tmp_path, code, "sm_80", "compute_80")


@pytest.mark.parametrize(
    ("condition", "image", "ptx"),
    [
        ("__CUDA_ARCH__ >= 800", "sm_75", "compute_80"),
        ("__CUDA_ARCH__ >= 800", "sm_80", "compute_75"),
        ("defined(__CUDA_ARCH_FEAT_SM90_ALL)", "sm_90a", "compute_90"),
        ("defined(__CUDA_ARCH_FAMILY_SPECIFIC__)", "sm_100f", "compute_100"),
    ],
)
@pytest.mark.parametrize(
    ("bounds", "length", "value", "is_foreign"),
    [(64, 64, 64, False), ("N", 64, 64, True), (64, "N", 64, True), (64, 64, "N", True)],
)
def test_other_ptx_is_foreign_if_code_shared_memory_or_launch_bounds_differ(
    tmp_path, condition, image, ptx, bounds, length, value, is_foreign
):
    source = f"""
    #if {condition}
    #define N 128
    #else
    #define N 64
    #endif
    extern "C" __global__ void __launch_bounds__({bounds}) step(int *x) {{
      __shared__ volatile int tile[{length}];
      tile[x[0]] = {value};
      x[0] = tile[x[1]];
    }}
    """
    code = compile_cuda((image, ptx), sources={"step.cu": source}, output="-fatbin")

    assert bool(explain_foreign_ptx(tmp_path, code, image, ptx)) == is_foreign
