# A tag such as v0.2.0 builds the manylinux_2_28 wheel, and attaches it to a draft release.
name: wheel

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  wheel:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: dtolnay/rust-toolchain@master
        with:
          toolchain: "1.95"
      - run: scripts/build-wheel
      - name: Check that the wheel has the tag's version, and loads on glibc 2.28
        run: |
          docker run --rm -v "$PWD/dist:/dist" quay.io/pypa/manylinux_2_28_x86_64 sh -ec "
            python3.12 -m pip install --no-deps /dist/tilehone-${GITHUB_REF_NAME#v}-*.whl
            python3.12 -m tilehone --version"
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
