name: Parity

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  backend:
    name: ${{ matrix.backend }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false # a red backend must not hide the others' results
      matrix:
        backend: [jax, tensorflow, torch]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install tox
      - run: tox run -e ${{ matrix.backend }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.backend }}
          path: reports/*/results.json
          if-no-files-found: error

  slow:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install tox
      - run: tox run -e slow

  report:
    needs: backend
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install tox
      # An artifact's paths begin at its first wildcard, so this restores reports/<backend>/.
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: reports
          merge-multiple: true
      # A backend that broke before its first job has no results to show it.
      - name: Say when a backend did not succeed
        if: ${{ needs.backend.result != 'success' }}
        run: echo "**A backend's run did not succeed. If it is missing below, read its log.**" >> "$GITHUB_STEP_SUMMARY"
      - run: tox run -e report
      - uses: actions/upload-artifact@v4
        with:
          name: parity-report
          path: reports/*.*
          if-no-files-found: error
