// Where the CUDA kernels' tests run: rig_on_host.cc or rig_on_gpu.cc. Both allocate exactly what is
// asked, so that their sanitizers see any access past the end.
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
