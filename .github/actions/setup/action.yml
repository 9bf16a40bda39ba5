name: Set up
description: Installs the two things that the scripts cannot, Rust and micromamba
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
        rustup toolchain install "$version" --profile minimal --component rustfmt,clippy
        rustup default "$version"
    - uses: mamba-org/setup-micromamba@v2
