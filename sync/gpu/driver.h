// The seam to CUDA. A program links one of driver.cc, driver_not_built.cc and the tests' stand-in.
// Any thread may call these, and finds its own CUDA context as it left it. None waits for the GPU.
#pragma once

#include <string>

#include "kernels/cuda/batch.h"
#include "kernels/cuda/changes.h"
#include "sync/base/error.h"
#include "sync/base/fd.h"

namespace weightsync::gpu {

/// CUDA or NCCL has failed.
class Failure : public Error {
 public:
  using Error::Error;
};

/// Of a stream, an event or a communicator.
using Handle = void*;

namespace driver {

/// Throws what is missing, unless this process can use a GPU.
void require();
/// The same for one card in all processes, whatever number they know it by.
std::string gpu_uuid(int device);

struct MemoryInfo {
  int64_t free = 0;
  int64_t total = 0;
};
MemoryInfo room(int device);

/// Null if the card has no room. Given `file`, the memory can be mapped through it, and lives on
/// for as long as any process has it.
std::byte* allocate(int device, int64_t size, Fd* file);
/// `size` is the one that was allocated.
std::byte* map(int device, int64_t size, const Fd& file);
void unmap(int device, std::byte* data, int64_t size) noexcept;

/// Lets GPUs read and write host memory, at the same address.
void pin(int device, std::byte* data, int64_t size);
void unpin(int device, std::byte* data) noexcept;

Handle create_stream(int device);
void destroy_stream(int device, Handle stream) noexcept;

/// An event that happens when the work now queued on the stream is done.
Handle record(int device, Handle stream);
/// Likewise, for all of this process's streams on the card.
Handle record_all(int device);
bool has_happened(int device, Handle event);
void destroy_event(int device, Handle event) noexcept;

/// These queue work. Host memory must be pinned.
void wait_for(int device, Handle stream, Handle event);
void copy(int device, Handle stream, std::byte* to, const std::byte* from, int64_t size);
void zero(int device, Handle stream, std::byte* data, int64_t size);
void launch(int device, Handle stream, const cuda::Batch& batch);
void launch(int device, Handle stream, const cuda::StridedCopy& copy);
void launch(int device, Handle stream, const Step& step);
void launch(int device, Handle stream, const cuda::DeltaStep& step);

/// Makes the card this thread's current one, for NCCL.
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
