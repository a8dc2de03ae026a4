"""Ranks the wheel variants that an index lists, by each release's variants.json."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.utils import canonicalize_version

from cudagate.packages.wheel_variants import VariantMetadata, VariantTarget
from cudagate.repositories.candidates import PublishedBuild
from cudagate.repositories.package_set import get_pip_tls_verify
from cudagate.repositories.pypi.index import VARIANTS_SUFFIX, FileLink
from cudagate.util import http
from cudagate.util.errors import CannotCheckError


def apply_priorities(
    wheels: Iterable[PublishedBuild], priorities: Mapping[str, int]
) -> list[PublishedBuild]:
    """Return `wheels` with the `priorities` of their labels, without variants that have none."""
    return [
        replace(wheel, variant_priority=priorities[wheel.variant_label])
        if wheel.variant_label
        else wheel
        for wheel in wheels
        if not wheel.variant_label or wheel.variant_label in priorities
    ]


def filter_selectable_wheels(
    wheels: Sequence[PublishedBuild], links: Sequence[FileLink], target: VariantTarget | None
) -> list[PublishedBuild]:
    """Return the `wheels` that `target` supports. Without one, as for pip, that is no variant."""
    versions = {wheel.version for wheel in wheels if wheel.variant_label} if target else set()
    priorities_by_version = {
        version: _fetch_priorities(version, links, target) for version in versions if target
    }
    return [
        selectable_wheel
        for wheel in wheels
        for selectable_wheel in apply_priorities(
            [wheel], priorities_by_version.get(wheel.version, {})
        )
    ]


def _fetch_priorities(
    version: str, links: Sequence[FileLink], target: VariantTarget
) -> dict[str, int]:
    for link in (link for link in links if link.file.endswith(VARIANTS_SUFFIX)):
        link_version = link.file.removesuffix(VARIANTS_SUFFIX).partition("-")[2]
        if canonicalize_version(link_version) != canonicalize_version(version):
            continue
        content = http.fetch_document(link.url, verify=get_pip_tls_verify(link.url)).content
        sha256 = hashlib.sha256(content).hexdigest()
        if (expected_sha256 := link.hashes.get("sha256", sha256)) != sha256:
            raise CannotCheckError(
                f"{link.file} has sha256 {sha256}, and the index lists {expected_sha256}",
                "try again, and check whether a proxy or a login page intercepts the request",
            )
        with suppress(ValueError, RecursionError):  # installers ignore such a release's variants
            return VariantMetadata.from_document(json.loads(content)).rank_labels(target)
    return {}
