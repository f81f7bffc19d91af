// One model from ranks that each hold only some of its tensors, as pipeline stages do.
#pragma once

#include "trainer_side/collective/group.h"
#include "trainer_side/model/model.h"

namespace weightsync::trainer_side {

/// It remembers what the ranks have told each other, for as long as none of that changes.
class PipelineStages {
 public:
  /// Collective. `hashes` has each rank's of its model, and ranks with equal ones are a stage.
  /// Gives `model` the tensors of all stages, and returns each rank's stage. Returns nothing if one
  /// stage has no name of its own, and so is no stage.
  std::optional<std::vector<int32_t>> join(Group& group, const std::vector<std::string>& hashes,
                                           Model& model);

 private:
  bool learn(Group& group, const Model& model);
  void compare_shared(Group& group, const Model& model, bool only_tied) const;

  std::vector<std::string> hashes_;
  std::vector<int32_t> stages_;       // of each rank
  std::vector<ModelTensor> tensors_;  // with no views
  /// For each of this rank's tensors, its place among those, unless an earlier stage has it too.
  std::vector<std::optional<size_t>> places_;
  SharedConversions conversions_;
  /// Tensors that several stages hold, by their place: this rank's index of each, if it has one.
  std::map<size_t, std::optional<size_t>> shared_;
};

}  // namespace weightsync::trainer_side
