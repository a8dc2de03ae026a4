"""Run one job in a bundle and print its report as one prefixed JSON line.

    env/bin/python agent/cudagate_job.py JOB

JOB is base64-encoded JSON, which needs no shell quoting. `runners.job` generates it.
"""

import base64
import json
import os
import re
import shutil
import struct
import sys

MYPY = False
if MYPY:
    from typing import Any

    from . import cudagate_loader_log as loader_log
    from . import cudagate_processes as processes
else:
    import cudagate_loader_log as loader_log
    import cudagate_processes as processes

REPORT_PREFIX = "cudagate-report "
AGENT_DIRECTORY = os.path.dirname(os.path.abspath(__file__))
BUNDLE_DIRECTORY = os.path.dirname(AGENT_DIRECTORY)
PROBE_TIMEOUT_SECONDS = 120
LOG_HEAD_BYTES, LOG_TAIL_BYTES = 20000, 180000
# Variables that a scheduler or container uses to assign GPUs. Tests inherit no others.
GPU_VARIABLES = re.compile(r"CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|MPS_\w+)$")
DRIVER_PATH_PATTERN = re.compile(r"/libcuda\.so[.0-9]*$")
COUNTER_PATTERN = re.compile(b'"counter":([1-9][0-9]*)}$')
DISABLE_KERNELS_VARIABLES = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
ACTIVATION = (
    'for _f in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do [ -f "$_f" ] && . "$_f"; done\n'
)
STRICT_MODE = "set -e; (set -o pipefail) 2>/dev/null && set -o pipefail\n"  # not in every sh


def to_native_strings(value):
    # type: (Any) -> Any
    """Recursively convert JSON strings to `str`: Python 2 needs bytes for paths and variables."""
    if isinstance(value, dict):
        return {to_native_strings(key): to_native_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_native_strings(item) for item in value]
    if isinstance(value, type(b"".decode())):
        utf8_bytes = value.encode("utf-8")
        return getattr(os, "fsdecode", str)(utf8_bytes)
    return value


def read_bytes(path):
    # type: (str) -> bytes
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as stream:
        return stream.read()


def read_log(path):
    # type: (str) -> str
    with open(path, "rb") as stream:
        head = stream.read(LOG_HEAD_BYTES)
        skipped_bytes = os.path.getsize(path) - LOG_HEAD_BYTES - LOG_TAIL_BYTES
        if skipped_bytes > 0:
            stream.seek(skipped_bytes, os.SEEK_CUR)
            head += ("\n[%d bytes left out]\n" % skipped_bytes).encode()
        return (head + stream.read()).decode("utf-8", "replace")


def run_driver_probe(directory, environment):
    # type: (str, dict[str, str]) -> dict[str, Any]
    log_path = os.path.join(directory, "probe.log")
    argv = [sys.executable, "-E", "-S", os.path.join(AGENT_DIRECTORY, "cudagate_probe.py")]
    status = processes.run_command(argv, directory, environment, log_path, PROBE_TIMEOUT_SECONDS)
    lines = read_log(log_path).splitlines()
    os.remove(log_path)
    if status != 0:
        return {"gpus": [], "problem": "the CUDA driver crashed or hung when asked for its GPUs"}
    return dict(json.loads(lines[-1]))


def meets_minimum_driver(probe_result, minimum_driver):
    # type: (dict[str, Any], dict[str, Any]) -> bool
    if probe_result["driver"] and minimum_driver["driver"]:
        return bool(
            [int(part) for part in probe_result["driver"].split(".")] >= minimum_driver["driver"]
        )
    return bool(probe_result["cuda"] >= minimum_driver["cuda"])


def has_physical_gpu(probe_result):
    # type: (dict[str, Any]) -> bool
    return bool(
        probe_result["gpus"] and probe_result["kernel_device"] and not probe_result["emulator"]
    )


def merge_environment(environment, overrides):
    # type: (dict[str, str], dict[str, str]) -> dict[str, str]
    paths = [source.get("LD_LIBRARY_PATH") for source in (overrides, environment)]
    merged_environment = dict(environment, **overrides)
    merged_environment["LD_LIBRARY_PATH"] = ":".join(path for path in paths if path)
    return merged_environment


