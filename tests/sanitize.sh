#!/usr/bin/env bash
# The steps of `./run sanitize`. docs/development.md describes them.
set -euo pipefail
cd "$(dirname "$0")/.."
export WEIGHTSYNC_LOG=${WEIGHTSYNC_LOG:-off}

# build NAME SANITIZERS TARGET...
build() {
  local folder=build-sanitize/$1 fuzz=OFF
  [[ $1 != address ]] || fuzz=ON
  CXX=${CLANG:-clang++-19} cmake -S . -B "$folder" -G Ninja --log-level=WARNING \
    -DCMAKE_BUILD_TYPE=Sanitized -DWEIGHTSYNC_{CPP,CUDA}=OFF -DWEIGHTSYNC_TESTS=ON \
    -DWEIGHTSYNC_FUZZ=$fuzz \
    -DCMAKE_CXX_FLAGS="-O1 -w -gline-tables-only -fsanitize=$2 -fno-sanitize-recover=all"
  cmake --build "$folder" --parallel "$(nproc)" --target "${@:3}" -- --quiet
}

address() {
  build address address,undefined weightsync_tests
  build-sanitize/address/tests/weightsync_tests --gtest_brief=1
}

thread() {
  build thread thread weightsync_tests
  TSAN_OPTIONS='halt_on_error=1 suppressions=tests/thread_sanitizer.supp' \
    build-sanitize/thread/tests/weightsync_tests --gtest_brief=1
}

fuzz() {
  local name home=build-sanitize/address
  build address address,undefined weightsync_fuzz_{control,manifest,store,wire}
  for name in control manifest store wire; do
    mkdir -p $home/corpus/$name
    $home/tests/fuzz/weightsync_fuzz_$name -max_total_time="${FUZZ_SECONDS:-60}" -seed=1 -timeout=10 \
      -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=$home/$name- $home/corpus/$name \
      tests/fuzz/seeds/$name
  done
}

steps=("$@")
((${#steps[@]})) || steps=(address fuzz thread)
for step in "${steps[@]}"; do
  if [[ ! $step =~ ^(address|thread|fuzz)$ ]]; then
    echo "./run sanitize: there is no step '$step'" >&2
    exit 2
  fi
  echo "==> $step"
  "$step"
done
