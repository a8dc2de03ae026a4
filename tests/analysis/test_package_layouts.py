"""Directory layouts of released wheels that must give no error."""

import pytest

from support.fixtures.cuda_stacks import build_kernel_library, build_module, get_doctor_problems
from support.fixtures.device_code import build_library

pytestmark = [pytest.mark.network, pytest.mark.toolchain]


def list_errors(env, **machine):
    return [key for key in get_doctor_problems(env, **machine) if key[1] == "error"]


def test_a_plugin_that_links_its_host_in_the_parent_directory_is_optional(env):
    files = {
        "net/lib/libnet.so.0": build_library(soname="libnet.so.0"),
        "net/lib/plugins/libnet_cuda.so": build_kernel_library("sm_80", needed=("libnet.so.0",)),
    }
    env.install_wheel("net", files)
    assert list_errors(env) == []


def test_a_linked_variant_is_selected_by_the_libraries_that_it_finds(env):
    files = {"ops/libnvrtc.so.12": build_library(soname="libnvrtc.so.12")}
    for major in (12, 13):
        files[f"ops/cu{major}/_C.so"] = build_module(needed=("libjit.so",), runpath="$ORIGIN")
        files[f"ops/cu{major}/libjit.so"] = build_library(
            soname="libjit.so", needed=[f"libnvrtc.so.{major}"], runpath="$ORIGIN/.."
        )
    env.install_wheel("ops", files)
    assert list_errors(env, driver="595") == []
