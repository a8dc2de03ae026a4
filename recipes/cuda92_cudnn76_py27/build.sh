# Written by `cudagate render` (fd614c8f307f). Edit the matrix.
set -eo pipefail

# Sets NVCC, CUDA_HOME, CUDNN_ROOT and CUDACXX for the nvrtc route.
source "${CUDAGATE_TOOLCHAIN:-$RECIPE_DIR}/activate.sh"

export NVCC_GENCODE='-gencode arch=compute_35,code=sm_35 -gencode arch=compute_37,code=sm_37 -gencode arch=compute_50,code=sm_50 -gencode arch=compute_52,code=sm_52 -gencode arch=compute_60,code=sm_60 -gencode arch=compute_61,code=sm_61 -gencode arch=compute_70,code=sm_70 -gencode arch=compute_70,code=compute_70'
export CUDAARCHS='35-real;37-real;50-real;52-real;60-real;61-real;70'
export TORCH_CUDA_ARCH_LIST='3.5;3.7;5.0;5.2;6.0;6.1;7.0+PTX'
export CUPY_NVCC_GENERATE_CODE='arch=compute_35,code=sm_35;arch=compute_37,code=sm_37;arch=compute_50,code=sm_50;arch=compute_52,code=sm_52;arch=compute_60,code=sm_60;arch=compute_61,code=sm_61;arch=compute_70,code=sm_70;arch=compute_70,code=compute_70'
export TF_CUDA_COMPUTE_CAPABILITIES=sm_35,sm_37,sm_50,sm_52,sm_60,sm_61,compute_70
export HERMETIC_CUDA_COMPUTE_CAPABILITIES=sm_35,sm_37,sm_50,sm_52,sm_60,sm_61,compute_70
export CUDA_ARCH_BIN='35 37 50 52 60 61 70'
export CUDA_ARCH_PTX=70
export CUDAGATE_CELL=cuda92_cudnn76_py27
export CUDAGATE_VERSION=0.1.0
export SETUPTOOLS_SCM_PRETEND_VERSION=0.1.0

(
"$PYTHON" -m pip install . --no-deps --no-build-isolation -v
)

cudagate-write-manifest "$PREFIX"/share/cudagate/gate-ops.json
