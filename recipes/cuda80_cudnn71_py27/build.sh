# Written by `cudagate render` (c04556143276). Edit the matrix.
set -eo pipefail

# Sets NVCC, CUDA_HOME, CUDNN_ROOT and CUDACXX for the clang route.
source "${CUDAGATE_TOOLCHAIN:-$RECIPE_DIR}/activate.sh"

export NVCC_GENCODE='-gencode arch=compute_35,code=compute_35 -gencode arch=compute_37,code=compute_37 -gencode arch=compute_50,code=compute_50 -gencode arch=compute_52,code=compute_52 -gencode arch=compute_60,code=compute_60 -gencode arch=compute_61,code=compute_61'
export CUDAARCHS='35-virtual;37-virtual;50-virtual;52-virtual;60-virtual;61-virtual'
export TORCH_CUDA_ARCH_LIST='3.5+PTX;3.7+PTX;5.0+PTX;5.2+PTX;6.0+PTX;6.1+PTX'
export CUPY_NVCC_GENERATE_CODE='arch=compute_35,code=compute_35;arch=compute_37,code=compute_37;arch=compute_50,code=compute_50;arch=compute_52,code=compute_52;arch=compute_60,code=compute_60;arch=compute_61,code=compute_61'
export TF_CUDA_COMPUTE_CAPABILITIES=compute_35,compute_37,compute_50,compute_52,compute_60,compute_61
export HERMETIC_CUDA_COMPUTE_CAPABILITIES=compute_35,compute_37,compute_50,compute_52,compute_60,compute_61
export CUDA_ARCH_BIN=''
export CUDA_ARCH_PTX='35 37 50 52 60 61'
export CUDAGATE_CELL=cuda80_cudnn71_py27
export CUDAGATE_VERSION=0.1.0
export SETUPTOOLS_SCM_PRETEND_VERSION=0.1.0

(
"$PYTHON" -m pip install . --no-deps --no-build-isolation -v
)

cudagate-write-manifest "$PREFIX"/share/cudagate/gate-ops.json
