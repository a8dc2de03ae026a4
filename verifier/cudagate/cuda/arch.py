"""GPU architectures: parsing names and lists, and which image runs on which GPU.

Sources: the PTX ISA manual's release history, and the compute-capability appendix of the CUDA C++
Programming Guide.

Sources: "Binary Compatibility", "PTX Compatibility" and the family table in the CUDA C++
Programming Guide; for Tegra, where NVIDIA guarantees nothing, PyTorch's torch/cuda/__init__.py.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Final

from cudagate.util.errors import UsageError, suggest_choice
from cudagate.util.serialization import Scalar
from cudagate.util.text import format_list

# Number → (generation, whether it is an embedded Tegra chip).
_ARCHS = {
    20: ("Fermi", False),
    21: ("Fermi", False),
    30: ("Kepler", False),
    32: ("Kepler", True),
    35: ("Kepler", False),
    37: ("Kepler", False),
    50: ("Maxwell", False),
    52: ("Maxwell", False),
    53: ("Maxwell", True),
    60: ("Pascal", False),
    61: ("Pascal", False),
    62: ("Pascal", True),
    70: ("Volta", False),
    72: ("Volta", True),
    75: ("Turing", False),
    80: ("Ampere", False),
    86: ("Ampere", False),
    87: ("Ampere", True),
    88: ("Ampere", True),
    89: ("Ada", False),
    90: ("Hopper", False),
    100: ("Blackwell", False),
    101: ("Blackwell", True),
    103: ("Blackwell", False),
    107: ("Rubin", False),
    110: ("Blackwell", True),
    120: ("Blackwell", False),
    121: ("Blackwell", False),
}
_MIN_NUMBER_BY_SUFFIX = {"": 0, "a": 90, "f": 100}
_ARCH_PATTERN = re.compile(r"(?:(?:sm|compute|cc)[_-]?)?([1-9][0-9]?)[._]?([0-9])([af]?)")


class Arch(Scalar):
    """A compile target, or with no suffix a GPU's compute capability: Arch(90, "a") is sm_90a."""

    __slots__ = __match_args__ = ("number", "suffix")
    PATTERN = "^(sm|compute)_[0-9]+[af]?$"

    def __init__(self, number: int, suffix: str = "") -> None:
        self.number: Final = number
        self.suffix: Final = suffix  # "a": this one chip; "f": its family
        self._key = (number, suffix)

    @classmethod
    def parse(cls, text: str) -> Arch:
        """Parse sm_75, compute_75, 75 or 7.5, including unknown archs. Raises ValueError."""
        match = _ARCH_PATTERN.fullmatch(text.strip().lower())
        if not match:
            raise ValueError(f"{text!r} is not an arch such as sm_75 or 7.5")
        return cls(int(match[1] + match[2]), match[3])

    @property
    def major(self) -> int:
        return self.number // 10

    @property
    def minor(self) -> int:
        return self.number % 10

    @property
    def base_arch(self) -> Arch:
        """This arch without its suffix, i.e. the GPU that it targets."""
        return Arch(self.number) if self.suffix else self

    @property
    def sm(self) -> str:
        return f"sm_{self.number}{self.suffix}"

    @property
    def compute(self) -> str:
        return f"compute_{self.number}{self.suffix}"

    @property
    def capability(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}"

    @property
    def is_known(self) -> bool:
        return self.number in _ARCHS and self.number >= _MIN_NUMBER_BY_SUFFIX[self.suffix]

    @property
    def generation(self) -> str:
        """The name, such as "Pascal"; empty for an arch that is newer than our table."""
        return _ARCHS.get(self.number, ("", False))[0]

    @property
    def is_tegra(self) -> bool:
        return _ARCHS.get(self.number, ("", False))[1]

    def __str__(self) -> str:
        return self.sm

    def __repr__(self) -> str:
        return f"Arch(number={self.number}, suffix={self.suffix!r})"


ALL_ARCHS = tuple(Arch(number) for number in _ARCHS)
DESKTOP_ARCHS = tuple(arch for arch in ALL_ARCHS if not arch.is_tegra)


