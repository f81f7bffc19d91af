// vLLM's own NCCL protocol, as its one sender. After a failure it is spent.
#pragma once

#include <atomic>

#include "sync/engines/engine_api.h"
#include "sync/transport/nccl/communicator.h"
#include "trainer_side/gathered/stock/named_tensor.h"

namespace weightsync::trainer_side::stock {

/// Orders one call's tensors, and returns where each lies in its broadcast, and then the size. With
/// the widest elements first, each is aligned to its own even where nothing is padded.
std::vector<int64_t> pack(std::vector<Named>& tensors, int64_t alignment);

/// The engine's workers may be waiting within NCCL, where no other way reaches them either.
class Stuck : public Error {
 public:
  using Error::Error;
};

class Broadcaster {
 public:
  /// Forms a communicator with all of the engine's workers. `alignment` is its release's.
  Broadcaster(ForeignServer server, int device, int64_t alignment, Deadline deadline);
  ~Broadcaster();
  Broadcaster(const Broadcaster&) = delete;
  Broadcaster& operator=(const Broadcaster&) = delete;

  void start(Deadline deadline);
  /// One call, and one broadcast. `wire` is for that, and is replaced if it is too small.
  void send(std::vector<Named> tensors, std::shared_ptr<Memory>& wire, Deadline deadline);
  void finish(Deadline deadline);

 private:
  /// The engine answers a call only once `step` has met it within NCCL.
  void beside_call(const std::string& path, const Json& body, Deadline deadline,
                   const std::function<void()>& step);

  ForeignServer server_;
  int64_t alignment_;
  std::shared_ptr<std::atomic<bool>> has_refused_ = std::make_shared<std::atomic<bool>>(false);
  std::optional<Communicator> communicator_;
  bool is_in_round_ = false;
};

}  // namespace weightsync::trainer_side::stock
