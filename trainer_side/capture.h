// The one pass over a rank's pieces on the host: merge LoRA, cast, check and digest.
#pragma once

#include <exception>

#include "trainer_side/norms.h"

namespace weightsync::trainer_side {

class Capturer {
 public:
  /// At most about `window_bytes` of other ranks' LoRA factors are held at a time.
  explicit Capturer(Group& group, int64_t window_bytes = 16 << 20)
      : group_(group), exchange_(group), window_bytes_(window_bytes) {}

  struct Result {
    std::vector<Tally> tallies;  // of each target
    /// What went wrong on this rank alone. The caller tells the others.
    std::exception_ptr failure;
  };
  /// Collective. All ranks name the same tensors.
  Result capture(const Model& model, const Deal& deal, std::span<const Target> targets);

  Exchange& exchange() { return exchange_; }

 private:
  /// Collective. Makes room for a window's factors.
  void reserve(int64_t bytes);

  /// Collective.
  void capture(const Window& window, std::span<Tally> tallies, std::exception_ptr& failure);

  Group& group_;
  Exchange exchange_;
  int64_t window_bytes_;
  std::shared_ptr<Mapping> factors_ = Mapping::anonymous(0);
  bool factors_are_common_ = false;
  std::shared_ptr<Mapping> norms_ = Mapping::anonymous(0);
};

}  // namespace weightsync::trainer_side
