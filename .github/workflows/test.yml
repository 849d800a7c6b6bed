name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        # x86-64 Linux, AArch64 Linux and Apple Silicon.
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: pyproject.toml
      - name: Install QEMU and the ARM cross compilers
        if: runner.os == 'Linux'
        run: |
          packages=(qemu-user gcc-arm-linux-gnueabihf libc6-dev-armhf-cross)
          if [ "$(uname -m)" = x86_64 ]; then
            packages+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
          fi
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends "${packages[@]}"
      - run: make test
