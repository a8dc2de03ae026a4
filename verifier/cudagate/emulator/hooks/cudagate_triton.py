"""Adapts Triton to the emulator: saves the PTX of cached cubins, and autotunes without timing."""

import ctypes
import os

MYPY = False
if MYPY:
    from typing import Any, Callable

    from . import cudagate_trace as trace
else:
    import cudagate_trace as trace

__tracebackhide__ = True  # pytest omits this module's frames

ALL_CONFIGS_VARIABLE = "CUDAGATE_TRITON_ALL_CONFIGS"
# The three quantiles that the autotuner compares. Among equal timings it selects the first.
LAUNCHED_TIMINGS = [0.0] * 3
SKIPPED_TIMINGS = [float("inf")] * 3


def patch_compiler(module):
    # type: (Any) -> None
    """Save the PTX of each kernel, since ptxas does not run for one from Triton's disk cache."""
    save_cubin_source = trace.find_library_function("cudagate_save_cubin_source")
    if not save_cubin_source:
        return
    save_cubin_source.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p
    original_init = module.CompiledKernel.__init__

    def init_kernel(kernel, *args, **kwargs):
        # type: (Any, *Any, **Any) -> None
        original_init(kernel, *args, **kwargs)
        cubin, ptx = kernel.asm.get("cubin"), kernel.asm.get("ptx")
        if cubin and ptx:
            save_cubin_source(cubin, len(cubin), ptx.encode("utf-8"))

    module.CompiledKernel.__init__ = init_kernel


def launch_once(launch_kernel, *args, **kwargs):
    # type: (Callable[[], None], *Any, **Any) -> list[float]
    """Replace `do_bench`. One launch suffices to expose a missing `reset_to_zero`."""
    launch_kernel()
    return LAUNCHED_TIMINGS


def run_without_disk_cache(autotuner, key, configs, run_benchmark):
    # type: (Any, Any, Any, Callable[[], None]) -> bool
    """Replace `check_disk_cache`, whose timings a GPU would later use. Return False for a miss."""
    run_benchmark()
    return False


def report_skipped_configs(autotuner, config):
    # type: (Any, Any) -> None
    function = autotuner.fn
    while hasattr(function, "fn"):
        function = function.fn
    settings = dict(config.kwargs, num_warps=config.num_warps, num_stages=config.num_stages)
    trace.append_event(
        "unchecked",
        "Triton's autotuner ran 1 of the %d configurations of %s (%s); %s=1 launches each once"
        % (
            len(autotuner.configs),
            function.__name__,
            ", ".join("%s=%s" % item for item in settings.items()),
            ALL_CONFIGS_VARIABLE,
        ),
    )


def patch_autotuner(module):
    # type: (Any) -> None
    """Select the first configuration that compiles and fits the GPU, and skip the later ones."""
    if not trace.TRACE_PATH:
        return
    original_prune_configs = module.Autotuner.prune_configs
    original_bench = module.Autotuner._bench

    def prune_configs(autotuner, *args, **kwargs):
        # type: (Any, *Any, **Any) -> Any
        autotuner.cudagate_skips_configs = False  # each tuning starts with this call
        autotuner.do_bench = launch_once
        return original_prune_configs(autotuner, *args, **kwargs)

    def try_config(autotuner, *args, **kwargs):
        # type: (Any, *Any, **Any) -> Any
        if getattr(autotuner, "cudagate_skips_configs", False):
            return SKIPPED_TIMINGS
        timings = original_bench(autotuner, *args, **kwargs)
        if timings is LAUNCHED_TIMINGS and os.environ.get(ALL_CONFIGS_VARIABLE) != "1":
            autotuner.cudagate_skips_configs = True
            report_skipped_configs(autotuner, kwargs["config"])
        return timings

    module.Autotuner.prune_configs = prune_configs
    module.Autotuner._bench = try_config
    module.Autotuner.check_disk_cache = run_without_disk_cache
    module.do_bench = launch_once  # Triton 3.1 and earlier call this instead of the attribute
