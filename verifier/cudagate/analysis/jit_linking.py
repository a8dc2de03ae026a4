"""The PTX that a device-linked (-rdc) binary keeps in its relocatable objects.

A device link writes only cubins. If none fits the GPU, the driver compiles the PTX of each object
in __nv_relfatbin and links them again. Source: "JIT Linking Support" in nvcc's manual.
"""

from dataclasses import replace

from cudagate.binary.records import Binary, Fatbin, Image
from cudagate.cuda.arch import DESKTOP_ARCHS, Arch, ptx_runs_on, select_image


def add_relocatable_ptx(binary: Binary) -> tuple[Fatbin, ...]:
    """Return the fatbins of `binary`, where each device-linked one has the PTX of its objects."""
    objects = [fatbin for fatbin in binary.relocatable if fatbin.images]
    ptx_archs = sorted({image.arch for fatbin in objects for image in fatbin.ptx})
    linkable_archs = [arch for arch in ptx_archs if _can_link_objects(objects, arch)]
    if not linkable_archs:
        return binary.fatbins
    object_kernels = frozenset[str]().union(*(fatbin.kernels or () for fatbin in objects))

    def add_ptx(fatbin: Fatbin) -> Fatbin:
        if fatbin.ptx or not fatbin.kernels or not fatbin.kernels <= object_kernels:
            return fatbin  # compiled as a whole program
        images = (_merge_ptx_images(objects, arch, fatbin.kernels) for arch in linkable_archs)
        return replace(fatbin, images=(*fatbin.images, *images))

    return tuple(map(add_ptx, binary.fatbins))


def _can_link_objects(objects: list[Fatbin], arch: Arch) -> bool:
    """Return whether every object has a cubin or PTX for each GPU that PTX for `arch` runs on."""
    arch_lists = {
        (
            frozenset(image.arch for image in fatbin.cubins),
            frozenset(image.arch for image in fatbin.ptx),
        )
        for fatbin in objects
    }
    gpus = [gpu for gpu in DESKTOP_ARCHS if ptx_runs_on(arch, gpu)] or [arch.base_arch]
    return all(
        select_image(cubins, ptx, gpu)[0].is_runnable for cubins, ptx in arch_lists for gpu in gpus
    )


def _merge_ptx_images(objects: list[Fatbin], arch: Arch, kernels: frozenset[str]) -> Image:
    """Return one image for the PTX of all `objects` for `arch`, restricted to `kernels`."""
    images = [image for fatbin in objects for image in fatbin.ptx if image.arch == arch]
    # An object that lacks this PTX is linked from another of its images.
    available_kernels = frozenset[str]().union(
        *(image.kernels or () for image in images),
        *(
            fatbin.kernels or ()
            for fatbin in objects
            if all(image.arch != arch for image in fatbin.ptx)
        ),
    )
    return replace(
        max(images, key=lambda image: image.ptx_isa.parts if image.ptx_isa else ()),
        kernels=kernels & available_kernels,
        hollow_kernels=kernels & frozenset().union(*(image.hollow_kernels for image in images)),
        silent_kernels=kernels & frozenset().union(*(image.silent_kernels for image in images)),
    )
