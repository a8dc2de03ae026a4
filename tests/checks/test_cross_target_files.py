import pytest

from support.fixtures.channels import build_ops_library
from support.fixtures.cuda_stacks import get_verify_problems
from support.fixtures.packages import make_conda

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


@pytest.mark.parametrize(
    ("directory", "is_reported"), [("targets/x86_64-linux/lib", False), ("lib", True)]
)
def test_a_noarch_package_may_hold_the_libraries_of_one_target(
    cli, tmp_path, directory, is_reported
):
    files = {f"{directory}/libruntime.so": build_ops_library("sm_80")}
    package = make_conda(tmp_path, files, index={"subdir": "noarch", "noarch": "generic"})
    assert (("warning", "python-abi") in get_verify_problems(cli, package)) is is_reported
