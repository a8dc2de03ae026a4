# Written by `cudagate render` (5c2194ede35c). Edit the matrix.
# Cubins: sm_35, sm_37, sm_50, sm_52, sm_60, sm_61, sm_70, sm_75
# PTX: compute_75
# Route: nvrtc. It requires driver 450.80.02 or newer.

package:
  name: gate-ops
  version: "0.1.0"

source:
  path: "../../ops_src"

build:
  number: 0
  string: cuda100_cudnn76_py27_h9d88329_0
  script_env:
    - CUDAGATE_TOOLCHAIN
    - PIP_INDEX_URL  # only without cudagate
    - PIP_CERT  # only without cudagate
    - PIP_CONFIG_FILE  # only without cudagate

requirements:
  build:
    - gcc_linux-64 >=12,<14
    - gxx_linux-64 >=12,<14
    - sysroot_linux-64 2.17.*
    - cuda-nvcc-tools 12.0.*  # only without cudagate
    - python 3.12.*  # only without cudagate
    - pip  # only without cudagate
  host:
    - python 2.7.*
    - pip
    - setuptools
    - wheel
    - libxcrypt
    - cudatoolkit 10.0.*
    - cudnn 7.6.*
  run:
    - python >=2.7,<2.8.0a0
    - cudatoolkit 10.0.*
    - cudnn 7.6.*
    - numpy
  run_constrained:
    - __cuda >=11.0

about:
  summary: CUDA ops for NumPy arrays
  license: MIT
