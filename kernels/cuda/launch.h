// These queue a kernel on a stream of the current context.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/batch.h"

namespace weightsync::cuda {

cudaError_t launch(const Batch& batch, cudaStream_t stream);
cudaError_t launch(const StridedCopy& copy, cudaStream_t stream);

}  // namespace weightsync::cuda
