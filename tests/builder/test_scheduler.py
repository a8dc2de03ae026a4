"""Build, skip and withdrawal decisions with a stub builder. test_build.py runs real builds."""

import errno
import json
import os
import shutil
import threading
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from cudagate.builder import downloads, scheduler
from cudagate.builder.job import BuildError
from cudagate.builder.scheduler import compute_parallelism, get_usable_cores, get_usable_memory
from cudagate.builder.toolchain.setup import SHIM_WHEEL_SIZES
from cudagate.packages.device_code import SavedPtx, SavedPtxIndex
from cudagate.util.text import format_byte_size
from support.fixtures.built_project import CELL

PY27 = "cuda102_cudnn76_py27"
SAVED_PTX = SavedPtx(SavedPtxIndex(ptxas=None, cubins={}, other_fatbins=()), {})


@dataclass
class StubBuilder:
    built: list = field(default_factory=list)
    scripts: list = field(default_factory=list)
    before_build: object = staticmethod(lambda job: None)

    def __call__(self, job):
        self.before_build(job)
        self.built.append(job.cell.id)
        self.scripts.append(job.recipe["build.sh"])
        artifact = job.directory / job.cell.conda_filename
        artifact.write_bytes(os.urandom(8))
        return artifact


@pytest.fixture(autouse=True)
def builder(monkeypatch, tmp_path):
    stub = StubBuilder()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(scheduler, "build_conda_package", stub)
    monkeypatch.setattr(scheduler, "prepare_toolchain", lambda job: None)
    monkeypatch.setattr(scheduler, "collect_saved_ptx", lambda artifact, toolchain: SAVED_PTX)
    monkeypatch.setattr(downloads, "fetch_packages", lambda packages: None)
    return stub


def append_text(path, text):
    path.write_text(path.read_text() + text)


def change_a_locked_package(project):
    lock = project.directory / "matrix.lock"
    document = json.loads(lock.read_text())
    for name, record in document["packages"].items():
        if "/cudnn-" in name:
            record["sha256"] = "0" * 64
    lock.write_text(json.dumps(document))


def change_source_preserving_size_and_mtime(project):
    path = project.directory / "ops_src/kernels/sum.cu"
    stat_result = path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))


CHANGES = [
    ("sources", change_source_preserving_size_and_mtime),
    ("sources", lambda project: (project.directory / "ops_src/kernels/grid.cuh").unlink()),
    ("sources", lambda project: (project.directory / "ops_src/setup.py").chmod(0o755)),
    (
        "recipe",
        lambda project: append_text(project.directory / f"recipes/{CELL}/build.sh", "true\n"),
    ),
    ("settings", lambda project: project.add("build: {env: {A: b}}")),
    ("settings", lambda project: project.add("provided: [libnccl.so.2]")),
    ("lock", change_a_locked_package),
    ("artifact", lambda project: next(project.directory.glob("dist/*.conda")).write_text("other")),
    ("artifact", lambda project: shutil.rmtree(project.directory / "dist/.ptx")),
    ("artifact", lambda project: shutil.rmtree(project.directory / ".cudagate")),
]


def test_an_unchanged_cell_is_skipped_unless_forced(project, builder):
    first_outcome = project.build()[CELL]
    (project.directory / "ops_src/setup.py").touch()
    project.add("gate: {evidence: static}")
    second_outcome = project.build()[CELL]
    assert (first_outcome["status"], second_outcome["status"]) == ("built", "unchanged")
    assert second_outcome["sha256"] == first_outcome["sha256"]
    assert project.build("--force")[CELL]["status"] == "built"
    assert builder.built == [CELL, CELL]


@pytest.mark.parametrize(("changed_input", "change"), CHANGES)
def test_any_input_change_triggers_a_rebuild_and_is_reported(project, changed_input, change):
    project.run("render")
    project.build()
    change(project)
    outcome = project.build()[CELL]
    assert outcome["status"] == "built" and changed_input in outcome["changed"]