def create_gpu_environment(directory, probe_result, gpu):
    # type: (str, dict[str, Any], dict[str, Any]) -> dict[str, str]
    """Return variables that expose only `gpu` and a directory of links to the driver libraries."""
    link_directory = os.path.join(directory, "driver")
    os.mkdir(link_directory)
    library = to_native_strings(probe_result["library"])
    os.symlink(library, os.path.join(link_directory, "libcuda.so.1"))
    os.symlink(library, os.path.join(link_directory, "libcuda.so"))
    for name in os.listdir(os.path.dirname(library)):
        if name.startswith(("libnvidia-", "libdxcore")):
            os.symlink(
                os.path.join(os.path.dirname(library), name), os.path.join(link_directory, name)
            )
    variables = dict(item for item in os.environ.items() if GPU_VARIABLES.match(item[0]))
    visible_devices = variables.get("CUDA_VISIBLE_DEVICES")
    device = visible_devices.split(",")[gpu["index"]] if visible_devices else str(gpu["index"])
    return dict(variables, CUDA_VISIBLE_DEVICES=device, LD_LIBRARY_PATH=link_directory)


def has_kernels(library):
    # type: (str) -> bool
    """Return whether the 64-bit ELF file `library` has a .nv_fatbin section."""
    try:
        with open(library, "rb") as stream:
            table_offset, entry_size, names_index = struct.unpack("<40xQ10xH2xH", stream.read(64))
            stream.seek(table_offset + entry_size * names_index)
            offset, size = struct.unpack("<24xQQ", stream.read(40))
            stream.seek(offset)
            return b".nv_fatbin\0" in stream.read(min(size, 1 << 20))
    except (EnvironmentError, OverflowError, ValueError, struct.error):
        return False


def read_trace(trace_path):
    # type: (str) -> list[list[Any]]
    """Return [offset, line, count] for each line of the trace; see emulator/trace.py."""
    if not os.path.exists(trace_path):
        return []
    counters = read_bytes(trace_path + ".counters")
    rows, offset = [], 0
    with open(trace_path, "rb") as lines:
        for line in lines:
            match = COUNTER_PATTERN.search(line)
            repetitions = (
                struct.unpack_from("=Q", counters, 8 * int(match.group(1)))[0] if match else 0
            )
            rows.append([offset, line.decode("utf-8", "replace"), 1 + repetitions])
            offset += len(line)
    return rows


def read_running_kernels(trace_path):
    # type: (str) -> list[str]
    """Return the kernels in which a process ended; see emulator/trace.py."""
    directory, name = os.path.split(trace_path)
    names = sorted(entry for entry in os.listdir(directory) if entry.startswith(name + ".running."))
    kernels = (read_bytes(os.path.join(directory, entry)).partition(b"\0")[0] for entry in names)
    return [kernel.decode("utf-8", "replace") for kernel in kernels if kernel]


def parse_event_kind(line):
    # type: (str) -> str
    try:
        return str(json.loads(line)["kind"])
    except ValueError:
        return "unsupported"  # a line that a killed process did not finish


def run_tests(job, run_name, variables, skip_patterns):
    # type: (dict[str, Any], str, dict[str, str], list[str]) -> Any
    directory = os.path.join(job["directory"], run_name)
    work_directory, home, temp_directory = [
        os.path.join(directory, part) for part in ("work", "home", "tmp")
    ]
    shutil.copytree(os.path.join(BUNDLE_DIRECTORY, "suite"), work_directory, symlinks=True)
    os.mkdir(home)
    os.mkdir(temp_directory)
    log_path, events_path, junit_path = [
        os.path.join(directory, part) for part in ("log", "events", "junit.xml")
    ]
    hook_settings = {
        "events": events_path,
        "trace": job["trace"],
        "work": work_directory,
        "leave_out": skip_patterns,
    }
    environment = dict(
        merge_environment(job["environment"], variables),
        HOME=home,
        TMPDIR=temp_directory,
        CUDAGATE_JUNIT=junit_path,
        CUDAGATE_WATCH=json.dumps(dict(job["watch"], **hook_settings)),
        CUDAGATE_EVIDENCE=run_name if run_name == "emulated" else "hardware",
    )
    environment.update(loader_log.get_logging_variables(directory))
    shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
    argv = [shell, "-c", ACTIVATION + STRICT_MODE + job["command"]]
    status = processes.run_command(argv, work_directory, environment, log_path, job["timeout"])
    libraries = loader_log.read_loaded_libraries(directory, BUNDLE_DIRECTORY)
    loaded_paths = sorted(
        {library["path"] for library in libraries if os.path.isabs(library["path"])}
    )
    return {
        "status": status,
        "log": read_log(log_path),
        "events": read_bytes(events_path).decode("utf-8", "replace"),
        "junit": read_bytes(junit_path).decode("utf-8", "replace"),
        "libraries": libraries,
        "drivers": sorted(
            {os.path.realpath(path) for path in loaded_paths if DRIVER_PATH_PATTERN.search(path)}
        ),
        "with_kernels": [os.path.basename(path) for path in loaded_paths if has_kernels(path)],
    }


