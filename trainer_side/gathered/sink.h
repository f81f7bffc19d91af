#pragma once

#include "sync/protocol/version.h"
#include "trainer_side/gathered/tensor_stream.h"
#include "weightsync/report.h"

namespace weightsync::trainer_side {

/// Engines that take whole tensors from one rank, on the caller's thread, and cannot roll back.
/// Errors begin with an engine's name.
class FullTensorSink {
 public:
  virtual ~FullTensorSink() = default;

  /// Refuses what it would not take, and changes nothing.
  virtual void check(const VersionSchema& /*schema*/, Device /*device*/) const {}
  /// Follows the first check.
  virtual void connect(const std::string& /*incarnation*/, Device /*device*/,
                       Deadline /*deadline*/) {}
  /// Follows `connect`: how a version of so many bytes would go, and what was not compared.
  virtual std::vector<EngineReport> routes(const VersionSchema& schema, int64_t bytes) const = 0;
  virtual std::vector<EngineReport> take(const Version& version, TensorStream& tensor_stream,
                                         Deadline deadline) = 0;
  /// After `take` has failed: whether it wants the same version once more.
  virtual bool wants_repair() const { return false; }
  virtual void release() {}
  /// The publisher has closed in good order.
  virtual void leave(const std::string& /*incarnation*/) {}
};

}  // namespace weightsync::trainer_side
