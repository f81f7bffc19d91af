// Launches the CUDA kernels in the current context.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/batch.h"
#include "kernels/cuda/changes.h"

namespace weightsync::cuda {

/// Loads the kernels now. Otherwise each is loaded at its first launch, which then waits for all
/// work on the GPU.
void load_kernels();

cudaError_t launch(const Batch& batch, cudaStream_t stream);
cudaError_t launch(const Step& step, cudaStream_t stream);
cudaError_t launch(const DeltaStep& step, cudaStream_t stream);
cudaError_t launch(const StridedCopy& copy, cudaStream_t stream);

}  // namespace weightsync::cuda
