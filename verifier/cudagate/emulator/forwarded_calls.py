"""The runtime's calls that have the parameters of a driver call, and the stubs that forward them.

A test compares the parameters of each pair in NVIDIA's headers.
"""

from collections.abc import Mapping

from cudagate.cuda.drivers import load_driver_call_versions

# The names without the prefixes `cuda` and `cu`.
_COMMON_NAMES = """
    DeviceGetDefaultMemPool DeviceGetGraphMemAttribute DeviceGetP2PAttribute DeviceGraphMemTrim
    DeviceGetMemPool DeviceSetGraphMemAttribute DeviceSetMemPool EventRecordWithFlags
    GraphAddChildGraphNode GraphAddDependencies GraphAddDependencies_v2 GraphAddEmptyNode
    GraphAddEventRecordNode GraphAddEventWaitNode GraphAddHostNode GraphAddMemAllocNode
    GraphAddMemFreeNode GraphChildGraphNodeGetGraph GraphClone GraphCreate GraphDebugDotPrint
    GraphDestroy GraphDestroyNode GraphEventRecordNodeGetEvent GraphEventRecordNodeSetEvent
    GraphEventWaitNodeGetEvent GraphEventWaitNodeSetEvent GraphExecChildGraphNodeSetParams
    GraphExecDestroy GraphExecEventRecordNodeSetEvent GraphExecEventWaitNodeSetEvent
    GraphExecGetFlags GraphExecHostNodeSetParams GraphExecUpdate GraphGetEdges GraphGetEdges_v2
    GraphGetNodes GraphGetRootNodes GraphHostNodeGetParams GraphHostNodeSetParams GraphInstantiate
    GraphInstantiateWithFlags GraphInstantiateWithParams GraphKernelNodeCopyAttributes
    GraphKernelNodeGetAttribute GraphKernelNodeSetAttribute GraphLaunch GraphMemAllocNodeGetParams
    GraphMemFreeNodeGetParams GraphMemsetNodeGetParams GraphMemsetNodeSetParams GraphNodeFindInClone
    GraphNodeGetDependencies GraphNodeGetDependencies_v2 GraphNodeGetDependentNodes
    GraphNodeGetDependentNodes_v2 GraphNodeGetEnabled GraphNodeGetType GraphNodeSetEnabled
    GraphReleaseUserObject GraphRemoveDependencies GraphRemoveDependencies_v2 GraphRetainUserObject
    GraphUpload LaunchHostFunc MemPoolCreate MemPoolDestroy MemPoolExportPointer
    MemPoolExportToShareableHandle MemPoolGetAccess MemPoolGetAttribute
    MemPoolImportFromShareableHandle MemPoolImportPointer MemPoolSetAccess MemPoolSetAttribute
    MemPoolTrimTo StreamBeginCapture StreamBeginCaptureToGraph StreamEndCapture StreamGetCaptureInfo
    StreamGetCaptureInfo_v2 StreamGetCaptureInfo_v3 StreamIsCapturing
    StreamUpdateCaptureDependencies StreamUpdateCaptureDependencies_v2 UserObjectCreate
    UserObjectRelease UserObjectRetain
    CtxResetPersistingL2Cache StreamCopyAttributes StreamGetAttribute StreamSetAttribute
"""
_FIRST_TARGETS = {
    **{f"cuda{name}": f"cu{name}" for name in _COMMON_NAMES.split()},
    "cudaFreeAsync": "cuMemFreeAsync",
    "cudaMallocAsync": "cuMemAllocAsync",
    "cudaMallocFromPoolAsync": "cuMemAllocFromPoolAsync",
}
# The runtime version that changed the parameters of a call, and its target from then on.
_LATER_TARGETS = {
    "cudaStreamBeginCapture": (10010, "cuStreamBeginCapture_v2"),
    "cudaGraphExecUpdate": (12000, "cuGraphExecUpdate_v2"),
    "cudaGraphInstantiate": (12000, "cuGraphInstantiateWithFlags"),
    "cudaGraphAddDependencies": (13000, "cuGraphAddDependencies_v2"),
    "cudaGraphGetEdges": (13000, "cuGraphGetEdges_v2"),
    "cudaGraphNodeGetDependencies": (13000, "cuGraphNodeGetDependencies_v2"),
    "cudaGraphNodeGetDependentNodes": (13000, "cuGraphNodeGetDependentNodes_v2"),
    "cudaGraphRemoveDependencies": (13000, "cuGraphRemoveDependencies_v2"),
    "cudaStreamGetCaptureInfo": (13000, "cuStreamGetCaptureInfo_v3"),
    "cudaStreamUpdateCaptureDependencies": (13000, "cuStreamUpdateCaptureDependencies_v2"),
}
# For each runtime call: the first runtime version of each target, newest first, and that target.
FORWARDED_CALLS: Mapping[str, list[tuple[int, str]]] = {
    name: [*filter(None, [_LATER_TARGETS.get(name)]), (0, target)]
    for name, target in _FIRST_TARGETS.items()
}


def generate_forwarding_stubs() -> str:
    """Return C that defines each of FORWARDED_CALLS. The driver's calls must be declared."""
    lines = ['#include "runtime/forwarding.h"']
    for name, targets in FORWARDED_CALLS.items():
        rows = []
        for first_runtime, target in targets:
            driver = load_driver_call_versions()[target]
            first_driver = driver.major * 1000 + driver.minor * 10
            rows.append(f"{{{first_runtime}, {first_driver}, (void *){target}}}")
        lines.append(
            f'__attribute__((visibility("default"))) int {name}(FORWARDED_PARAMETERS) {{\n'
            f"  static const struct forwarding_target targets[] = {{{', '.join(rows)}}};\n"
            "  return forward_runtime_call(__builtin_return_address(0), targets,"
            " FORWARDED_ARGUMENTS);\n}"
        )
    return "\n".join(lines)
