// Finds what has changed in a snapshot that a GPU captures. Runs are captured into a GPU buffer. A
// second kernel copies them to the snapshot and lists their changes, and the host encodes that
// list.
#pragma once

#include "sync/gpu/stream.h"
#include "trainer_side/capture/cpu_delta.h"
#include "trainer_side/plan/capture_plan.h"

namespace weightsync::trainer_side {

/// Encodes one capture. One thread calls `capture` and `flush`, and `finish` follows the last
/// flush.
class GpuDeltaEncoder {
 public:
  /// Working memory, which is reused from one capture to the next.
  struct Buffers {
    int64_t buffer_bytes = 0;
    int64_t tiles = 0;
    int64_t changes = 0;
    /// Holds the change count, the tiles' listings, the list of changes, and the capture buffer.
    std::shared_ptr<Memory> on_gpu;
    /// Receives a copy of all but the capture buffer.
    std::shared_ptr<Memory> on_host;

    /// The result has no memory if the GPU or the host has too little free.
    static Buffers for_plan(const CapturePlan& plan, int device,
                            int64_t most_buffer_bytes = 128 << 20);
  };

  /// The arguments are as for DeltaEncoder. All work is queued on `stream`, starting here.
  GpuDeltaEncoder(Buffers buffers, std::shared_ptr<Memory> snapshot, std::shared_ptr<Memory> base,
                  double densest, gpu::Stream& stream);

  /// Adds a run to `batches`, as Batches::capture does. The run reaches the snapshot only when the
  /// batches are flushed. This method flushes them itself when the buffer is full.
  void capture(const Run& run, const LowRank* update, TensorStats* stat, cuda::Batches& batches);
  void flush(cuda::Batches& batches);

  /// Encodes the changes, on up to `threads` threads. Any thread may call it once the stream has
  /// been drained.
  std::vector<CodedChunk> finish(int threads, Deadline deadline) const;

 private:
  /// A byte range of the snapshot, and the index of its first word among all tiles' words.
  struct ComparedRange {
    int64_t at = 0;
    int64_t size = 0;
    int64_t word = 0;
  };

  bool continues_last(int64_t at) const;
  /// Reserves buffer space for `size` bytes of the snapshot at `at`. Returns null if the tiles have
  /// run out.
  std::byte* divert(int64_t at, int64_t size, cuda::Batches& batches);
  void encode(const ComparedRange& part, std::vector<CodedChunk>& spans) const;

  Buffers buffers_;
  std::shared_ptr<Memory> snapshot_;
  std::shared_ptr<Memory> base_;
  double densest_;
  gpu::Stream& stream_;
  std::vector<cuda::FindChanges> unflushed_;
  int64_t buffered_ = 0;  // bytes
  int64_t tiles_ = 0;     // tiles used, without those of the last entry of `unflushed_`
  std::vector<ComparedRange> compared_;
};

}  // namespace weightsync::trainer_side
