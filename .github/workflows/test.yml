# The default suite runs on every pull request.
# A label adds a suite: ci:models, ci:ray, ci:vllm, ci:sglang, ci:gpu or ci:all.
name: test

on:
  pull_request:
    types: [opened, reopened, synchronize, labeled]
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  choose:
    runs-on: ubuntu-latest
    outputs:
      suites: ${{ steps.labels.outputs.suites }}
    steps:
      - id: labels
        env:
          LABELS: ${{ toJSON(github.event.pull_request.labels.*.name) }}
        run: |
          suites=$(jq -c '(. // []) as $labels | ["default"]
            + (["models", "ray", "vllm", "sglang", "gpu"] | map(select(["ci:" + ., "ci:all"] - $labels | length < 2)))' <<<"$LABELS")
          echo "suites=$suites" >>"$GITHUB_OUTPUT"

  test:
    needs: choose
    strategy:
      fail-fast: false
      matrix:
        suite: ${{ fromJSON(needs.choose.outputs.suites) }}
    # The gpu suite needs a runner of the repository's own, labelled `gpu`.
    runs-on: ${{ matrix.suite == 'gpu' && 'gpu' || 'ubuntu-latest' }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: dtolnay/rust-toolchain@master
        with:
          toolchain: "1.95"
          components: clippy, rustfmt
      - uses: Swatinem/rust-cache@v2
      - name: Make room for torch's CUDA libraries
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run "$SUITE"
        env:
          SUITE: ${{ matrix.suite }}
