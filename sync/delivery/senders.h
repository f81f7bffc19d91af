// One rank's data connections to one engine.
#pragma once

#include "sync/transport/transport.h"

namespace weightsync {

/// Holds one Sender for each of the engine's workers, and forwards each call to all of them.
class WorkerSenders {
 public:
  void add(std::unique_ptr<Sender> sender) { senders_.push_back(std::move(sender)); }
  void clear() { senders_.clear(); }
  bool empty() const { return senders_.empty(); }
  /// Limits the threads that serve the workers. The ranks then begin with different workers, so
  /// that all workers receive at once. The senders must not wait for each other.
  void share_threads(const Transport& transport, int rank, int ranks);

  void join(Deadline deadline);
  /// Takes one shipment for each worker. A failure is kept for `finish` to throw.
  void start(std::vector<Shipment> shipments, Deadline deadline);
  void finish(Deadline deadline);
  double seconds_taken() const;
  bool was_declined(size_t worker) const { return senders_[worker]->was_declined(); }
  bool connected() const;
  void abort();

 private:
  std::vector<std::exception_ptr> on_each(const std::function<void(Sender&)>& step) const;

  size_t most_threads_ = SIZE_MAX;
  size_t first_ = 0;
  std::vector<std::unique_ptr<Sender>> senders_;
  std::vector<std::exception_ptr> not_started_;
};

}  // namespace weightsync
