# Builds the release files. A tag also puts them in a draft release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      # One job, because the second target reuses all but the CPU kernels of the first.
      - run: cross/build orin
      - run: cross/build armv8
      - run: cross/test orin
      - run: cross/test armv8
      - uses: actions/upload-artifact@v4
        with:
          name: cpu
          path: dist/
          if-no-files-found: error

  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: cross/install-check

  cuda:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: jetpack6-cuda, ubuntu: "22.04", cuda: 12-6, platform: aarch64 }
          - { target: jetpack7-cuda, ubuntu: "24.04", cuda: 13-2, platform: sbsa }
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: >-
          docker build --tag shortlist-cross --file cross/Containerfile
          --build-arg UBUNTU=${{ matrix.ubuntu }} --build-arg CUDA=${{ matrix.cuda }}
          --build-arg PLATFORM=${{ matrix.platform }} cross
      - run: docker run --rm --volume "$PWD:/src" shortlist-cross ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: [cpu, install, cuda]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: sha256sum --check ./*.sha256
        working-directory: dist
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag dist/*
        env:
          GH_TOKEN: ${{ github.token }}
