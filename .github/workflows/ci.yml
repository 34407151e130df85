name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
        env:
          # The public sample data is not in the repository, so its tests are skipped here.
          FRAMEFEED_REQUIRE_DATA: ""
      - uses: actions/upload-artifact@v4
        with:
          name: manual
          path: build/docs