@pytest.mark.parametrize(
    ("old_text", "new_text"), [("sm_37, ", ""), ("0.1.0", "0.2.0"), ("[3.7]", "[2.7]")]
)
def test_only_the_superseded_artifact_is_removed_from_dist(project, old_text, new_text):
    project.build()
    (old_artifact_name,) = project.dist
    user_files = ["gate-ops-0.1.0.tar.gz", "gate_ops-0.1.0-py3-none-any.whl"]
    for name in user_files:
        (project.directory / "dist" / name).touch()
    project.edit(old_text, new_text)
    project.build()
    assert project.dist == sorted([project.plan.cells[0].conda_filename, *user_files])
    ptx_archives = [path.name for path in project.directory.glob("dist/.ptx/*")]
    assert ptx_archives == [f"{project.plan.cells[0].conda_filename}.zip"]
    assert old_artifact_name not in project.dist
    assert (project.directory / ".cudagate/withdrawn" / old_artifact_name).exists()


def test_the_only_option_withdraws_another_cell_only_after_its_inputs_change(project):
    project.edit("[3.7]", "[2.7, 3.7]")
    project.build()
    project.build("--only", CELL)
    assert len(project.dist) == 2
    append_text(project.directory / "ops_src/setup.py", "#")
    project.build("--only", CELL)
    assert [CELL in name for name in project.dist] == [True]


def test_a_failed_cell_withdraws_its_artifact_and_others_still_build(project, builder):
    def fail_for_python_2(job):
        if job.cell.id == PY27:
            raise BuildError("sum.cu: error: no luck")

    project.edit("[3.7]", "[2.7, 3.7]")
    project.build()
    builder.before_build = fail_for_python_2
    run = project.run("build", "--force", "--jobs", "1")
    assert run.code == 1
    assert "no luck" in run.out and f"logs/{PY27}.conda.log" in run.out
    assert [CELL in name for name in project.dist] == [True]


def test_a_full_disk_leaves_dist_empty_and_the_next_run_succeeds(project, monkeypatch):
    def copy_partial_file(source, target, **options):
        if target.name.endswith(".part"):
            target.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original_copyfile(source, target, **options)

    original_copyfile = shutil.copyfile
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", copy_partial_file)
        assert "free disk space" in project.build(code=3)[CELL]["fix"]
    assert not list(project.directory.rglob("*.part")) and project.dist == []
    assert project.build()[CELL]["status"] == "built"


def test_cells_build_concurrently_in_clean_source_copies(project, builder):
    barrier = threading.Barrier(2, timeout=60)

    def create_stale_object(job):
        (job.source_directory / "stale.o").touch(exist_ok=False)
        barrier.wait()

    builder.before_build = create_stale_object
    project.edit("[3.7]", "[2.7, 3.7]")
    project.build("--jobs", "2")
    project.build("--jobs", "2", "--force")
    assert len(builder.built) == 4


def test_an_edited_recipe_is_built_and_a_stale_one_is_not(project, builder):
    project.run("render")
    append_text(project.directory / f"recipes/{CELL}/build.sh", "echo edited\n")
    assert "was edited" in project.run("build").err
    project.edit("sm_37, ", "")
    assert "is stale" in project.run("build").err
    assert ["edited" in script for script in builder.scripts] == [True, False]
    assert "sm_37" not in builder.scripts[1]


def test_the_download_size_is_reported_in_advance(project, monkeypatch):
    def raise_interrupt(packages):
        raise KeyboardInterrupt

    monkeypatch.setattr(downloads, "fetch_packages", raise_interrupt)
    project.run("lock")
    locked_packages = json.loads((project.directory / "matrix.lock").read_text())[
        "packages"
    ].values()
    download_size = sum(record["size"] for record in locked_packages) + sum(
        SHIM_WHEEL_SIZES.values()
    )
    stderr = project.run("build").err
    assert f"{format_byte_size(download_size)} to download" in stderr and "GB of disk" in stderr
    assert "XDG_CACHE_HOME" not in stderr
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=download_size))
    assert "XDG_CACHE_HOME" in project.run("build").err


def test_an_unavailable_cudnn_suggests_settings_and_fails_unless_optional(project):
    project.edit("cuda: [10.2]\ncudnn: [7.6]", "cuda: [8.0]\ncudnn: [7.1]")
    project.edit(", sm_70, sm_75", "")
    (outcome,) = project.build(code=3).values()
    for expected_text in ("cudnn_archives", "CUDAGATE_CUDNN_8_0", "cudnn_path", "channels"):
        assert expected_text in outcome["fix"]
    project.add("optional: [{cuda: 8.0, reason: rare}]\ntoolkits: {8.0: {route: nvcc}}")
    (outcome,) = project.build().values()
    assert outcome["status"] == "not built"
    for expected_text in ("toolkits.8.0.path", "CUDAGATE_CUDA_8_0", "route: clang"):
        assert expected_text in outcome["fix"]


