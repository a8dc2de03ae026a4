"""Maps a file or a kernel of a build, which may have run elsewhere, to a file of the checkout."""

import operator
import os
import re
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath

type SourceLocation = tuple[str, int]  # a path relative to the checkout, and a line or 0

_KERNEL_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".inl")
_IGNORED_DIRECTORIES = ("build", "dist", "node_modules", "site-packages")
# The toolkit's and the dependencies' headers, whose names a project may also use.
_EXTERNAL_PATH_PATTERN = re.compile(r"^/usr/(local/cuda|include)|/(site-packages|targets)/")


class SourceIndex:
    def __init__(self, root: Path) -> None:
        self._root = root

    def find_file(self, path: str) -> str | None:
        """Return the one file that shares the most trailing components with `path`, or None."""
        parts = PurePosixPath(os.path.normpath(path)).parts[::-1]
        if not path or _EXTERNAL_PATH_PATTERN.search(path):
            return None
        scores = {
            file: sum(takewhile(bool, map(operator.eq, parts, reversed(file.parts), strict=False)))
            for file in self._files
            if file.name == parts[0]
        }
        best_files = [file for file, score in scores.items() if score == max(scores.values())]
        complete_matches = [file for file in best_files if scores[file] == len(file.parts)]
        candidates = complete_matches or best_files
        return str(candidates[0]) if len(candidates) == 1 else None

    def find_kernel(self, name: str) -> SourceLocation | None:
        """Return the definition of the kernel with the unqualified `name`, if there is only one."""
        pattern = re.compile(rf"__global__[^;{{}}]*?\b({re.escape(name)})\s*\([^;{{]*\{{")
        locations = [
            (str(file), text.count("\n", 0, match.start(1)) + 1)
            for file, text in self._kernel_sources.items()
            for match in pattern.finditer(text)
        ]
        return locations[0] if len(locations) == 1 else None

    def find_test(self, test_id: str) -> SourceLocation | None:
        """Return the definition of the pytest test `test_id`, or else its file."""
        path, *names = test_id.partition("[")[0].split("::")
        if not (file := self.find_file(path)):
            return None
        text, offset = (self._root / file).read_text(errors="replace"), 0
        for name in names:
            pattern = re.compile(rf"\b(def|class) {re.escape(name)}\b")
            if not (match := pattern.search(text, offset)):
                return file, 0
            offset = match.start()
        return file, text.count("\n", 0, offset) + 1

    @cached_property
    def _files(self) -> list[PurePosixPath]:
        files = []
        for directory, subdirectories, names in self._root.walk():
            subdirectories[:] = [
                name
                for name in subdirectories
                if name[0] != "." and name not in _IGNORED_DIRECTORIES
            ]
            parent = PurePosixPath(directory.relative_to(self._root))
            files += [parent / name for name in names if (directory / name).is_file()]
        return files

    @cached_property
    def _kernel_sources(self) -> dict[PurePosixPath, str]:
        return {
            file: (self._root / file).read_text(errors="replace")
            for file in self._files
            if file.suffix in _KERNEL_SUFFIXES
        }
