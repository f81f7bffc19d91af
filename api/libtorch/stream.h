// Access to LibTorch's current CUDA stream. A build without CUDA links stream_not_built.cc.
#pragma once

namespace weightsync::libtorch {

/// Returns this thread's current CUDA stream on that GPU.
void* current_stream(int device);

}  // namespace weightsync::libtorch
