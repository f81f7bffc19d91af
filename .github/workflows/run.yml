name: run

on:
  workflow_call:
    inputs:
      job:
        description: a job of ./run
        type: string
        required: true

permissions:
  contents: read

jobs:
  run:
    name: ./run ${{ inputs.job }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for PyTorch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: mamba-org/setup-micromamba@v2
        if: inputs.job == 'integration' || inputs.job == 'install'
      - run: ./run "$JOB"
        env:
          JOB: ${{ inputs.job }}
