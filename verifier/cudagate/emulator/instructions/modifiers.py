"""Consumes the modifiers of one instruction."""

from collections.abc import Callable

from cudagate.emulator.errors import UnsupportedPtxError


class Modifiers:
    """Any modifier that no one takes makes the instruction unsupported."""

    def __init__(self, opcode: str, modifiers: tuple[str, ...]) -> None:
        self.opcode = opcode
        self.remaining = list(modifiers)
        self._original = modifiers

    def take(self, *names: str) -> str:
        """Remove and return the first modifier that is one of `names`; "" if there is none."""
        return self.take_matching(names.__contains__)

    def take_matching(self, predicate: Callable[[str], object]) -> str:
        modifier = next(filter(predicate, self.remaining), "")
        if modifier:
            self.remaining.remove(modifier)
        return modifier

    def discard(self, *names: str) -> None:
        self.remaining = [modifier for modifier in self.remaining if modifier not in names]

    def discard_all(self) -> None:
        self.remaining = []

    def require(self, *names: str) -> str:
        if not (modifier := self.take(*names)):
            raise self.create_error()
        return modifier

    def require_empty(self) -> None:
        if self.remaining:
            raise self.create_error()

    def create_error(self) -> UnsupportedPtxError:
        mnemonic = ".".join((self.opcode, *self._original))
        return UnsupportedPtxError(f"the instruction `{mnemonic[:80]}`")
