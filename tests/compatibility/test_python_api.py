"""The Python API that the manual of commit 95e7a92 describes. Additions are allowed."""

import inspect
import zipfile
from pathlib import Path

import pytest

import cudagate
from support.fixtures.channels import add_wheel
from support.fixtures.releases import Project
from tests.compatibility import samples

# Function: (positional parameters, keyword parameters).
PARAMETERS = {
    "inspect": ("artifacts", "kernels cross_check"),
    "verify": (
        "artifacts",
        "arch gpu machine driver matrix select ignore binary strict waivers provided cross_check"
        " isolated",
    ),
    "diff": ("old new", "arch binary allow"),
    "doctor": (
        "prefix",
        "gpu driver machine skip imports provided lock python glibc extra group package"
        " environment max_download facts write_facts",
    ),
    "pin": (
        "package",
        "with_ gpu driver machine python platform glibc strict format ledger channel index_url"
        " binary ignore waivers max_download facts write_facts",
    ),
    "plan": ("matrix", "only"),
    "gate": ("matrix", "only dist results release publish restage previous first_release jobs"),
}


@pytest.mark.parametrize("function_name", PARAMETERS)
def test_a_function_accepts_the_options_of_its_command(function_name):
    positional_names, keyword_names = map(str.split, PARAMETERS[function_name])
    signature = inspect.signature(getattr(cudagate, function_name))

    assert function_name in cudagate.__all__
    assert list(signature.bind(*positional_names).arguments) == positional_names
    assert [name for name in keyword_names if name not in signature.parameters] == []
    signature.bind(**dict.fromkeys(positional_names + keyword_names))


@pytest.mark.network
@pytest.mark.toolchain
def test_the_example_of_the_manual_lists_the_errors():
    samples.make_invalid_wheel().parent.rename("dist")

    result = cudagate.verify("dist", arch="7.5;8.0;9.0+PTX", driver="535")

    assert isinstance(result, cudagate.VerifyResult)
    (artifact,) = result.artifacts
    assert artifact.file == f"ops-2.0-{samples.WHEEL_TAG}.whl"
    finding = next(finding for finding in artifact.errors if finding.check == "kernel-coverage")
    assert "ops/_C.so" in finding.message
    assert isinstance(finding.fix, str) and finding.fix


@pytest.mark.network
@pytest.mark.toolchain
def test_verify_reports_no_errors_for_a_valid_package():
    (artifact,) = cudagate.verify(samples.make_valid_package(), arch="3.5;7.5+PTX").artifacts
    assert list(artifact.errors) == []


@pytest.mark.network
@pytest.mark.toolchain
def test_inspect_and_diff_return_the_exported_classes():
    old_wheel, new_wheel = samples.make_previous_wheel(), samples.make_invalid_wheel()

    inspections = cudagate.inspect([old_wheel, new_wheel], kernels=True)

    assert [type(inspection) for inspection in inspections] == [cudagate.Inspection] * 2
    assert isinstance(cudagate.diff(old_wheel, new_wheel), cudagate.Difference)


@pytest.mark.network
@pytest.mark.toolchain
def test_doctor_and_pin_return_the_exported_classes(working_directory, empty_cache):
    with zipfile.ZipFile(samples.make_previous_wheel()) as wheel:
        wheel.extractall("prefix/lib/python3.7/site-packages")
    add_wheel(working_directory, "1.0")
    index_url = (working_directory / "simple").as_uri()

    assert isinstance(cudagate.doctor("prefix", machine="T4:470"), cudagate.Diagnosis)
    result = cudagate.pin("ops", machine="GTX 1060:470", index_url=index_url)
    assert isinstance(result, cudagate.PinAnswer)


@pytest.mark.network
@pytest.mark.toolchain
def test_plan_and_gate_read_the_matrix_in_the_working_directory(working_directory):
    Project.create(working_directory).build_and_test()

    assert isinstance(cudagate.plan(), cudagate.Plan)
    assert isinstance(cudagate.gate(), cudagate.GateDecision)
    assert Path("release/verified.json").is_file()


def test_invalid_input_raises_an_error_with_a_cause_a_fix_and_an_exit_code():
    with pytest.raises(cudagate.CudagateError) as raised:
        cudagate.plan("missing.yaml")

    assert "missing.yaml" in raised.value.cause
    assert isinstance(raised.value.fix, str) and raised.value.fix
    assert raised.value.exit_code == 2
