"""Installs the emulator's hooks when Python starts, then imports the module that this one hides."""

import os
import sys

MYPY = False
if MYPY:
    from typing import Any

PYTEST_PLUGIN = "cudagate_errors"
DIRECTORY = os.path.dirname(os.path.abspath(__file__))
# For each third-party module: the hook module, and its function that patches the imported module.
PATCHES = {
    "torch": ("cudagate_torch", "enable_cpu_fallback"),
    "triton.compiler.compiler": ("cudagate_triton", "patch_compiler"),
    "triton.runtime.autotuner": ("cudagate_triton", "patch_autotuner"),
}
TORCH_VARIABLES = {
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # the pool would hide an out-of-bounds access
    "THP_MEM_ALLOC_ENABLE": "1",  # without huge pages, page faults double the time of a large op
}


class PatchingFinder(object):
    """Applies `PATCHES` immediately after each module is imported."""

    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name not in PATCHES:
            return None
        if name == "torch" and os.environ.get("CUDAGATE_EMULATOR_TORCH_KERNELS"):
            return None
        finders = [finder for finder in sys.meta_path if finder is not self]
        specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
        spec = next((candidate for candidate in specs if candidate), None)  # type: Any
        if spec and spec.loader:
            original_exec_module = spec.loader.exec_module

            def exec_module(module):
                # type: (Any) -> None
                if name == "torch":
                    os.environ.update(TORCH_VARIABLES)
                original_exec_module(module)
                hook_name, function_name = PATCHES[name]
                getattr(__import__(hook_name), function_name)(module)

            spec.loader.exec_module = exec_module
        return spec


def install_hooks():
    # type: () -> None
    plugins = [name for name in os.environ.get("PYTEST_PLUGINS", "").split(",") if name]
    if PYTEST_PLUGIN not in plugins:
        os.environ["PYTEST_PLUGINS"] = ",".join(plugins + [PYTEST_PLUGIN])
    if sys.version_info[0] > 2:
        sys.meta_path.insert(0, PatchingFinder())


def import_hidden_module():
    # type: () -> None
    """Import the environment's own sitecustomize, if it has one."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != DIRECTORY]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if __name__ not in str(error):
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)
        sys.path.append(DIRECTORY)


if __name__ == "sitecustomize":
    install_hooks()
    import_hidden_module()
