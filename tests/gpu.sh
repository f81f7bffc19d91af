#!/usr/bin/env bash
# The steps of `./run gpu`. docs/development.md describes them.
set -euo pipefail
cd "$(dirname "$0")/.."

say() { printf '==> %s\n' "$*"; }
fail() {
  printf './run gpu: %s\n' "$*" >&2
  exit 1
}

# Maps each dependency's name in cmake/dependencies.cmake to its Debian source package.
declare -A libraries=([highway]=highway [json]=nlohmann-json3 [cli11]=cli11 [httplib]=cpp-httplib
  [spdlog]=spdlog [googletest]=googletest)

pack() {
  local work name
  work=$(mktemp -d)
  mkdir -p "$work/lists/partial"
  # shellcheck disable=SC2016
  apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' 'Created-By: Packages' |
    sort -u >"$work/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work")
  "${apt[@]}" update || say "Some package lists have no sources"
  rm -rf .offline
  for name in "${!libraries[@]}"; do
    mkdir -p "$work/$name" ".offline/$name"
    (cd "$work/$name" && "${apt[@]}" source --download-only "${libraries[$name]}" >/dev/null 2>&1) ||
      fail "cannot download the source of ${libraries[$name]}"
    tar -xf "$work/$name"/*.orig.tar.?z -C ".offline/$name" --strip-components=1 \
      --no-wildcards-match-slash --anchored --exclude='*/'{tests,test,docs,doc,g3doc,book}
  done
  (cd "$work" && apt-get -qq download libssl-dev 2>/dev/null) || fail "cannot download libssl-dev"
  dpkg-deb -x "$work"/libssl-dev_*.deb "$work/openssl"
  mkdir -p .offline/openssl/{include,lib}
  cp -r "$work"/openssl/usr/include/{,*/}openssl .offline/openssl/include/
  cp "$work"/openssl/usr/lib/*/lib{ssl,crypto}.a .offline/openssl/lib/
  rm -rf "$work"
  say "Packed $(du -sm .offline | cut -f1) MB into .offline/"
}

# build [MACROS OF kernels/cuda/tuning.h]
build() {
  local name defines=(WEIGHTSYNC_TESTS=GPU "CMAKE_CUDA_ARCHITECTURES=${CUDAARCHS:-native}")
  defines+=("WEIGHTSYNC_CUDA_TUNING=${1:-}" WEIGHTSYNC_CPP=ON "WEIGHTSYNC_TORCH_ROOT=$(python3 -c 'import torch; print(*torch.__path__)')")
  if [[ -d .offline ]]; then
    defines+=(FETCHCONTENT_FULLY_DISCONNECTED=ON CMAKE_POLICY_VERSION_MINIMUM=3.5)
    for name in "${!libraries[@]}"; do
      defines+=("FETCHCONTENT_SOURCE_DIR_${name^^}=$PWD/.offline/$name")
    done
    [[ -e /usr/include/openssl/ssl.h ]] ||
      defines+=("OPENSSL_ROOT_DIR=$PWD/.offline/openssl" OPENSSL_USE_STATIC_LIBS=ON)
    for name in hwy nlohmann_json CLI11 spdlog httplib PkgConfig GTest; do
      defines+=("CMAKE_DISABLE_FIND_PACKAGE_$name=ON")
    done
  fi
  rm -rf build-gpu/site
  CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
    python3 -m pip install -q --no-index --no-build-isolation --no-deps --target build-gpu/site . \
    -Cbuild-dir=build-gpu -Cwheel.py-api= "${defines[@]/#/-Ccmake.define.}" || return
  [[ -x build-gpu/tests/weightsync_gpu_tests ]] || fail "nvcc 12.5 or later was not found"
}

limited() { timeout --foreground 570 "$@"; }

kernels() { limited build-gpu/tests/weightsync_gpu_kernel_tests --gtest_brief=1; }

sanitizer() {
  local tool
  for tool in memcheck racecheck; do
    limited compute-sanitizer --tool $tool --error-exitcode 1 \
      build-gpu/tests/weightsync_gpu_kernel_tests --gtest_brief=1
  done
}

transports() {
  # Outside a Python process, the path of torch's NCCL must be given explicitly.
  local nccl
  nccl=$(python3 -c 'import nvidia.nccl as n; print(n.__path__[0] + "/lib")' 2>/dev/null || true)
  LD_LIBRARY_PATH=${nccl:+$nccl:}${LD_LIBRARY_PATH:-} \
    limited build-gpu/tests/weightsync_gpu_tests --gtest_brief=1 --gtest_filter='-*rdma*'
}

# With no RDMA card, UCX reaches the GPU's memory over loopback.
rdma() {
  local nixl
  nixl=$(python3 -c 'import importlib.metadata as m; print(m.distribution("nixl-cu13").locate_file(".nixl_cu13.mesonpy.libs"))') ||
    fail "the step rdma needs the package nixl-cu13"
  grep -qs ACTIVE /sys/class/infiniband/*/ports/1/state || export UCX_NET_DEVICES=lo
  LD_LIBRARY_PATH=$nixl:${LD_LIBRARY_PATH:-} \
    limited build-gpu/tests/weightsync_gpu_tests --gtest_brief=1 --gtest_filter='*rdma*'
}

