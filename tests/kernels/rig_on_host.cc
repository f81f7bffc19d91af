// Implements rig.h on the host.
#include "tests/kernels/host_block.h"
#include "tests/kernels/rig.h"

namespace weightsync::rig {

std::shared_ptr<std::byte> allocate(size_t size) {
  return {new std::byte[size], std::default_delete<std::byte[]>()};
}

void copy(void* to, const void* from, size_t size) {
  if (size > 0) std::memcpy(to, from, size);
}

void run(const cuda::Batch& batch) {
  cuda::run_on_host(batch);
}

void run(const Step& step) {
  cuda::run_on_host(step);
}

void run(const cuda::DeltaStep& step) {
  cuda::run_on_host(step);
}

void run(const cuda::StridedCopy& copy) {
  cuda::run_on_host(copy);
}

}  // namespace weightsync::rig
