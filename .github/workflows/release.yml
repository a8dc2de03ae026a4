# Written by cudagate. The cells, containers and runner labels come from the matrix file when the
# workflow runs, so a change to the matrix needs no change here.
#
# Commit matrix.lock, which `cudagate lock` writes: the builds use no other packages.
#
# It publishes to GitHub Pages, unless the matrix has `workflow: {pages: none}`. Once, in the
# repository's settings: set the source of Pages to GitHub Actions, and let the github-pages
# environment deploy from the tags v*.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:
    inputs:
      first_release:
        description: Nothing is published yet, so there is no ledger to compare with
        type: boolean
        default: false

permissions:
  contents: read

# Each release extends the ledger of the one before it.
concurrency:
  group: release
  cancel-in-progress: false
  queue: max  # by default, a third run would cancel the pending second one

defaults:
  run:
    shell: bash

env:
  # A path or URL for pip. cudagate is not on PyPI: never put its bare name here.
  CUDAGATE_SOURCE: "."
  MATRIX: "matrix.yaml"
  SUBMODULES: recursive  # or false

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    outputs:
      build: ${{ steps.plan.outputs.build }}
      test: ${{ steps.plan.outputs.test }}
      services: ${{ steps.plan.outputs.services }}
      pages: ${{ steps.plan.outputs.pages }}
      ledger_repository: ${{ steps.plan.outputs.ledger_repository }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          submodules: ${{ env.SUBMODULES }}
      - uses: astral-sh/setup-uv@v10.4.2
        with:
          version: latest
          enable-cache: false
      - name: Install cudagate
        run: |
          uv venv --no-config --python 3.15 "$RUNNER_TEMP/cudagate"
          uv pip install --no-config --no-cache --python "$RUNNER_TEMP/cudagate" \
            "${CUDAGATE_SOURCE:?set this repository variable to the git URL of cudagate}"
          echo "$RUNNER_TEMP/cudagate/bin" >> "$GITHUB_PATH"
      - id: plan
        run: cudagate plan --matrix "$MATRIX" --format github | tee -a "$GITHUB_OUTPUT"

  build:
    name: build ${{ matrix.cell }}
    needs: plan
    runs-on: ${{ matrix.labels || 'ubuntu-latest' }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.build) }}
    env:
      CELL: ${{ matrix.cell }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          submodules: ${{ env.SUBMODULES }}
      - uses: astral-sh/setup-uv@v10.4.2
        with:
          version: latest
          enable-cache: false
      - name: Install cudagate
        run: |
          uv venv --no-config --python 3.15 "$RUNNER_TEMP/cudagate"
          uv pip install --no-config --no-cache --python "$RUNNER_TEMP/cudagate" \
            "${CUDAGATE_SOURCE:?set this repository variable to the git URL of cudagate}"
          echo "$RUNNER_TEMP/cudagate/bin" >> "$GITHUB_PATH"
      - if: matrix.cache && matrix.container == ''
        uses: actions/cache/restore@v6
        with:
          path: ~/.cache/cudagate/objects
          key: objects-${{ matrix.cell }}-run${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: objects-${{ matrix.cell }}-run
      - name: Build
        if: matrix.container == ''
        timeout-minutes: 340  # so that a build that is too long still saves its objects
        run: cudagate build --matrix "$MATRIX" --locked --only "$CELL"
      - if: ${{ !cancelled() && matrix.cache && matrix.container == '' }}
        uses: actions/cache/save@v6
        with:
          path: ~/.cache/cudagate/objects
          key: objects-${{ matrix.cell }}-run${{ github.run_id }}-${{ github.run_attempt }}
      # Not `container:`, since the images that have an old nvcc cannot run the Node of actions.
      # uv brings a Python that runs on their glibc.
      - name: Build in the cell's container
        if: matrix.container != ''
        env:
          IMAGE: ${{ matrix.container }}
        run: |
          tool="$RUNNER_TEMP/tool"
          python -m pip install --target "$tool" uv
          python -m pip wheel --no-deps --wheel-dir "$tool" "$CUDAGATE_SOURCE"
          docker run --rm --user "$(id -u):$(id -g)" --env HOME="$tool" \
            --env GITHUB_REF_TYPE --env GITHUB_REF_NAME \
            --volume "$tool:$tool" --volume "$PWD:$PWD" --workdir "$PWD" \
            --entrypoint "$tool/bin/uv" "$IMAGE" \
            tool run --python 3.15 --no-build --from "$tool"/cudagate-*.whl \
            cudagate build --matrix "$MATRIX" --locked --only "$CELL"
      - uses: actions/upload-artifact@v7
        with:
          name: dist-${{ matrix.cell }}
          path: "dist"
          include-hidden-files: true  # .ptx/, which the tests need
          if-no-files-found: ignore  # an optional cell; the gate blocks on any other
          overwrite: true

  verify:
    needs: build
    if: ${{ !cancelled() && needs.build.result != 'skipped' }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      DIST: "dist"
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          submodules: ${{ env.SUBMODULES }}
      - uses: astral-sh/setup-uv@v10.4.2
        with:
          version: latest
          enable-cache: false
      - name: Install cudagate
        run: |
          uv venv --no-config --python 3.15 "$RUNNER_TEMP/cudagate"
          uv pip install --no-config --no-cache --python "$RUNNER_TEMP/cudagate" \
            "${CUDAGATE_SOURCE:?set this repository variable to the git URL of cudagate}"
          echo "$RUNNER_TEMP/cudagate/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: "dist"
      - run: cudagate verify --matrix "$MATRIX" --format github "$DIST"

  test:
    name: test ${{ matrix.arch }} ${{ matrix.platform }}
    needs: [plan, verify]
    runs-on: ${{ matrix.labels }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.test) }}
    env:
      ARCH: ${{ matrix.arch }}
      GPU_RUNNER: ${{ matrix.runner }}
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          submodules: ${{ env.SUBMODULES }}
      - uses: astral-sh/setup-uv@v10.4.2
        with:
          version: latest
          enable-cache: false
      - name: Install cudagate
        run: |
          uv venv --no-config --python 3.15 "$RUNNER_TEMP/cudagate"
          uv pip install --no-config --no-cache --python "$RUNNER_TEMP/cudagate" \
            "${CUDAGATE_SOURCE:?set this repository variable to the git URL of cudagate}"
          echo "$RUNNER_TEMP/cudagate/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: "dist"
      - run: >-
          cudagate test --matrix "$MATRIX" --arch "$ARCH"
          ${PLATFORM:+--only "$PLATFORM"} ${GPU_RUNNER:+--runner "$GPU_RUNNER"}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.arch }}${{ matrix.platform }}
          path: "results"
          overwrite: true

  # It runs after a failure too, so that every reason for a block is in one report.
  gate:
    needs: [plan, build, verify, test]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
      pages: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          submodules: ${{ env.SUBMODULES }}
      - uses: astral-sh/setup-uv@v10.4.2
        with:
          version: latest
          enable-cache: false
      - name: Install cudagate
        run: |
          uv venv --no-config --python 3.15 "$RUNNER_TEMP/cudagate"
          uv pip install --no-config --no-cache --python "$RUNNER_TEMP/cudagate" \
            "${CUDAGATE_SOURCE:?set this repository variable to the git URL of cudagate}"
          echo "$RUNNER_TEMP/cudagate/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v8
        with:
          pattern: dist-*
          merge-multiple: true
          path: "dist"
      - uses: actions/download-artifact@v8
        with:
          pattern: results-*
          merge-multiple: true
          path: "results"
      - id: pages
        if: needs.plan.outputs.pages != 'none'
        uses: actions/configure-pages@v6
      # Each ledger extends the one before, so the last to be uploaded has every release.
      - name: Fetch the ledger from GitHub Releases
        if: needs.plan.outputs.pages == 'none'
        env:
          GH_TOKEN: ${{ secrets.RELEASE_TOKEN || github.token }}
          REPOSITORY: ${{ needs.plan.outputs.ledger_repository }}
        run: |
          ledgers='.[].assets[] | select(.name == "verified.json") | .updated_at + " " + .url'
          last=$(gh api --paginate "repos/$REPOSITORY/releases" --jq "$ledgers" | sort | tail -n 1)
          mkdir "$RUNNER_TEMP/previous"
          if [ -n "$last" ]; then
            gh api --header "Accept: application/octet-stream" "${last#* }" \
              > "$RUNNER_TEMP/previous/verified.json"
          fi
      - name: Gate
        env:
          JOBS: ${{ toJSON(needs) }}
          PREVIOUS: ${{ steps.pages.outputs.base_url }}
          FIRST: ${{ inputs.first_release && 'yes' || '' }}
        run: >-
          cudagate gate --matrix "$MATRIX" --publish --jobs "$JOBS" --format github
          --previous "${PREVIOUS:-$RUNNER_TEMP/previous}" ${FIRST:+--first-release}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: report
          path: "results/report.html"
          overwrite: true
      - uses: actions/upload-artifact@v7
        with:
          name: release
          path: "release"
          if-no-files-found: error
          overwrite: true

  # Only this job and the next can write. They run none of the project's code.
  publish:
    needs: [plan, gate]
    if: ${{ needs.gate.result == 'success' && needs.plan.outputs.pages != 'none' }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      attestations: write
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: release
          path: release
      - run: cd release && sha256sum --check --strict SHA256SUMS
      - uses: actions/attest-build-provenance@v4
        with:
          subject-checksums: release/SHA256SUMS
      - if: needs.plan.outputs.pages == 'ledger'
        run: find release -mindepth 1 ! -name verified.json -delete
      - uses: actions/upload-pages-artifact@v5
        with:
          name: github-pages-${{ github.run_attempt }}  # a rerun would find two of one name
          path: release
      - id: deploy
        uses: actions/deploy-pages@v5
        with:
          artifact_name: github-pages-${{ github.run_attempt }}

  # After the ledger, which freezes the file names. If it fails, rerun this job alone.
  upload:
    needs: [plan, gate, publish]
    if: >-
      ${{ !cancelled() && needs.gate.result == 'success' && needs.plan.outputs.services != ''
      && (needs.publish.result == 'success' || needs.plan.outputs.pages == 'none') }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      attestations: write
      contents: write
      id-token: write  # also for PyPI's trusted publishing
    environment: release
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
          submodules: ${{ env.SUBMODULES }}
      - uses: astral-sh/setup-uv@v10.4.2
        with:
          version: latest
          enable-cache: false
      - name: Install cudagate
        run: |
          uv venv --no-config --python 3.15 "$RUNNER_TEMP/cudagate"
          uv pip install --no-config --no-cache --python "$RUNNER_TEMP/cudagate" \
            "${CUDAGATE_SOURCE:?set this repository variable to the git URL of cudagate}"
          echo "$RUNNER_TEMP/cudagate/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v8
        with:
          name: release
          path: release
      - if: needs.plan.outputs.pages == 'none'
        uses: actions/attest-build-provenance@v4
        with:
          subject-checksums: release/SHA256SUMS
      - name: Install the services' tools
        env:
          SERVICES: ${{ needs.plan.outputs.services }}
        run: |
          add=(uv pip install --no-config --python "$RUNNER_TEMP/cudagate")
          if [[ $SERVICES == *pypi* ]]; then "${add[@]}" "twine>=7"; fi
          if [[ $SERVICES == *anaconda* ]]; then "${add[@]}" anaconda-client; fi
      - name: Upload, and read back
        env:
          GH_TOKEN: ${{ secrets.RELEASE_TOKEN || github.token }}
          ANACONDA_API_TOKEN: ${{ secrets.ANACONDA_API_TOKEN }}
          PYPI_TOKEN: ${{ secrets.PYPI_TOKEN }}
        run: |
          if [ -n "$PYPI_TOKEN" ]; then export TWINE_USERNAME=__token__ TWINE_PASSWORD=$PYPI_TOKEN; fi
          cudagate publish --release release
