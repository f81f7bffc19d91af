#!/usr/bin/env bash
# Builds the kernel tests for 64-bit Arm, and runs them under QEMU. `./run neon` installs the tools.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p build/neon/include
ln -sfn /usr/include/hwy build/neon/include/hwy
gtest=/usr/src/googletest/googletest
aarch64-linux-gnu-g++ -std=c++20 -O2 -ffp-contract=off -fno-strict-aliasing -static -pthread -I. -Iinclude \
  -isystem build/neon/include -isystem $gtest/include -isystem $gtest \
  kernels/*.cc kernels/cpu/*.cc kernels/cuda/batch.cc \
  tests/kernels/{kernels_test,delta_test,cuda_test,rig_on_host}.cc $gtest/src/gtest{-all,_main}.cc \
  -Wl,--no-warnings -o build/neon/kernel_tests
qemu-aarch64 build/neon/kernel_tests | tee build/neon/log
grep -q 'OK.*/neon' build/neon/log