def test_concurrency_is_limited_by_cores_and_memory(tmp_path):
    assert compute_parallelism(6, cores=4, memory=64 << 30) == 4
    assert compute_parallelism(6, cores=64, memory=5 << 30) == 2
    assert compute_parallelism(6, cores=4, memory=1 << 30) == 1
    (tmp_path / "cpu.max").write_text("50000 100000")
    (tmp_path / "memory.max").write_text("1000")
    assert (get_usable_cores(tmp_path), get_usable_memory(tmp_path)) == (1, 1000)


def test_compiled_files_among_the_sources_are_reported(project):
    (project.directory / "ops_src/kernels/sum.fatbin").touch()
    assert "may end up in the package: kernels/sum.fatbin" in project.run("build").err


def test_another_checkout_reuses_a_build_and_its_ptx_only_on_request(project, builder):
    first_outcome = project.build("--reuse")[CELL]
    for arguments, status in (
        ([], "built"),
        (["--reuse"], "reused"),
        (["--reuse", "--force"], "built"),
    ):
        for directory in ("dist", ".cudagate"):
            shutil.rmtree(project.directory / directory)
        outcome = project.build(*arguments)[CELL]
        assert outcome["status"] == status
        assert (outcome["sha256"] == first_outcome["sha256"]) == (status == "reused")
        assert project.build()[CELL]["status"] == "unchanged"
        assert len(list(project.directory.glob("dist/.ptx/*.zip"))) == 1


@pytest.mark.parametrize(
    ("changed_input", "change"), [each for each in CHANGES if each[0] != "artifact"]
)
def test_a_build_from_other_inputs_is_not_reused(project, changed_input, change):
    assert project.run("render").code == 0
    project.build("--reuse")
    change(project)
    assert project.build("--reuse")[CELL]["status"] == "built"


def test_a_corrupt_cached_build_is_not_reused(project, tmp_path):
    project.build("--reuse")
    shutil.rmtree(project.directory / "dist")
    (cached_artifact,) = tmp_path.glob("cache/cudagate/builds/*/dist/*.conda")
    cached_artifact.write_bytes(b"other")
    assert project.build("--reuse")[CELL]["status"] == "built"


@pytest.mark.parametrize("name", ["README.md", "docs/value.txt", "tests/test_new.py"])
def test_a_file_is_an_input_unless_excluded_from_the_build(project, builder, name):
    path, visibility = project.directory / "ops_src" / name, []
    builder.before_build = lambda job: visibility.append((job.source_directory / name).exists())
    project.build("--reuse")
    path.parent.mkdir(exist_ok=True)
    path.write_text("1")
    assert project.build("--reuse")[CELL]["status"] == "built"
    project.add(f"build: {{exclude: [{name.partition('/')[0]}]}}")
    project.build()
    path.write_text("2")
    assert (project.build()[CELL]["status"], visibility[1:]) == ("unchanged", [True, False])


def test_an_artifact_from_another_machine_survives_later_builds(project):
    project.build()
    next(project.directory.glob("dist/*.conda")).write_text("user content")
    (download := project.directory / "dist/.download.part").touch()
    for _ in range(3):
        project.build("--force")
    backups = project.directory.glob(".cudagate/backups/*/*.conda")
    assert ([path.read_text() for path in backups], download.exists()) == (["user content"], True)


def test_render_backs_up_only_an_edited_recipe(project):
    project.run("render")
    project.edit("sm_37, ", "")
    project.run("render")
    assert not (project.directory / ".cudagate/backups").exists()
    script = project.directory / f"recipes/{CELL}/build.sh"
    append_text(script, "true\n")
    edited_text = script.read_text()
    project.edit("[3.7]", "[2.7]")

    assert (project.run("render").code, script.exists()) == (0, False)

    backups = project.directory.glob(".cudagate/backups/*/build.sh")
    assert [path.read_text() for path in backups] == [edited_text]
