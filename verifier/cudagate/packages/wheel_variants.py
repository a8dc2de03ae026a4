"""Wheel variants (PEP 825): labels, metadata, markers, and the order in which uv prefers them.

The NVIDIA properties are those of nvidia-variant-provider 0.0.1, which uv has built in.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

lazy from packaging.tags import Tag
lazy from packaging.utils import BuildTag, NormalizedName, canonicalize_name, parse_wheel_filename
lazy from packaging.version import Version as PipVersion

from cudagate.cuda.arch import Arch
from cudagate.cuda.version import Version
from cudagate.util.serialization import from_document

NVIDIA_NAMESPACE = "nvidia"
LOWER_BOUND, UPPER_BOUND, SM_ARCH = (
    "cuda_version_lower_bound",
    "cuda_version_upper_bound",
    "sm_arch",
)
OLDEST_VARIANT_CUDA = Version.from_parts(11, 0)
_MAX_CUDA_MAJOR, _MAX_CUDA_MINOR, _OLDEST_ARCH = 15, 20, Arch(50)
_BUILT_IN_PROVIDERS = {
    NVIDIA_NAMESPACE: "nvidia-variant-provider",
    "x86_64": "x86-64-variant-provider",
}
_X86_64_FEATURES = {"level": ["v2", "v1"]}  # what uv assumes of another machine's CPU
_MAX_SCHEMA_MAJOR = 1

# A Python tag never starts with a digit, and a build tag always does.
_VARIANT_FILE_NAME = re.compile(
    r"([^-]+-[^-]+(?:-[0-9][^-]*)?-[^-0-9][^-]*-[^-]+-[^-]+)-([0-9a-z_.]+)\.whl"
)
_STRING = r"""(?:"[^"]*"|'[^']*')"""
_VARIABLE = r"\bvariant_(?:label|properties|features|namespaces)\b"
_MARKER_OPERATOR = r"\s*(==|!=|\bnot\s+in\b|\bin\b)\s*"
_VARIANT_COMPARISON = re.compile(
    rf"({_VARIABLE}){_MARKER_OPERATOR}({_STRING})|({_STRING}){_MARKER_OPERATOR}({_VARIABLE})"
)

type Features = Mapping[str, Sequence[str]]  # values by feature name
type Properties = Mapping[str, Features]  # features by namespace


def get_variant_label(file_name: str) -> str:
    """Return the variant label in a wheel's file name, or "" if it has none."""
    return match[2] if (match := _VARIANT_FILE_NAME.fullmatch(file_name)) else ""


def parse_wheel_name(file_name: str) -> tuple[NormalizedName, PipVersion, BuildTag, frozenset[Tag]]:
    """Like packaging's `parse_wheel_filename`, and also accept a variant label."""
    match = _VARIANT_FILE_NAME.fullmatch(file_name)
    return parse_wheel_filename(f"{match[1]}.whl" if match else file_name)


def resolve_variant_markers(requirement: str, label: str, properties: Properties) -> str:
    """Replace each variant comparison in `requirement` by a marker that packaging can parse."""
    triples = [
        (namespace, feature, value)
        for namespace, features in properties.items()
        for feature, values in features.items()
        for value in values
    ]
    sets = {
        f"variant_{name}": {"::".join(triple[:length]) for triple in triples}
        for length, name in enumerate(("namespaces", "features", "properties"), 1)
    }

    def evaluate_comparison(match: re.Match[str]) -> str:
        variable, operator = match[1] or match[6], match[2] or match[5]
        text = (match[3] or match[4])[1:-1]
        if variable in sets:
            is_match = re.sub(r"\s*::\s*", "::", text) in sets[variable]
        elif operator.endswith("in"):
            is_match = label in text if match[1] else text in label
        else:
            is_match = text == label
        return f'os_name {"!=" if is_match == (operator in ("==", "in")) else "=="} ""'

    specifier, separator, marker = requirement.partition(";")
    return specifier + separator + _VARIANT_COMPARISON.sub(evaluate_comparison, marker)


@dataclass(frozen=True)
class VariantTarget:
    """The machine that variants are selected for."""

    cuda: Version  # as its driver reports
    gpu: Arch  # its newest GPU

    @property
    def nvidia_features(self) -> Features:
        """The supported values, most preferred first."""
        if self.cuda < OLDEST_VARIANT_CUDA:
            return {}
        releases = [
            text
            for major in range(
                max(_MAX_CUDA_MAJOR, self.cuda.major), OLDEST_VARIANT_CUDA.major - 1, -1
            )
            for text in (
                *(f"{major}.{minor}" for minor in range(_MAX_CUDA_MINOR, -1, -1)),
                f"{major}",
            )
        ]
        return {
            LOWER_BOUND: [text for text in releases if Version.parse(text) <= self.cuda],
            UPPER_BOUND: [text for text in releases if Version.parse(text) > self.cuda],
            SM_ARCH: list_sm_arch_values(self.gpu),
        }