libtorch() { limited build-gpu/tests/api/weightsync_libtorch_tests --gtest_brief=1; }
pytest() { limited python3 -m pytest -q tests/gpu; }
bench() { limited python3 bench/main.py --gpu; }

# Times the capture with each set of macros that passes the kernel tests. The first is the default.
tune() {
  local set macros status=0 sets=(${TUNINGS:-ROUNDS_BY_CVT=0 ROUNDS_BY_CVT=1
    ROUNDS_BY_CVT=1,MERGED_ROWS=8,MERGING_BLOCKS=2 ROUNDS_BY_CVT=1,RESIDENT_RANK=64,MERGING_BLOCKS=2})
  for set in "${sets[@]}"; do
    say "$set"
    macros=WEIGHTSYNC_${set//,/ WEIGHTSYNC_}
    build "$macros" &&
      limited build-gpu/tests/weightsync_gpu_kernel_tests --gtest_brief=1 --gtest_also_run_disabled_tests &&
      limited python3 bench/main.py --gpu --only kernel --rounds 3 || status=1
  done
  build
  return $status
}

profile() {
  limited ncu --kernel-name batch_kernel \
    --section SpeedOfLight --section WarpStateStats --section Occupancy --target-processes all \
    --print-summary per-kernel python3 bench/main.py --gpu --only kernel --rounds 1
}

steps=("$@")
((${#steps[@]})) || steps=(build kernels transports rdma libtorch pytest bench sanitizer)
for step in "${steps[@]}"; do
  case $step in
    pack) ;;
    build) [[ -n ${CUDAARCHS:-} ]] || needs_card=1 ;;
    kernels | sanitizer | transports | rdma | libtorch | pytest | bench | tune | profile) needs_card=1 ;;
    *) fail "there is no step '$step'" ;;
  esac
done
if [[ -n ${needs_card:-} && $(nvidia-smi -L 2>/dev/null) != GPU* ]]; then
  fail "this machine has no NVIDIA GPU, or no driver for it"
fi

# With .offline/, the Python on the PATH has all that is needed.
if [[ ! -d .offline && ${steps[*]} != pack ]]; then
  ./run build
  PATH=$PWD/.venv/bin:$PATH
fi
export PYTHONPATH=$PWD/build-gpu/site PYTHONUNBUFFERED=1 NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-lo}
failed=()
for step in "${steps[@]}"; do
  SECONDS=0
  say "$step"
  set +e
  (
    set -e
    "$step"
  )
  status=$?
  set -e
  ((status == 0)) && say "$step passed in $SECONDS s" || failed+=("$step")
  [[ ${failed[*]} != build ]] || break
done
((${#failed[@]} == 0)) || fail "these steps failed: ${failed[*]}"
