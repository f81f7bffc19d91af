// Implements gpus.h on real GPUs.
#include <cuda_runtime_api.h>

#include <future>

#include "tests/support/gpus.h"

namespace weightsync::gpus {

int count() {
  gpu::driver::require();
  int gpus = 0;
  cudaGetDeviceCount(&gpus);
  return gpus;
}

std::shared_ptr<void> stall(gpu::Stream& stream) {
  auto release = std::make_shared<std::promise<void>>();
  const gpu::driver::Current current(stream.device());
  const auto wait = [](void* released) {
    std::unique_ptr<std::future<void>>(static_cast<std::future<void>*>(released))
        ->wait_for(std::chrono::seconds(20));
  };
  cudaLaunchHostFunc(static_cast<cudaStream_t>(stream.use()), wait,
                     new std::future<void>(release->get_future()));
  return release;
}

}  // namespace weightsync::gpus
