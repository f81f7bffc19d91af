name: weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  run:
    strategy:
      fail-fast: false
      matrix:
        job: [slow, chaos, model-check, sanitize, models, neon, engines, grpo, install]
    uses: ./.github/workflows/run.yml
    with:
      job: ${{ matrix.job }}
