# gate_ops on today's CUDA, compiled by conda-forge's nvcc.
package:
  name: gate-ops
  version: 0.1.0
  source: ../../ops_src
  summary: CUDA ops for NumPy arrays
  license: MIT

cuda: [12.9, 13.0]
cudnn: [9.10, 9.12]
python: [3.12]
archs: [sm_75, sm_80, sm_86, sm_89, sm_90, sm_100, sm_120]
formats: [conda, wheel]

# cuDNN 9.12 is the first for CUDA 13, so CUDA 13.0 × cuDNN 9.10 is dropped by itself.
exclude:
  - {cuda: 12.9, cudnn: 9.12, reason: one cuDNN for each CUDA is enough here}

requirements:
  run: [numpy]

gate:
  evidence: emulated
  kernels: all
