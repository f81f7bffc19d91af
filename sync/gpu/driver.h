// The interface to CUDA. A program links one implementation: driver.cc, driver_not_built.cc or the
// tests' stand-in. Any thread may call these functions. They restore the thread's current CUDA
// context, and none of them waits for the GPU.
#pragma once

#include <string>

#include "kernels/cuda/batch.h"
#include "kernels/cuda/changes.h"
#include "sync/base/error.h"
#include "sync/base/fd.h"

namespace weightsync::gpu {

/// CUDA or NCCL has failed.
class Failure : public DeviceFailure {
 public:
  using DeviceFailure::DeviceFailure;
};

/// A CUDA stream, a CUDA event or an NCCL communicator.
using Handle = void*;

namespace driver {

/// Throws an error that says what is missing, unless this process can use a GPU.
void require();
/// Returns an id that is the same for one GPU in all processes, whatever its device index there.
std::string gpu_uuid(int device);

struct MemoryInfo {
  int64_t free = 0;
  int64_t total = 0;
};
MemoryInfo memory_info(int device);

/// Returns null if the GPU has too little free memory. If `file` is not null, it receives a
/// descriptor through which other processes can map the memory. The memory lives on for as long as
/// any process holds it.
std::byte* allocate(int device, int64_t size, Fd* file);
/// Maps another process's allocation. `size` must be the size that was allocated.
std::byte* map(int device, int64_t size, const Fd& file);
void unmap(int device, std::byte* data, int64_t size) noexcept;

/// Lets GPUs read and write host memory, at the same address.
void pin(int device, std::byte* data, int64_t size);
void unpin(int device, std::byte* data) noexcept;

Handle create_stream(int device);
void destroy_stream(int device, Handle stream) noexcept;

/// Records an event that completes when the work now queued on the stream is done.
Handle record(int device, Handle stream);
/// Like `record`, but for all of this process's streams on the GPU.
Handle record_all(int device);
bool is_complete(int device, Handle event);
void destroy_event(int device, Handle event) noexcept;

/// The functions below queue work on a stream. Any host memory that they use must be pinned.
void wait_for(int device, Handle stream, Handle event);
void copy(int device, Handle stream, std::byte* to, const std::byte* from, int64_t size);
void zero(int device, Handle stream, std::byte* data, int64_t size);
void launch(int device, Handle stream, const cuda::Batch& batch);
void launch(int device, Handle stream, const cuda::StridedCopy& copy);
void launch(int device, Handle stream, const Step& step);
void launch(int device, Handle stream, const cuda::DeltaStep& step);

/// Makes the GPU the calling thread's current device for a scope, as NCCL requires.
class Current {
 public:
  explicit Current(int device);
  ~Current();
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

 private:
  int capture_mode_ = 0;
};

}  // namespace driver
}  // namespace weightsync::gpu