# Source: the names that PyTorch takes in TORCH_CUDA_ARCH_LIST (torch/utils/cpp_extension.py).
_ARCHS_BY_NAME = {
    "fermi": (20, 21),
    "kepler": (35,),
    "kepler+tesla": (37,),
    "maxwell": (50, 52),
    "maxwell+tegra": (53,),
    "pascal": (60, 61),
    "volta": (70,),
    "volta+tegra": (72,),
    "turing": (75,),
    "ampere": (80, 86),
    "ampere+tegra": (87,),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 103, 120, 121),
    "blackwell+tegra": (110,),
    "rubin": (107,),
}
_MACHINE_DEPENDENT = {"native", "auto", "current", "all", "all-major", "common"}
_SYNTAX_HINT = "write archs such as sm_75, 7.5+PTX, 75-real, sm_35..sm_75 or Pascal"

# In `arch=compute_60,code=sm_60` only the code is shipped.
_NVCC_FLAGS = re.compile(r"--?gencode=?|--generate-code=?|arch=compute_\w+,(?=code=)|code=|-arch=?")
_RANGE = re.compile(r"\s*(?:\.{2,3}|…|–)\s*|(?<=[0-9])\s*-\s*(?=[0-9]|sm)")
_SEPARATORS = re.compile(r"[\s,;\[\]\"'\\]+")


@dataclass(frozen=True)
class ArchList:
    cubins: tuple[Arch, ...]
    ptx: tuple[Arch, ...] = ()
    implied: frozenset[Arch] = field(default=frozenset(), compare=False)  # only inside a range

    @property
    def targets(self) -> tuple[Arch, ...]:
        """All listed archs, with their suffixes."""
        return tuple(sorted({*self.cubins, *self.ptx}))

    @property
    def gpus(self) -> tuple[Arch, ...]:
        """The GPUs that the list targets."""
        return tuple(sorted({arch.base_arch for arch in self.targets}))


def parse_arch_list(text: str) -> ArchList:
    """Parse `text`. Raise UsageError unless it is a list of known archs."""
    normalized_text = _RANGE.sub("..", _NVCC_FLAGS.sub(" ", text.lower()))
    normalized_text = re.sub(r"\s+(?=\+)|(?<=\+)\s+|(?<=\bsm)\s+(?=[0-9])", "", normalized_text)
    tokens = [token for token in _SEPARATORS.split(normalized_text) if token]
    if not tokens:
        raise UsageError("the arch list is empty", _SYNTAX_HINT)
    is_cmake = any(token.endswith(("-real", "-virtual")) for token in tokens)
    cubins: set[Arch] = set()
    ptx: set[Arch] = set()
    explicit_archs: set[Arch] = set()
    for token in tokens:
        name = re.sub(r"(\+ptx|-real|-virtual)$", "", token)
        archs = list(_expand_token(name))
        explicit_archs.update(archs[:2] if ".." in name else archs)
        if token.endswith("-virtual") or token.startswith("compute"):
            ptx.update(archs)
            continue
        cubins.update(archs)
        if token.endswith("+ptx") or (is_cmake and token == name):
            ptx.add(max(archs))
    return ArchList(
        tuple(sorted(cubins)), tuple(sorted(ptx)), frozenset((cubins | ptx) - explicit_archs)
    )


def parse_known_arch(text: str) -> Arch:
    """Parse `text` as a single arch. Raise UsageError if it is invalid or unknown."""
    try:
        arch = Arch.parse(text)
    except ValueError:
        fix = suggest_choice(text, _ARCHS_BY_NAME) if text.isalpha() else ""
        raise UsageError(
            f"{text!r} is not an arch", fix if fix.startswith("did") else _SYNTAX_HINT
        ) from None
    if not arch.is_known:
        nearest_archs = sorted(
            ALL_ARCHS, key=lambda known_arch: abs(known_arch.number - arch.number)
        )[:2]
        raise UsageError(
            f"unknown arch {arch}", f"the nearest are {format_list(sorted(nearest_archs))}"
        )
    return arch


