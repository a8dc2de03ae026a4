# Written by `cudagate render` (c04556143276). Edit the matrix.
# Cubins: none
# PTX: compute_35, compute_37, compute_50, compute_52, compute_60, compute_61
# Route: clang. It requires driver 367.48 or newer.

package:
  name: gate-ops
  version: "0.1.0"

source:
  path: "../../ops_src"

build:
  number: 0
  string: cuda80_cudnn71_py27_h99ccc57_0
  script_env:
    - CUDAGATE_TOOLCHAIN
    - PIP_INDEX_URL  # only without cudagate
    - PIP_CERT  # only without cudagate
    - PIP_CONFIG_FILE  # only without cudagate

requirements:
  build:
    - gcc_linux-64 13.*
    - gxx_linux-64 13.*
    - sysroot_linux-64 2.17.*
    - clang-18 18.*  # only without cudagate
    - cramjam  # only without cudagate
    - python 3.12.*  # only without cudagate
    - pip  # only without cudagate
  host:
    - python 2.7.*
    - pip
    - setuptools
    - wheel
    - libxcrypt
  run:
    - python >=2.7,<2.8.0a0
    - numpy
  run_constrained:
    - __cuda >=8.0

about:
  summary: CUDA ops for NumPy arrays
  license: MIT
