import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudagate.cuda.arch import (
    ALL_ARCHS,
    Arch,
    cubin_runs_on,
    parse_arch_list,
    ptx_runs_on,
    select_image,
)
from cudagate.util.errors import UsageError


def normalize_arch_list(text):
    archs = parse_arch_list(text)
    return " ".join([*(arch.sm for arch in archs.cubins), *(arch.compute for arch in archs.ptx)])


@pytest.mark.parametrize(
    "text",
    [
        "6.0;7.0+PTX",
        "6.0 7.0 + ptx",
        "60-real;70",
        "60-real, 70-real, 70-virtual",
        "SM_60,sm70,compute_70",
        "-gencode arch=compute_60,code=sm_60 -gencode=arch=compute_70,code=[sm_70,compute_70]",
        'arch=compute_60,code=sm_60;arch=compute_70,code=\\"sm_70,compute_70\\"',
    ],
)
def test_every_arch_list_syntax_parses_to_the_same_targets(text):
    assert normalize_arch_list(text) == "sm_60 sm_70 compute_70"


@pytest.mark.parametrize("text", ["sm_35..sm_75", "3.5-7.5", "sm_35…sm_75", "Kepler .. Turing"])
def test_a_range_excludes_embedded_chips(text):
    assert normalize_arch_list(text) == "sm_35 sm_37 sm_50 sm_52 sm_60 sm_61 sm_70 sm_75"


def test_family_names_suffixes_and_two_digit_majors_are_parsed():
    assert normalize_arch_list("Pascal 9.0a 10.0 120f") == "sm_60 sm_61 sm_90a sm_100 sm_120f"
    assert parse_arch_list("sm_90a,sm_90").gpus == (Arch(90),)


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("", "empty"),
        ("sm_76", "sm_75"),
        ("sm_75a", "unknown arch"),
        ("Pascall", "did you mean 'pascal'"),
        ("native", "depends on the machine"),
        ("sm_75..sm_35", "descending order"),
        ("sm_35..", "a start and an end"),
        ("7", "not an arch"),
    ],
)
def test_an_invalid_list_reports_the_cause(text, message_pattern):
    with pytest.raises(UsageError, match=message_pattern):
        parse_arch_list(text)


@given(st.text(alphabet="sm_0135789.;,+-ptxrealf ", max_size=20) | st.text(max_size=12))
def test_any_text_parses_to_known_archs_or_raises_a_usage_error(text):
    try:
        archs = parse_arch_list(text)
    except UsageError:
        return
    assert archs.targets
    assert all(arch.is_known for arch in archs.targets)


@pytest.mark.parametrize(
    ("image", "gpu", "is_cubin_compatible", "is_ptx_compatible"),
    [
        ("70", "75", True, True),
        ("37", "35", False, False),
        ("61", "70", False, True),
        ("86", "89", True, True),
        ("100", "120", False, True),
        ("72", "75", False, True),
        ("80", "87", False, True),
        ("90a", "90", True, True),
        ("90a", "100", False, False),
        ("100a", "103", False, False),
        ("100f", "103", True, True),
        ("100f", "120", False, False),
        ("101", "110", True, True),
    ],
)
def test_cubin_and_ptx_compatibility_with_a_gpu(image, gpu, is_cubin_compatible, is_ptx_compatible):
    arch_pair = Arch.parse(image), Arch.parse(gpu)
    assert (cubin_runs_on(*arch_pair), ptx_runs_on(*arch_pair)) == (
        is_cubin_compatible,
        is_ptx_compatible,
    )


def test_the_closest_cubin_is_preferred_to_ptx():
    assert select_image([Arch(80), Arch(86)], [Arch(89)], Arch(89)) == ("compatible", Arch(86))


archs = st.sampled_from(ALL_ARCHS)


@given(st.lists(archs), st.lists(archs), archs, archs)
def test_adding_an_image_never_reduces_coverage(cubins, ptx, extra_arch, gpu):
    initial_rank = select_image(cubins, ptx, gpu)[0].rank
    assert select_image([*cubins, extra_arch], ptx, gpu)[0].rank >= initial_rank
    assert select_image(cubins, [*ptx, extra_arch], gpu)[0].rank >= initial_rank
