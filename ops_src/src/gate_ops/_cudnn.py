"""Compares the compile-time cuDNN version with the runtime version."""


def decode_version(number):
    # type: (int) -> tuple[int, int, int]
    """Decode a version number: 7605 is 7.6.5 and, from cuDNN 9, 91002 is 9.10.2."""
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return major, rest // 100, rest % 100


def require_compatible(compiled_number, loaded_number):
    # type: (int, int) -> None
    """Raise ImportError unless the loaded cuDNN has the same major and an equal or newer minor."""
    compiled, loaded = decode_version(compiled_number), decode_version(loaded_number)
    if loaded[0] != compiled[0] or loaded[1] < compiled[1]:
        raise ImportError(
            "gate_ops was compiled against cuDNN %d.%d.%d, but cuDNN %d.%d.%d is loaded. "
            "Install cuDNN >=%d.%d,<%d, and check that LD_LIBRARY_PATH has no other cuDNN."
            % (compiled + loaded + (compiled[0], compiled[1], compiled[0] + 1))
        )