def _expand_token(token: str) -> Iterator[Arch]:
    if token in _ARCHS_BY_NAME:
        yield from map(Arch, _ARCHS_BY_NAME[token])
    elif token in _MACHINE_DEPENDENT:
        raise UsageError(
            f"the arch {token!r} depends on the machine or the toolkit that builds", _SYNTAX_HINT
        )
    elif ".." in token:
        start, _, end = token.partition("..")
        if ".." in end or not start or not end:
            raise UsageError(
                f"the range {token!r} requires a start and an end",
                "use a value such as sm_35..sm_75",
            )
        first_arch, last_arch = min(_expand_token(start)), max(_expand_token(end))
        if first_arch > last_arch:
            raise UsageError(
                f"the range {token!r} is in descending order", f"write {last_arch}..{first_arch}"
            )
        # A range includes a Tegra chip only as an endpoint.
        yield from (first_arch, last_arch)
        yield from (
            arch for arch in DESKTOP_ARCHS if first_arch.number < arch.number < last_arch.number
        )
    else:
        yield parse_known_arch(token)


_THOR = {101, 110}  # one chip, renumbered by CUDA 13
_ORIN = 87


class Coverage(StrEnum):
    """GPU support levels, weakest first. Compare by `rank`: `<` compares the strings."""

    NONE = "none"
    PARTIAL = "partial"
    JIT = "jit"
    COMPATIBLE = "compatible"
    NATIVE = "native"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @property
    def is_runnable(self) -> bool:
        return self not in (Coverage.NONE, Coverage.PARTIAL)


_RANKS = {coverage: rank for rank, coverage in enumerate(Coverage)}


def get_weakest_coverage(coverages: Iterable[Coverage]) -> Coverage:
    return min(coverages, key=_RANKS.__getitem__, default=Coverage.NONE)


def is_same_chip(image: Arch, gpu: Arch) -> bool:
    return image.number == gpu.number or {image.number, gpu.number} == _THOR


def cubin_runs_on(image: Arch, gpu: Arch) -> bool:
    if is_same_chip(image, gpu):
        return True
    if image.suffix == "a" or image.is_tegra or gpu.is_tegra:
        return False
    return image.major == gpu.major and image.number < gpu.number


def cubin_is_disputed_on(image: Arch, gpu: Arch) -> bool:
    """Return whether published reports disagree on whether `image` runs on `gpu`.

    `cubin_runs_on` rejects these pairs. bitsandbytes ran sm_80 cubins on an Orin (pull request
    1939), and vLLM's cubins failed there (19328). PyTorch accepts sm_80 and sm_86 for Orin from
    CUDA 13.2 on.
    """
    return gpu.number == _ORIN and not image.suffix and image.number in (80, 86)


def ptx_runs_on(image: Arch, gpu: Arch) -> bool:
    """Return whether PTX for `image` compiles for `gpu`, if the driver supports its ISA version."""
    return cubin_runs_on(image, gpu) if image.suffix else image.number <= gpu.number


def select_cubin(cubins: Iterable[Arch], gpu: Arch) -> Arch | None:
    """Return the cubin arch that the driver selects: the newest that runs on `gpu`."""
    return max((arch for arch in cubins if cubin_runs_on(arch, gpu)), default=None)


def select_ptx(ptx: Iterable[Arch], gpu: Arch) -> Arch | None:
    return max((arch for arch in ptx if ptx_runs_on(arch, gpu)), default=None)


def select_image(
    cubins: Iterable[Arch], ptx: Iterable[Arch], gpu: Arch
) -> tuple[Coverage, Arch | None]:
    """Return a fatbin's coverage of `gpu` and the selected arch. A cubin takes precedence."""
    if cubin := select_cubin(cubins, gpu):
        return (Coverage.NATIVE if is_same_chip(cubin, gpu) else Coverage.COMPATIBLE), cubin
    if ptx_arch := select_ptx(ptx, gpu):
        return Coverage.JIT, ptx_arch
    return Coverage.NONE, None
