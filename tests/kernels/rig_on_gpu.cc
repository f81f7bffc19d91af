// Implements rig.h on a real GPU.
#include <stdexcept>

#include "kernels/cuda/launch.h"
#include "tests/kernels/rig.h"

namespace weightsync::rig {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

std::shared_ptr<std::byte> allocate(size_t size) {
  void* data = nullptr;
  check(cudaMalloc(&data, std::max<size_t>(size, 1)));
  return {static_cast<std::byte*>(data), cudaFree};
}

void copy(void* to, const void* from, size_t size) {
  if (size > 0) check(cudaMemcpy(to, from, size, cudaMemcpyDefault));
}

void run(const cuda::Batch& batch) {
  check(cuda::launch(batch, nullptr));
}

void run(const Step& step) {
  check(cuda::launch(step, nullptr));
}

void run(const cuda::DeltaStep& step) {
  check(cuda::launch(step, nullptr));
}

void run(const cuda::StridedCopy& copy) {
  check(cuda::launch(copy, nullptr));
}

}  // namespace weightsync::rig
