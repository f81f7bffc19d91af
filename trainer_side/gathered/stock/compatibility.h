// Checks that a version fits a stock engine, before the engine is changed.
#pragma once

#include <set>

#include "sync/model/model_config.h"
#include "trainer_side/gathered/stock/server.h"

namespace weightsync::trainer_side::stock {

/// A stock engine does not list its tensors. If the checkpoint that it was started from is on this
/// host, or in the Hugging Face cache, every name and shape is checked against that checkpoint.
class CompatibilityCheck {
 public:
  explicit CompatibilityCheck(ServedModel served);

  const std::optional<DType>& dtype() const { return served_.dtype; }
  bool knows_tensors() const { return !tensors_.empty(); }
  /// Returns whether the engine has this name as a tensor of its own, even if the trainer ties it.
  bool has_untied(const std::string& name) const { return first_names_.contains(name); }
  /// Returns the tensors that the checkpoint keeps in fp32, beside weights in a narrower dtype.
  std::set<std::string> in_fp32() const;
  /// The engine's config, or null if it cannot be read.
  const SharedConfig& config() const { return config_; }
  void require_config(const SharedConfig& trainers) const;
  void require(const Manifest& version) const;
  void require_equal_tied(const Manifest& version, const Digests& digests) const;
  /// If the checkpoint cannot be read, compares the number of layers, which the keys of the
  /// engine's checksums reveal.
  void require_as_deep(const Manifest& version, const Checksums& checksums) const;

 private:
  void read_checkpoint();

  ServedModel served_;
  SharedConfig config_;
  Manifest tensors_;
  std::set<std::string> first_names_;
};

}  // namespace weightsync::trainer_side::stock
