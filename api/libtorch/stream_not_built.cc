#include "api/libtorch/stream.h"
#include "weightsync/error.h"

namespace weightsync::libtorch {

void* current_stream(int /*device*/) {
  throw Error(
      "weightsync was built with no nvcc, or against a LibTorch with no CUDA; build it again");
}

}  // namespace weightsync::libtorch
