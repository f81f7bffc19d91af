// The rig runs CUDA kernels for their tests, on the host (rig_on_host.cc) or on a GPU
// (rig_on_gpu.cc). Both allocate exactly the requested size, so that sanitizers see any overrun.
#pragma once

#include <memory>

#include "kernels/cuda/batch.h"
#include "kernels/cuda/changes.h"

namespace weightsync::rig {

/// Aligned to 16 bytes.
std::shared_ptr<std::byte> allocate(size_t size);
void copy(void* to, const void* from, size_t size);
void run(const cuda::Batch& batch);
void run(const Step& step);
void run(const cuda::DeltaStep& step);
void run(const cuda::StridedCopy& copy);

}  // namespace weightsync::rig
