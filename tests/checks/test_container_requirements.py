import pytest

from cudagate.analysis.target import Machine
from cudagate.checks.container_requirements import check_container_requirements
from cudagate.checks.finding import Finding
from cudagate.cuda.gpus import find_gpu
from cudagate.cuda.version import Version

_BRANDS = ("tesla", "nvidia", "quadro", "quadrortx", "nvidiartx")
CUDA_12_8 = "cuda>=12.8 " + " ".join(f"brand={brand},driver>=535,driver<536" for brand in _BRANDS)


def evaluate_variables(variables, machine):
    gpu, _, driver = machine.partition(":")
    results = check_container_requirements(
        variables, Machine((find_gpu(gpu),), Version.parse(driver))
    )
    return [result.code if isinstance(result, Finding) else "unknown" for result in results]


@pytest.mark.parametrize(
    ("expression", "machine", "expected_results"),
    [
        (CUDA_12_8, "RTX 4090:570.26", []),
        (CUDA_12_8, "A100:535", []),
        (CUDA_12_8, "NVIDIA H100 80GB HBM3:535.183.01", []),
        (CUDA_12_8, "RTX A6000:535", []),
        (CUDA_12_8, "RTX 4090:535", ["unsatisfied"]),
        (CUDA_12_8, "TITAN RTX:535", ["unsatisfied"]),
        (CUDA_12_8, "A100:550", ["unsatisfied"]),
        (CUDA_12_8, "sm_80:535", ["unknown"]),
        ("cuda>=11.2 brand=tesla,driver>=450,driver<451", "A100:450", []),
        ("cuda>=12.10", "A100:575", ["unsatisfied"]),
        ("driver>=535.100", "A100:535", []),
        ("driver>=535.100", "A100:535.54.03", ["unsatisfied"]),
        ("ARCH>=8.0,brand!=GeForce", "A100:535", []),
        ("arch>=8.0", "T4:535", ["unsatisfied"]),
        ("cuda>=13.0", "A100:990", []),
        ("cuda>=19.0", "A100:990", ["unknown"]),
        ("", "A100:535", []),
        ("cuda>=12.x", "A100:535", ["invalid"]),
        ("memory>=8", "A100:535", ["invalid"]),
        ("cuda>=11.0 memory>=8", "A100:535", []),
    ],
)
def test_an_expression_is_evaluated_against_the_machine(expression, machine, expected_results):
    assert evaluate_variables({"NVIDIA_REQUIRE_CUDA": expression}, machine) == expected_results


@pytest.mark.parametrize(
    ("variables", "expected_results"),
    [
        ({"NVIDIA_REQUIRE_DRIVER": "driver>=560"}, ["unsatisfied"]),
        ({"NVIDIA_REQUIRE_JETPACK": "csv-mounts=all"}, []),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=13.0", "NVIDIA_DISABLE_REQUIRE": "true"}, []),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=13.0", "NVIDIA_DISABLE_REQUIRE": "yes"}, ["unsatisfied"]),
        ({"CUDA_VERSION": "12.4.1"}, []),
        ({"CUDA_VERSION": "12.5.0"}, ["unsatisfied"]),
        ({"CUDA_VERSION": "12.5.0", "NVIDIA_REQUIRE_CUDA": "cuda>=9.0"}, []),
    ],
)
def test_the_variables_that_the_toolkit_reads(variables, expected_results):
    assert evaluate_variables(variables, "A100:550") == expected_results
