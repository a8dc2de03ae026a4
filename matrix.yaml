# yaml-language-server: $schema=verifier/cudagate/schemas/matrix.schema.json
package:
  name: gate-ops
  version: 0.1.0
  source: ops_src
  summary: CUDA ops for NumPy arrays
  license: MIT

cuda: [8.0, 9.2, 10.0, 10.2]
cudnn: [7.1, 7.6]
python: [2.7, 3.7]
archs: [sm_35, sm_37, sm_50, sm_52, sm_60, sm_61, sm_70, sm_75]
formats: [conda, wheel]

exclude:
  - {cuda: 9.2, cudnn: 7.1, reason: conda-forge has no cuDNN 7.1}

cudnn_archives:
  # No channel has a cuDNN for CUDA 8.0. CuPy's wheel for it carries NVIDIA's 7.1.2.
  - cuda: 8.0
    cudnn: 7.1
    wheel: cupy_cuda80-7.8.0-cp36-cp36m-manylinux1_x86_64.whl
    sha256: 71536358e8218481110db47f375d87adc1636754fb12af879282d09473e76186
    header: cupy/.data/include/cudnn.h
    library: cupy/.data/lib/libcudnn.so.7

toolkits:
  # 8.0 builds with clang, as PTX. For native cubins, add `8.0: {path: DIRECTORY}` with your own toolkit.
  9.2: {route: nvrtc}
  10.0: {route: nvrtc}
  10.2: {route: nvrtc}

requirements:
  run: [numpy]

gate:
  evidence: emulated
  kernels: all
