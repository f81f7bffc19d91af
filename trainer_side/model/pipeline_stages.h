// Builds one model from ranks that each hold only some of its tensors, as pipeline stages do.
#pragma once

#include "sync/collective/group.h"
#include "trainer_side/model/model.h"

namespace weightsync::trainer_side {

/// Caches the stages' descriptions until the hash of some rank's model changes.
class PipelineStages {
 public:
  /// Collective. `hashes` has the hash of each rank's model, and ranks with equal hashes form a
  /// stage. Gives `model` the tensors of all stages, and returns each rank's stage. Returns nothing
  /// if all names of one stage are also in another, as the ranks are then not pipeline stages.
  std::optional<std::vector<int32_t>> join(Group& group, const std::vector<std::string>& hashes,
                                           Model& model);
  /// Collective. Throws if the stages' tied weights differ. `model` is as `join` has left it.
  void compare_tied(Group& group, const Model& model) const { compare_shared(group, model, true); }
  /// Visits each description of this rank's tensors, in `model` and in this object, with the index
  /// that the tensor had before `join`.
  void for_each_own(Model& model, const std::function<void(size_t, ModelTensor&)>& visit);

 private:
  /// A tensor that several stages hold.
  struct TensorOfSeveralStages {
    std::optional<size_t> index;  // in this rank's model, if this rank has the tensor
    ModelTensor own;
  };

  bool exchange_descriptions(Group& group, const Model& model);
  void compare_shared(Group& group, const Model& model, bool only_tied) const;

  std::vector<std::string> hashes_;
  std::vector<int32_t> stages_;       // of each rank
  std::vector<ModelTensor> tensors_;  // of all stages, without views
  /// For each of this rank's tensors, its index in `tensors_`. Empty if an earlier stage
  /// provides it.
  std::vector<std::optional<size_t>> places_;
  SharedConversions conversions_;
  std::map<size_t, TensorOfSeveralStages> shared_;  // by the index in `tensors_`
};

}  // namespace weightsync::trainer_side
