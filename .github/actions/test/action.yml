name: cudagate test
description: Run the GPU tests of CUDA packages for each arch on the CPU, with a sanitizer. Needs no GPU or toolkit.

inputs:
  artifacts:
    description: Files, directories or globs, one on each line. With matrix, the one directory that holds them.
    default: dist
  tests:
    description: The directory that pytest runs. Not used with matrix.
    default: tests
  arch:
    description: The GPUs to emulate, such as sm_75,sm_90. Required, unless matrix gives them.
    default: ""
  matrix:
    description: A matrix.yaml to take the archs and the tests from.
    default: ""
  requirements:
    description: More packages for the tests, one on each line, such as torch==2.16.*. Not used with matrix.
    default: ""
  arguments:
    description: More arguments for `cudagate test`, one on each line, such as --timeout=1800.
    default: ""

runs:
  using: composite
  steps:
    # uv's Python runs in any container, and the caller's own stays as it is.
    - uses: astral-sh/setup-uv@v10.4.2
      with:
        version: latest
        enable-cache: false
    - name: Install cudagate from this action's own commit
      shell: bash
      run: |
        uv venv --no-config --clear --python 3.15 "$RUNNER_TEMP/cudagate"
        uv pip install --no-config --no-cache --quiet --python "$RUNNER_TEMP/cudagate" \
          "$GITHUB_ACTION_PATH/../../.."
    - uses: actions/cache/restore@v6
      with:
        path: |
          ~/.cache/cudagate/cubins
          ~/.cache/cudagate/emulator
          ~/.cache/cudagate/kernels
        key: cudagate-kernels-${{ runner.arch }}-${{ github.job }}-${{ strategy.job-index }}-run${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: cudagate-kernels-${{ runner.arch }}-${{ github.job }}-${{ strategy.job-index }}-run
      id: cache
    # Inputs reach the shell as variables, so that none can be read as code.
    - name: Test
      shell: bash
      env:
        ARTIFACTS: ${{ inputs.artifacts }}
        TESTS: ${{ inputs.tests }}
        ARCH: ${{ inputs.arch }}
        MATRIX: ${{ inputs.matrix }}
        REQUIREMENTS: ${{ inputs.requirements }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        IFS=$'\n'
        shopt -s globstar
        argv=(--format=github ${ARCH:+"--arch=$ARCH"})
        if [ -n "$MATRIX" ]; then
          argv+=("--matrix=$MATRIX" "--dist=${ARTIFACTS%$'\n'}")
        else
          argv+=("--tests=$TESTS" $ARTIFACTS)
        fi
        set -o noglob
        for requirement in $REQUIREMENTS; do argv+=("--with=$requirement"); done
        "$RUNNER_TEMP/cudagate/bin/cudagate" test "${argv[@]}" $ARGUMENTS
    - if: ${{ !cancelled() }}
      uses: actions/cache/save@v6
      with:
        path: |
          ~/.cache/cudagate/cubins
          ~/.cache/cudagate/emulator
          ~/.cache/cudagate/kernels
        key: ${{ steps.cache.outputs.cache-primary-key }}
