// The sender's side of vLLM's own NCCL weight transfer protocol.
#pragma once

#include <atomic>
#include <future>

#include "sync/engines/engine_api.h"
#include "sync/transport/nccl/communicator.h"
#include "trainer_side/gathered/stock/bucket_sender.h"

namespace weightsync::trainer_side::stock {

/// Sorts the tensors of one broadcast, and returns each one's offset, followed by the total size.
/// The widest dtypes come first, so that each tensor is aligned to its element size even without
/// padding.
std::vector<int64_t> pack(std::vector<NamedTensor>& tensors, int64_t alignment);

/// Splits a bucket into calls of about `limit` bytes, because each of vLLM's workers allocates a
/// whole call on a GPU that is nearly full. The layers of one module stay together.
std::vector<std::vector<NamedTensor>> calls_of(const std::vector<NamedTensor>& tensors,
                                               int64_t limit);

/// The engine's workers may be blocked inside NCCL, so falling back to a folder would not work.
class NcclStuck : public Error {
 public:
  using Error::Error;
};

/// Each HTTP call that needs the trainer in NCCL runs on a detached thread. The answer to a
/// broadcast's call is awaited only before the next call, so the engine loads while the trainer
/// gathers.
class NcclBroadcaster final : public BucketSender {
 public:
  /// Forms a communicator with all of the engine's workers. `alignment` depends on its release.
  NcclBroadcaster(EngineApi server, int device, int64_t alignment, Deadline deadline);
  ~NcclBroadcaster() override;
  NcclBroadcaster(const NcclBroadcaster&) = delete;
  NcclBroadcaster& operator=(const NcclBroadcaster&) = delete;

  void start(Deadline deadline) override;
  void send(const std::vector<NamedTensor>& tensors, std::shared_ptr<Memory>& wire,
            Deadline deadline) override;
  void finish(Deadline deadline) override;

 private:
  void send_call(std::vector<NamedTensor> tensors, std::shared_ptr<Memory>& wire,
                 Deadline deadline);
  void await_answer();
  /// Runs `step` while an HTTP call is pending. The engine answers only after `step` has done the
  /// trainer's part of the NCCL operation, and this does not wait for that.
  void during_call(const std::string& path, const Json& body, Deadline deadline,
                   const std::function<void()>& step);

  EngineApi server_;
  int64_t alignment_;
  std::shared_ptr<std::atomic<bool>> has_refused_ = std::make_shared<std::atomic<bool>>(false);
  std::optional<Communicator> communicator_;
  std::future<void> answer_;  // to the last call, until it has been awaited
  bool is_updating_ = false;
};

}  // namespace weightsync::trainer_side::stock
