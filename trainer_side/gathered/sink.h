// The interface to engines that take whole tensors instead of running a receiver's protocol.
#pragma once

#include "sync/protocol/version.h"
#include "trainer_side/gathered/tensor_stream.h"
#include "weightsync/report.h"

namespace weightsync::trainer_side {

struct Timeouts {
  double stall = 0;  // seconds without progress
  double drain = 0;  // seconds for an engine's requests to finish
};

/// One or more engines that take whole tensors from one rank, on the caller's thread, and cannot
/// roll back. Error messages begin with an engine's name.
class FullTensorSink {
 public:
  virtual ~FullTensorSink() = default;

  /// Throws if the sink would not accept this schema. Changes nothing.
  virtual void check(const VersionSchema& /*schema*/, Device /*device*/) const {}
  /// Called after the first `check`.
  virtual void connect(const std::string& /*incarnation*/, Device /*device*/,
                       Deadline /*deadline*/) {}
  /// Called after `connect`. Reports how a version of `bytes` bytes would be sent, and what could
  /// not be checked.
  virtual std::vector<EngineReport> routes(const VersionSchema& schema, int64_t bytes) const = 0;
  virtual std::vector<EngineReport> take(const Version& version, TensorStream& tensor_stream,
                                         Timeouts timeouts) = 0;
  /// Whether `take` waits for an engine's requests, and for its load.
  virtual bool drains() const = 0;
  /// Call it once after each `take`. Returns whether the sink wants the same version once more, for
  /// another engine or for a repair. Only the last `take` reports, or throws, for all its engines.
  virtual bool wants_another_pass() { return false; }
  virtual void release() {}
  /// Called when the publisher closes cleanly.
  virtual void leave(const std::string& /*incarnation*/) {}
};

}  // namespace weightsync::trainer_side
