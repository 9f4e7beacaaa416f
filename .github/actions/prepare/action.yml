name: Prepare
description: Python, and on Linux the libraries that Qt needs
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - if: runner.os == 'Linux'
      shell: bash
      run: |
        sudo apt-get update
        xargs sudo apt-get install -y < packaging/debian-packages.txt
