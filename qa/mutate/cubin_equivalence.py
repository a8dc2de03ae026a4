"""Mutations that corrupt the machine code of one arch and leave the shipped PTX correct."""

import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from qa.mutate.mutation import CONDA, WHEEL, Mutation, MutationKind, find_artifact, mutate_image
from support.fatbin_editor import scramble_machine_code
from support.sample_project import SampleProject, SampleProjectError

_SUM, _STORE = "sum_tensors", "total[i] = value;"


def generate_mutations() -> Iterator[Mutation]:
    scramble_mutation = mutate_image(
        "corrupt the machine code of a cubin", _SUM, "sm_61", scramble_machine_code
    )
    yield scramble_mutation
    yield mutate_image(
        "corrupt the machine code of a cubin", _SUM, "sm_75", scramble_machine_code, WHEEL
    )
    yield _chain_mutation(
        scramble_mutation,
        "remove the saved PTX",
        lambda project: _get_saved_ptx_path(project).unlink(),
    )
    yield _chain_mutation(scramble_mutation, "swap in the wheel's saved PTX", _copy_wheel_saved_ptx)
    yield Mutation(
        "remove the saved PTX after testing",
        lambda project: _get_saved_ptx_path(project).unlink(),
        kind=MutationKind.HARMLESS,
    )
    yield Mutation(
        "save another arch's PTX for sm_35",
        _add_results_cleanup(_substitute_newer_ptx),
        retest=True,
    )
    yield _make_rebuild_mutation(
        "store nothing below sm_60", f"#if __CUDA_ARCH__ >= 600\n{_STORE}\n#endif"
    )
    yield _make_rebuild_mutation(
        "store a wrong sum below sm_60", _format_arch_branches("total[i] = value + 1;")
    )
    equivalent_mutation = _make_rebuild_mutation(
        "store the sum with other instructions below sm_60",
        _format_arch_branches("total[i] = -(-value);"),
    )
    yield replace(equivalent_mutation, kind=MutationKind.HARMLESS)


def _get_saved_ptx_path(project: SampleProject, suffix: str = CONDA) -> Path:
    return project.directory / "dist/.ptx" / f"{find_artifact(project, suffix).name}.zip"


def _chain_mutation(
    base_mutation: Mutation, name: str, next_step: Callable[[SampleProject], object]
) -> Mutation:
    return Mutation(
        f"scramble a cubin, and {name}",
        lambda project: (base_mutation.apply(project), next_step(project)),
        True,
    )


def _add_results_cleanup(
    change: Callable[[SampleProject], object],
) -> Callable[[SampleProject], object]:
    """Wrap `change` to delete results/, which would be reused because the artifact is unchanged."""

    def apply_mutation(project: SampleProject) -> None:
        change(project)
        shutil.rmtree(project.directory / "results")

    return apply_mutation


def _copy_wheel_saved_ptx(project: SampleProject) -> None:
    shutil.copy(_get_saved_ptx_path(project, WHEEL), _get_saved_ptx_path(project))


def _substitute_newer_ptx(project: SampleProject) -> None:
    with zipfile.ZipFile(_get_saved_ptx_path(project)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    sum_files = {
        name.partition("/")[0]: name for name, data in files.items() if _SUM.encode() in data
    }
    if not {"sm_35", "sm_75"} <= sum_files.keys():
        raise SampleProjectError(f"the saved PTX has no {_SUM} for sm_35 and sm_75")
    files[sum_files["sm_35"]] = files[sum_files["sm_75"]]
    with zipfile.ZipFile(_get_saved_ptx_path(project), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def _format_arch_branches(pre_sm_60_code: str) -> str:
    return f"#if __CUDA_ARCH__ >= 600\n{_STORE}\n#else\n{pre_sm_60_code}\n#endif"


def _make_rebuild_mutation(name: str, store_code: str) -> Mutation:
    def apply_mutation(project: SampleProject) -> None:
        project.edit_source("kernels/sum.cu", _STORE, f"\n{store_code}\n")
        project.run_cli("build")

    return Mutation(name, apply_mutation, retest=True)
