"""Mutations of a package's contents. Each is retested, so a stale sha256 cannot block it."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from qa.mutate.archives import Files
from qa.mutate.mutation import (
    WHEEL,
    Mutation,
    MutationKind,
    find_member,
    mutate_fatbins,
    mutate_file,
    mutate_image,
    mutate_json,
    mutate_library,
    mutate_package,
    mutate_ptx,
)
from support.fatbin_editor import FatbinEdit, Image, iter_fatbins

_SUM, _NARROW, _AFFINE = "sum_tensors", "spatial_narrow_as", "affine_channel"
_INDEX, _MANIFEST = r"^info/index\.json", r"share/cudagate/.*\.json"


def generate_image_mutations() -> Iterator[Mutation]:
    yield mutate_fatbins("drop sm_35 from every fatbin", "", _drop_images("sm_35"))
    yield mutate_fatbins("drop sm_61 from one fatbin", _SUM, _drop_images("sm_61"))
    yield mutate_fatbins(
        "drop sm_75 from one fatbin, leaving its PTX", _AFFINE, _drop_images("sm_75")
    )
    yield mutate_fatbins("drop the PTX of one fatbin", _NARROW, _drop_images("compute"))
    yield mutate_fatbins("drop every cubin", "", _drop_images("sm"))
    yield mutate_fatbins("empty one fatbin", _SUM, _drop_images(""))
    yield mutate_fatbins("empty every fatbin", "", _drop_images(""))
    yield mutate_fatbins("drop sm_35 from one fatbin", _NARROW, _drop_images("sm_35"), WHEEL)
    yield mutate_image(
        "relabel sm_35 as sm_37", "", "sm_35", lambda image: image.patch_header(28, "<I", 37)
    )
    yield mutate_image("label one image with an unknown kind", _SUM, "sm_61", _set_unknown_kind)
    yield mutate_fatbins("label sm_75 code as sm_61", _SUM, _label_turing_as_pascal)
    yield mutate_image(
        "truncate a cubin", _SUM, "sm_61", lambda image: replace(image, data=image.data[:900])
    )
    yield mutate_image(
        "fill a cubin with zeros", _SUM, "sm_35", lambda image: replace(image, data=bytes(2048))
    )
    yield mutate_library("zero one fatbin's magic", _patch_fatbin(0, bytes(4)))
    yield mutate_library(
        "overstate one fatbin's size", _patch_fatbin(8, struct.pack("<Q", 1 << 24))
    )


def generate_kernel_mutations() -> Iterator[Mutation]:
    gradient_kernel = f"{_NARROW}_gradient"
    yield mutate_image(
        "drop a kernel from one cubin", _NARROW, "sm_61", _rename_kernel(gradient_kernel)
    )
    yield mutate_image(
        "drop a fatbin's only kernel from one cubin", _SUM, "sm_35", _rename_kernel(_SUM)
    )
    yield mutate_image(
        "drop a kernel from every cubin", _NARROW, "sm", _rename_kernel(gradient_kernel)
    )
    yield mutate_image(
        "drop a kernel from the PTX", _NARROW, "compute", _rename_kernel(gradient_kernel)
    )
    yield mutate_image(
        "drop a kernel from every image", _NARROW, "", _rename_kernel(gradient_kernel)
    )


def generate_ptx_mutations() -> Iterator[Mutation]:
    yield mutate_ptx("PTX: pad with 1.0, not 0.0", _NARROW, "0f00000000", "0f3F800000")
    yield mutate_ptx("PTX: start a sum at 1.0", _AFFINE, "0d0000000000000000", "0d3FF0000000000000")
    yield mutate_ptx("PTX: stride by 8 bytes, not 4", _SUM, r"(shl\.b64[^;]*, )2;", r"\g<1>3;")
    yield mutate_ptx("PTX: replace add with sub", _SUM, r"add\.f32", "sub.f32")
    yield mutate_ptx("PTX: omit the bias", _AFFINE, r"fma\.rn\.f32([^;]*),[^,;]*;", r"mul.f32\1;")
    yield mutate_ptx("PTX: index one element out of bounds", _SUM, r"setp\.ge\.s64", "setp.gt.s64")
    yield mutate_ptx("PTX: store nothing", _NARROW, r"st\.global[^;]*;", "")
    yield mutate_ptx("PTX: drop the barriers", _AFFINE, r"(bar|barrier)\.sync[^;]*;", "")
    yield mutate_ptx("PTX: use an instruction that does not exist", _SUM, r"add\.f32", "odd.f32")
    yield mutate_ptx("PTX: truncate the text", _SUM, r"(?s)ret;.*", "")
    yield mutate_ptx(
        "PTX: target a newer GPU than its label", _SUM, r"\.target sm_75", ".target sm_86"
    )
    yield mutate_ptx(
        "PTX: require a newer ISA than its label", _SUM, r"\.version 6\.5", ".version 8.8"
    )
    yield mutate_ptx("PTX: replace add with sub", _SUM, r"add\.f32", "sub.f32", WHEEL)
    yield replace(
        mutate_ptx("PTX: add a comment", _SUM, "ret;", "ret; // done"), kind=MutationKind.HARMLESS
    )


def generate_file_mutations() -> Iterator[Mutation]:
    library_pattern = r"gate_ops/_native[^/]*\.so"
    yield mutate_package("drop the library", _drop_file(library_pattern))
    yield mutate_package("drop the library", _drop_file(library_pattern), WHEEL)
    yield mutate_package("drop a Python module", _drop_file(r"gate_ops/_ops\.py"))
    yield mutate_package("drop __init__.py", _drop_file(r"gate_ops/__init__\.py"))
    yield mutate_package("drop the manifest", _drop_file(_MANIFEST))
    yield mutate_library("truncate the library", lambda data: data[: len(data) // 2])
    yield mutate_library(
        "mark the library as aarch64", lambda data: data[:18] + b"\xb7" + data[19:]
    )
    yield mutate_library(
        "link a library that no package provides", _replace_bytes(b"libdl.so.2", b"libXY.so.2")
    )
    yield mutate_library("link cuDNN 8", _replace_bytes(b"libcudnn.so.7", b"libcudnn.so.8"))
    yield mutate_library("require a newer glibc", _replace_bytes(b"GLIBC_2.3.4", b"GLIBC_2.36\0"))
    yield mutate_library(
        "require a newer glibc", _replace_bytes(b"GLIBC_2.3.4", b"GLIBC_2.36\0"), WHEEL
    )
    yield mutate_file(
        "skip every launch",
        r"gate_ops/_device\.py",
        _replace_bytes(b"    blocks = min", b"    return min"),
    )
    yield mutate_package("bundle a libcuda.so.1", _copy_library_to("lib/libcuda.so.1"))
    yield mutate_package("move the library to another Python's ABI", _rename_library("37m", "38"))
    text_file_mutation = mutate_package(
        "add a text file", lambda files: files.update({"share/notes.txt": b"hi"})
    )
    yield replace(text_file_mutation, kind=MutationKind.HARMLESS)


def generate_metadata_mutations() -> Iterator[Mutation]:
    for name in ("cudnn", "numpy", "python"):
        yield mutate_json(
            f"drop the dependency on {name}", _INDEX, _set_requirement("depends", name)
        )
    yield mutate_json(
        "drop the dependency on cudatoolkit", _INDEX, _set_requirement("depends", "cudatoolkit")
    )
    yield mutate_json(
        "allow an older cuDNN", _INDEX, _set_requirement("depends", "cudnn", ">=7.1,<8")
    )
    yield mutate_json(
        "allow any newer cuDNN", _INDEX, _set_requirement("depends", "cudnn", ">=7.6")
    )
    yield mutate_json(
        "allow CUDA 9", _INDEX, _set_requirement("depends", "cudatoolkit", ">=9.2,<11")
    )
    yield mutate_json("allow any Python", _INDEX, _set_requirement("depends", "python", ">=2.7"))
    yield mutate_json(
        "drop the minimum driver version", _INDEX, _set_requirement("constrains", "__cuda")
    )
    yield mutate_json(
        "lower the minimum driver version",
        _INDEX,
        _set_requirement("constrains", "__cuda", ">=10.2"),
    )
    yield mutate_json(
        "depend on a nonexistent package", _INDEX, _set_requirement("depends", "numpy", ">=99")
    )
    yield mutate_json("change the version", _INDEX, lambda index: index.update(version="9.9"))
    yield mutate_json(
        "change the platform", _INDEX, lambda index: index.update(subdir="linux-aarch64")
    )
    yield mutate_json(
        "declare another cell",
        _MANIFEST,
        lambda manifest: manifest.update(cell="cuda92_cudnn76_py37"),
    )
    yield mutate_json(
        "record cuDNN 8's header", _MANIFEST, lambda manifest: manifest.update(cudnn_header="8.0.5")
    )
    remove_numpy_requirement = _replace_bytes(b"Requires-Dist: numpy", b"Keywords: numpy")
    yield mutate_file(
        "drop the dependency on numpy", r"\.dist-info/METADATA", remove_numpy_requirement, WHEEL
    )


def _drop_images(prefix: str) -> FatbinEdit:
    return lambda images: [image for image in images if not image.name.startswith(prefix)]


def _set_unknown_kind(image: Image) -> Image:
    return image.patch_header(0, "<H", 64)


def _label_turing_as_pascal(images: list[Image]) -> list[Image]:
    code = next(image.data for image in images if image.name == "sm_75")
    return [replace(image, data=code) if image.name == "sm_61" else image for image in images]


def _rename_kernel(kernel: str) -> Callable[[Image], Image]:
    """Return an edit that renames `kernel`, so that lookups by name fail."""
    return lambda image: replace(
        image, data=image.data.replace(kernel.encode(), b"x" * len(kernel))
    )


def _patch_fatbin(offset: int, data: bytes) -> Callable[[bytes], bytes]:
    def patch_library(library: bytes) -> bytes:
        start = next(iter_fatbins(library, _SUM))[0].start + offset
        return library[:start] + data + library[start + len(data) :]

    return patch_library


def _replace_bytes(old_bytes: bytes, new_bytes: bytes) -> Callable[[bytes], bytes]:
    return lambda data: data.replace(old_bytes, new_bytes)


def _drop_file(pattern: str) -> Callable[[Files], object]:
    return lambda files: files.pop(find_member(files, pattern))


def _copy_library_to(path: str) -> Callable[[Files], object]:
    return lambda files: files.update({path: files[find_member(files, r"_native[^/]*\.so")]})


def _rename_library(old_abi: str, new_abi: str) -> Callable[[Files], None]:
    def rename_file(files: Files) -> None:
        path = find_member(files, r"_native[^/]*\.so")
        files[path.replace(f"cpython-{old_abi}", f"cpython-{new_abi}")] = files.pop(path)

    return rename_file


def _set_requirement(key: str, name: str, versions: str = "") -> Callable[[Any], None]:
    """Return an edit that sets the index.json spec of `name`. Empty `versions` removes the spec."""

    def update_index(index: Any) -> None:
        other_specs = [spec for spec in index[key] if spec.split()[0] not in (name, f"{name}_abi")]
        index[key] = [*other_specs, f"{name} {versions}"] if versions else other_specs

    return update_index
