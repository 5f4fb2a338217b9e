name: Test, render and publish

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: bash .ci/run
      # The book to publish has HAR if UCI's archive is reachable, and else its recorded values.
      - id: har
        run: micromamba run -p ./.conda planewise fetch har
        continue-on-error: true
      - if: steps.har.outcome == 'success'
        run: make book
      - uses: actions/upload-pages-artifact@v5
        with:
          path: _book

  publish:
    if: github.ref == 'refs/heads/main' && github.event_name != 'pull_request'
    needs: check
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
