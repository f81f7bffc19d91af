#pragma once

namespace weightsync::libtorch {

/// The CUDA stream that this thread's work on that card goes on.
void* current_stream(int device);

}  // namespace weightsync::libtorch