def detect_kernel_launches(job, variables):
    # type: (dict[str, Any], dict[str, str]) -> dict[str, Any]
    """Rerun the tests on the emulator, because a real driver does not report kernel launches.

    If the emulator cannot run the tests, or replaces a library's kernels, add a control run on the
    GPU with both cubin and PTX loading disabled. Tests that pass in that run launch no kernel.
    """
    launch_job = dict(job, timeout=job["launch_seconds"])
    launch_run = run_tests(launch_job, "launch", job["emulator"], [])
    launch_run["trace"] = read_trace(job["trace"])
    event_kinds = {parse_event_kind(line) for _, line, _ in launch_run["trace"]}
    if launch_run["status"] == 0 and not event_kinds & {"runtime", "unsupported", "library"}:
        return {"launch": launch_run}
    control_run = run_tests(job, "control", dict(variables, **DISABLE_KERNELS_VARIABLES), [])
    return {"launch": launch_run, "control": control_run}


def run_on_gpu(job, probe_result, gpu):
    # type: (dict[str, Any], dict[str, Any], dict[str, Any]) -> dict[str, Any]
    variables = create_gpu_environment(job["directory"], probe_result, gpu)
    # Probe again in the test environment, to check the GPU that the tests will use.
    test_probe = run_driver_probe(
        job["directory"], merge_environment(job["environment"], variables)
    )
    report = {"probe": test_probe}
    if not has_physical_gpu(test_probe) or test_probe["gpus"][0]["arch"] != job["arch"]:
        return report
    report["hardware"] = run_tests(job, "hardware", variables, [])
    if report["hardware"]["status"] != 0:
        return report
    report.update(detect_kernel_launches(job, variables))
    if job["jit"] and meets_minimum_driver(test_probe, job["jit"]):
        jit_variables = dict(variables, CUDA_FORCE_PTX_JIT="1")
        report["jit"] = run_tests(job, "jit", jit_variables, job["needs_hardware"])
    return report


def run_job(job):
    # type: (dict[str, Any]) -> dict[str, Any]
    report = {}  # type: dict[str, Any]
    if job["minimum_driver"]:
        probe_result = report["probe"] = run_driver_probe(job["directory"], dict(os.environ))
        if has_physical_gpu(probe_result):
            matching_gpus = [gpu for gpu in probe_result["gpus"] if gpu["arch"] == job["arch"]]
            if not matching_gpus:
                return report
            if meets_minimum_driver(probe_result, job["minimum_driver"]):
                return run_on_gpu(job, probe_result, matching_gpus[0])
    report["emulated"] = run_tests(job, "emulated", job["emulator"], job["needs_hardware"])
    report["emulated"]["trace"] = read_trace(job["trace"])
    report["emulated"]["running_kernels"] = read_running_kernels(job["trace"])
    return report


def main(encoded_job):
    # type: (str) -> None
    job = to_native_strings(json.loads(base64.b64decode(encoded_job).decode("ascii")))
    if "SLURM_JOB_ID" in os.environ:  # Slurm orders GPUs by PCI bus, CUDA by speed
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    processes.become_subreaper()
    processes.exit_on_disconnect(job["attached"])
    os.makedirs(job["directory"])
    try:
        report = dict(run_job(job), token=job["token"], host=os.uname()[1])
    finally:
        shutil.rmtree(job["directory"], ignore_errors=True)
    sys.stdout.write("\n" + REPORT_PREFIX + json.dumps(report) + "\n")
    sys.stdout.flush()
    os._exit(0)  # a normal exit could block on, or crash in, the stdin reader thread


if __name__ == "__main__":
    main(sys.argv[1])
