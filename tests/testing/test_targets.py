import pytest

from cudagate.testing.targets import find_targets, read_dist_inventories
from support.fixtures.cuda_stacks import make_call_source
from support.fixtures.demo_package import build_package_files, create_demo_project
from support.fixtures.device_code import build_library

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


def test_the_emulated_driver_version_has_the_imported_functions(tmp_path):
    dependent_library = build_library(
        source=make_call_source("cuStreamGetDevice"), needed=["libcuda.so.1"]
    )
    plan = create_demo_project(
        tmp_path, files=build_package_files() | {"demo/libstreams.so": dependent_library}
    )
    dist = tmp_path / "dist"
    (target,), _ = find_targets(plan, dist, (), read_dist_inventories(plan, dist))
    assert set(map(str, target.min_drivers.values())) == {"570.26"}
