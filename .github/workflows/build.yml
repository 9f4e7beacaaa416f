name: Test and build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      USE_LIBUV: "0" # torchrun's tests: torch for Windows is built without it
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - if: runner.os == 'Linux'
        run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install --editable ".[test]"
      - run: pytest
      - run: python packaging/check_wheel.py --keep dist
      - if: runner.os == 'Linux'
        uses: actions/upload-artifact@v4
        with:
          name: release-wheel
          path: dist/*.whl

  licences:
    # Every bundle carries Qt's licence, whose text only Debian and Ubuntu have at hand.
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/upload-artifact@v4
        with:
          name: licences
          path: /usr/share/common-licenses/*GPL-3

  bundle:
    needs: licences
    strategy:
      fail-fast: false
      matrix:
        # A Linux bundle runs on the release that built it, and on later ones.
        os: [ubuntu-22.04, windows-2025, macos-15]
        flavour: [cpu, cuda]
        exclude:
          - { os: macos-15, flavour: cuda }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 150
    env:
      FLAVOUR: ${{ matrix.flavour }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
      - uses: actions/download-artifact@v5
        with:
          name: licences
          path: build/licences
      - if: runner.os == 'Linux' && matrix.flavour == 'cuda'
        name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - if: runner.os == 'Windows'
        run: choco install innosetup --no-progress
      - run: python packaging/build.py --gnu-licences build/licences ${{ matrix.flavour == 'cuda' && '--cuda' || '' }}

      - if: runner.os == 'Linux'
        name: Install, use and remove the .deb
        run: |
          sudo apt-get install -y appstream debian-archive-keyring debootstrap xdotool xvfb
          sudo "build/$FLAVOUR/environment/bin/python" packaging/check_deb.py dist/*.deb

      - if: runner.os == 'Windows'
        name: Install, use and remove the setup program
        shell: pwsh
        run: |
          $folder = "$env:RUNNER_TEMP\Tensor weld"
          $silently = "/VERYSILENT", "/SUPPRESSMSGBOXES"
          Start-Process (Get-Item dist\*-setup.exe) -Wait -ArgumentList ($silently + "/CURRENTUSER", "/DIR=`"$folder`"")
          & "build\$env:FLAVOUR\environment\Scripts\python.exe" packaging\smoke.py --bundle "$folder\tensorweld.exe"
          if ($LASTEXITCODE) { throw "The smoke test failed" }
          $window = Start-Process "$folder\tensorweld-window.exe" -Wait -PassThru -ArgumentList "--check-bundle"
          if ($window.ExitCode) { throw "The window did not start" }
          if (-not (Test-Path HKCU:\Software\Classes\Tensorweld.gguf)) { throw "No file types" }
          Start-Process "$folder\unins000.exe" -Wait -ArgumentList $silently
          if (Test-Path "$folder\_internal", HKCU:\Software\Classes\Tensorweld.gguf | Where-Object { $_ }) { throw "Left behind" }

      - if: runner.os == 'macOS'
        name: Mount and use the .dmg
        run: |
          hdiutil attach dist/*.dmg -mountpoint "$RUNNER_TEMP/volume"
          app="$RUNNER_TEMP/volume/Tensorweld.app"
          codesign --verify --deep "$app"
          build/cpu/environment/bin/python packaging/smoke.py --bundle "$app/Contents/MacOS/tensorweld"
          "$app/Contents/MacOS/tensorweld" --check-bundle

      - uses: actions/upload-artifact@v4
        with:
          name: release-${{ matrix.os }}-${{ matrix.flavour }}
          path: dist/*
          compression-level: 0

  release:
    if: github.ref_type == 'tag'
    needs: [test, bundle]
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          pattern: release-*
          merge-multiple: true
      - name: Attach the installers to a draft release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- * > SHA256SUMS
          # A release takes no file of 2 GiB or more.
          find . -type f -size +2047M -exec split -d -b 2000M {} {}.part \; -delete
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes ./*
