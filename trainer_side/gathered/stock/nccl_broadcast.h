// vLLM's own NCCL protocol, as its one sender. After a failure it is spent.
#pragma once

#include <atomic>

#include "sync/engines/engine_api.h"
#include "sync/transport/nccl/communicator.h"
#include "trainer_side/gathered/stock/named_tensor.h"

namespace weightsync::trainer_side::stock {

/// Orders one call's tensors, and returns where each lies in its broadcast, and then the size. With
/// the widest elements first, each is aligned to its own even where nothing is padded.
std::vector<int64_t> pack(std::vector<NamedTensor>& tensors, int64_t alignment);

/// The engine's workers may be waiting within NCCL, where no other way reaches them either.
class NcclStuck : public Error {
 public:
  using Error::Error;
};

class NcclBroadcaster {
 public:
  /// Forms a communicator with all of the engine's workers. `alignment` is its release's.
  NcclBroadcaster(EngineApi server, int device, int64_t alignment, Deadline deadline);
  ~NcclBroadcaster();
  NcclBroadcaster(const NcclBroadcaster&) = delete;
  NcclBroadcaster& operator=(const NcclBroadcaster&) = delete;

  void start(Deadline deadline);
  /// One call, and one broadcast. `wire` is for that, and is replaced if it is too small.
  void send(std::vector<NamedTensor> tensors, std::shared_ptr<Memory>& wire, Deadline deadline);
  void finish(Deadline deadline);

 private:
  /// The engine answers a call only once `step` has met it within NCCL.
  void during_call(const std::string& path, const Json& body, Deadline deadline,
                   const std::function<void()>& step);

  EngineApi server_;
  int64_t alignment_;
  std::shared_ptr<std::atomic<bool>> has_refused_ = std::make_shared<std::atomic<bool>>(false);
  std::optional<Communicator> communicator_;
  bool is_in_round_ = false;
};

}  // namespace weightsync::trainer_side::stock
