#include "api/libtorch/stream.h"

#include <c10/cuda/CUDAStream.h>

namespace weightsync::libtorch {

void* current_stream(int device) {
  return c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device)).stream();
}

}  // namespace weightsync::libtorch
