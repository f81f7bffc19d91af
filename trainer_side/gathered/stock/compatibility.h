#pragma once

#include <set>

#include "sync/model/model_config.h"
#include "trainer_side/gathered/stock/server.h"

namespace weightsync::trainer_side::stock {

/// All that can be known of a stock engine's tensors before it is touched. If the checkpoint that
/// it was started from is on this host, or in its cache of the Hub, that is each name and shape.
class CompatibilityCheck {
 public:
  explicit CompatibilityCheck(ServedModel served);

  const std::optional<DType>& dtype() const { return served_.dtype; }
  /// Whether it has this tensor apart from any that the trainer ties it to.
  bool has_untied(const std::string& name) const { return first_names_.contains(name); }
  /// The tensors that its checkpoint has in fp32, beside weights in a narrower dtype.
  std::set<std::string> in_fp32() const;
  /// Null if it cannot be read.
  const SharedConfig& config() const { return config_; }
  void require_config(const SharedConfig& trainers) const;
  void require(const Manifest& version) const;
  void require_equal_tied(const Manifest& version, const std::vector<std::string>& digests) const;
  /// If not, the names of its checksums still tell how many layers it has.
  void require_as_deep(const Manifest& version, const Checksums& checksums) const;

 private:
  void read_checkpoint();

  ServedModel served_;
  SharedConfig config_;
  Manifest tensors_;
  std::set<std::string> first_names_;
};

}  // namespace weightsync::trainer_side::stock
