// Implements driver.h for builds without nvcc. Every use of a GPU throws.
#include "sync/gpu/driver.h"

namespace weightsync::gpu::driver {
namespace {

[[noreturn]] void refuse() {
  throw Failure(
      "weightsync was built without CUDA. Install it again with nvcc 12.5 or later on the PATH");
}

}  // namespace

// clang-format off
Current::Current(int /*device*/) { refuse(); }
Current::~Current() { capture_mode_ = 0; }
void require() { refuse(); }
std::string gpu_uuid(int /*device*/) { refuse(); }
MemoryInfo memory_info(int /*device*/) { refuse(); }
std::byte* allocate(int /*device*/, int64_t /*size*/, Fd* /*file*/) { refuse(); }
std::byte* map(int /*device*/, int64_t /*size*/, const Fd& /*file*/) { refuse(); }
void unmap(int /*device*/, std::byte* /*data*/, int64_t /*size*/) noexcept {}
void pin(int /*device*/, std::byte* /*data*/, int64_t /*size*/) { refuse(); }
void unpin(int /*device*/, std::byte* /*data*/) noexcept {}
Handle create_stream(int /*device*/) { refuse(); }
void destroy_stream(int /*device*/, Handle /*stream*/) noexcept {}
Handle record(int /*device*/, Handle /*stream*/) { refuse(); }
Handle record_all(int /*device*/) { refuse(); }
bool is_complete(int /*device*/, Handle /*event*/) { refuse(); }
void destroy_event(int /*device*/, Handle /*event*/) noexcept {}
void wait_for(int /*device*/, Handle /*stream*/, Handle /*event*/) { refuse(); }
void copy(int /*device*/, Handle /*stream*/, std::byte* /*to*/, const std::byte* /*from*/,
          int64_t /*size*/) { refuse(); }
void zero(int /*device*/, Handle /*stream*/, std::byte* /*data*/, int64_t /*size*/) { refuse(); }
void launch(int /*device*/, Handle /*stream*/, const cuda::Batch& /*batch*/) { refuse(); }
void launch(int /*device*/, Handle /*stream*/, const cuda::StridedCopy& /*copy*/) { refuse(); }
void launch(int /*device*/, Handle /*stream*/, const Step& /*step*/) { refuse(); }
void launch(int /*device*/, Handle /*stream*/, const cuda::DeltaStep& /*step*/) { refuse(); }
// clang-format on

}  // namespace weightsync::gpu::driver