def list_sm_arch_values(gpu: Arch) -> list[str]:
    """Return the values of `sm_arch` that select a wheel for `gpu`, most preferred first."""
    real_values = [f"{gpu.major}{minor}_real" for minor in range(gpu.minor, -1, -1)]
    return [*real_values, f"{gpu.major}0_virtual"] if gpu >= _OLDEST_ARCH else []


@dataclass(frozen=True)
class VariantMetadata:
    """A wheel's variant.json, a release's variants.json, or pylock.toml's `variants-json`."""

    namespaces: Sequence[str]  # most important first
    variants: Mapping[str, Properties]  # by label
    providers: Mapping[str, Mapping[str, Any]] | None  # PEP 850, by namespace

    @classmethod
    def from_document(cls, document: object) -> VariantMetadata:
        """Raises ValueError if `document` is invalid."""
        table = from_document(document, dict[str, Any])
        schema = str(table.get("$schema", ""))
        version = re.search(r"v?([0-9]{1,9})\.[0-9]+\.[0-9]+", schema.rpartition("/")[2])
        if not version or int(version[1]) > _MAX_SCHEMA_MAJOR:
            raise ValueError(f"$schema is {schema[:200]!r}, expected version 0.x or 1.x")
        priorities = from_document(table.get("default-priorities"), dict[str, Any])
        namespaces = from_document(priorities.get("namespace"), list[str])
        variants = from_document(table.get("variants"), dict[str, dict[str, dict[str, list[str]]]])
        if unlisted := {name for entry in variants.values() for name in entry} - set(namespaces):
            raise ValueError(f"default-priorities lacks the namespace {min(unlisted)!r}")
        providers = table.get("providers")
        return cls(
            namespaces,
            variants,
            None if providers is None else from_document(providers, dict[str, dict[str, Any]]),
        )

    def rank_labels(self, target: VariantTarget) -> dict[str, int]:
        """Map each label that `target` supports to its priority, from 1 for the least preferred."""
        supported = {name: self._get_supported_features(name, target) for name in self.namespaces}
        scores = {
            label: score
            for label in sorted(self.variants, reverse=True)
            if (score := _score_properties(self.variants[label], supported)) is not None
        }
        return {label: rank for rank, label in enumerate(sorted(scores, key=scores.__getitem__), 1)}

    def _get_supported_features(self, namespace: str, target: VariantTarget) -> Features:
        provider = (self.providers or {}).get(namespace, {})
        if provider.get("optional"):
            return {}
        if "static-properties" in provider:
            features = from_document(provider["static-properties"], dict[str, list[str]])
            order = from_document(provider.get("feature-order", list(features)), list[str])
            return {name: features.get(name, []) for name in order}
        requirements = from_document(provider.get("requires", []), list[str])
        if list(map(_parse_project_name, requirements)) != [_BUILT_IN_PROVIDERS.get(namespace)]:
            return {}  # uv runs no other provider
        return target.nvidia_features if namespace == NVIDIA_NAMESPACE else _X86_64_FEATURES

    def add_default_providers(self) -> VariantMetadata:
        """Return this metadata with the built-in providers, if it is PEP 825's and names none."""
        defaults = {name: {"requires": [project]} for name, project in _BUILT_IN_PROVIDERS.items()}
        return VariantMetadata(self.namespaces, self.variants, self.providers or defaults)


def _parse_project_name(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0])


def _score_properties(
    properties: Properties, supported: Properties
) -> list[tuple[int, int, int]] | None:
    """Return a key that is higher for a more preferred variant, or None if it is unsupported."""
    ranks = []
    for namespace, features in properties.items():
        for feature, values in features.items():
            value_index = _find_first_index(supported[namespace].get(feature, ()), values)
            if value_index is None:
                return None
            feature_index = list(supported[namespace]).index(feature)
            ranks.append((-list(supported).index(namespace), -feature_index, -value_index))
    return sorted(ranks, reverse=True)


def _find_first_index(supported_values: Iterable[str], values: Sequence[str]) -> int | None:
    return next((index for index, value in enumerate(supported_values) if value in values), None)
