"""GPU names.

Sources: NVIDIA's lists of CUDA GPUs and of legacy CUDA GPUs (developer.nvidia.com/cuda-gpus).
"""

import re
from dataclasses import dataclass
from functools import cache
lazy import difflib

from cudagate.cuda.arch import Arch, parse_known_arch
from cudagate.util.errors import UsageError
from cudagate.util.text import format_list

# The first two of a row are the most common. "Tesla K20|K40" expands to Tesla K20 and Tesla K40.
_GPU_NAMES = {
    20: "Tesla C2050, GTX 580|480|570, Tesla C2070|C2075",
    21: "GTX 460|560|550",
    30: "GTX 680, Tesla K10, GTX 650|660|670|690|760|770, Quadro K2000|K4000|K4200|K5000",
    32: "Jetson TK1",
    35: "Tesla K40, GTX 780, Tesla K40m|K40c|K20|K20m|K20c|K20X|K20Xm, GTX TITAN, "
    "GTX TITAN Black|Z, Quadro K5200|K6000",
    37: "Tesla K80",
    50: "GTX 750|960M|950M|850M, GeForce 940M|940MX, Quadro K620|K1200|K2200, Tesla M10",
    52: "GTX 980, Tesla M60|M40, GTX 950|960|970|970M|980M, GTX TITAN X, "
    "Quadro M2000|M4000|M5000|M6000",
    53: "Jetson Nano|TX1, Tegra X1",
    60: "Tesla P100, Quadro GP100",
    61: "GTX 1080|1060|1050|1070, GT 1030, Tesla P4|P40, TITAN X (Pascal), TITAN Xp, "
    "Quadro P400|P600|P620|P1000|P2000|P2200|P4000|P5000|P6000",
    62: "Jetson TX2, Tegra X2",
    70: "Tesla V100, TITAN V, Tesla V100S, Quadro GV100",
    72: "Jetson AGX Xavier, Jetson Xavier NX",
    75: "Tesla T4, RTX 2080|2060|2070, GTX 1650|1660, TITAN RTX, "
    "Quadro RTX 3000|4000|5000|6000|8000, T400|T600|T1000|T4G|T500|T550|T1200, Quadro T1000|T2000",
    80: "A100|A30|A800",
    86: "RTX 3090, A10|A10G|A2|A16|A40, RTX 3050|3060|3070|3080, "
    "RTX A2000|A4000|A4500|A5000|A5500|A6000|A400|A500|A1000|A3000, RTX 2050",
    87: "Jetson AGX Orin, Jetson Orin NX|Nano, Jetson Orin",
    89: "RTX 4090, L4|L20|L40|L40S, RTX 4050|4060|4070|4080, "
    "RTX 2000 Ada, RTX 4000 Ada, RTX 4500 Ada, RTX 5000 Ada, RTX 6000 Ada, "
    "RTX 500 Ada, RTX 1000 Ada, RTX 3000 Ada, RTX 3500 Ada, RTX 5880 Ada",
    90: "H100|H200|GH200|H800|H20",
    100: "B200|GB200",
    103: "B300|GB300",
    110: "Jetson AGX Thor, Jetson T4000|T5000",
    120: "RTX 5090|5080|5050|5060|5070, RTX PRO 2000|4000|4500|5000|6000",
    121: "GB10, DGX Spark",
}

# Vendor, memory, form factor and speed grade: none changes the arch.
_IGNORED_TOKENS = re.compile(
    r"\b(nvidia|nvgpu|geforce|tesla|[0-9]+ ?gb?|sxm[0-9]?|pcie|hbm[0-9]e?|nvl|dgxs|fhhl|sff|mig .*|"
    r"laptop|mobile|gpu|with|max q|design|generation|blackwell|workstation|server|edition|d)\b|"
    r"(?<=[0-9]) ?(ti)? ?(super)?\b"
)
# Tokens that users often omit, although they can distinguish two GPUs.
_OPTIONAL_TOKENS = ("quadro", "jetson", "agx", "pro", "ada", "pascal", "gtx", "rtx", "gt")


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: Arch

    def __str__(self) -> str:
        return self.name if self.name == self.arch.sm else f"{self.name} ({self.arch})"


def get_gpu_names(arch: Arch) -> tuple[str, ...]:
    """Return the GPU names for `arch`, most common first."""
    names = []
    for group in filter(None, _GPU_NAMES.get(arch.number, "").split(", ")):
        first_name, *models = group.split("|")
        family = first_name.rpartition(" ")[0]
        names += [first_name, *(f"{family} {model}".strip() for model in models)]
    return tuple(names)


def describe_arch(arch: Arch, max_examples: int = 2) -> str:
    """Format `arch` with up to `max_examples` GPU names: "sm_35 (Tesla K40, GTX 780)"."""
    examples = format_list(get_gpu_names(arch)[:max_examples]) or arch.generation
    return f"{arch} ({examples})" if examples else arch.sm


def find_gpu(text: str) -> Gpu:
    """Resolve an nvidia-smi name, an informal GPU name or an arch. Raises UsageError."""
    query = text.strip()
    key = "".join(_tokenize_name(query))
    full_name_index, abbreviation_index = _build_name_index()
    matches = full_name_index.get(key) or abbreviation_index.get(key, [])
    if len({gpu.arch for gpu in matches}) == 1:
        grades = re.findall(r"ti|super", re.sub(r"^.*[0-9]{3}|^\D*$", "", query.lower()))
        name = " ".join([matches[0].name, *map(str.title, grades)])
        return Gpu(query if " " in query else name, matches[0].arch)
    if matches:
        raise UsageError(
            f"{query!r} matches several GPUs", f"specify one of: {format_list(matches)}"
        )
    if re.fullmatch(r"(?i)((sm|compute|cc)[_-]?[0-9]{1,2}|[0-9]{1,2})[._]?[0-9][af]?", query):
        arch = parse_known_arch(query).base_arch
        return Gpu(arch.sm, arch)
    raise UsageError(f"{query!r} is not a known GPU", _suggest_gpu(key))


def _suggest_gpu(key: str) -> str:
    full_name_index, _ = _build_name_index()
    close_names = [
        full_name_index[close_key][0].name
        for close_key in difflib.get_close_matches(key, full_name_index, n=3)
    ]
    suggestion = f"did you mean {' or '.join(close_names)}? Otherwise " if close_names else ""
    return (
        f"{suggestion}specify its compute capability, such as 7.5; `nvidia-smi "
        "--query-gpu=compute_cap --format=csv` prints it"
    )


def _tokenize_name(name: str) -> list[str]:
    return _IGNORED_TOKENS.sub(" ", re.sub(r"[^a-z0-9]+", " ", name.lower())).split()


@cache
def _build_name_index() -> tuple[dict[str, list[Gpu]], dict[str, list[Gpu]]]:
    """Index GPUs by full name, and by each name with optional tokens omitted."""
    full_name_index: dict[str, list[Gpu]] = {}
    abbreviation_index: dict[str, list[Gpu]] = {}
    for arch in map(Arch, _GPU_NAMES):
        for name in get_gpu_names(arch):
            aliases = {tuple(_tokenize_name(name))}
            full_name_index.setdefault("".join(_tokenize_name(name)), []).append(Gpu(name, arch))
            for optional_token in _OPTIONAL_TOKENS:
                aliases |= {
                    tuple(token for token in tokens if token != optional_token)
                    for tokens in aliases
                }
            for tokens in aliases:
                abbreviation_index.setdefault("".join(tokens), []).append(Gpu(name, arch))
    return full_name_index, abbreviation_index
