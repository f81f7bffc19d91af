// How a model's tensors, as they lie in memory, make up those of its checkpoint.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "sync/tensor/manifest.h"

namespace weightsync {

/// Where a box of a tensor lies in the checkpoint's tensor `name`.
struct Move {
  std::string name;
  Shape shape;  // of that tensor
  Region box;
  /// In that tensor's row-major order: the box's first element, and a step in each dimension.
  int64_t origin = 0;
  Shape strides;
};

struct Conversions {
  enum Holder : uint8_t {
    kModule,
    kDict  // whose tensors may be in either form
  };
  struct Rearranged {
    Shape shape;  // in memory
    std::vector<Move> moves;
  };

  Holder holder = kModule;
  /// These two are by the name in memory. A tensor in neither is stored as it is.
  std::map<std::string, std::string> renamed;
  std::map<std::string, Rearranged> rearranged;
  /// By their stored names, the weights that FP8 suits.
  std::set<std::string> linears;
  /// By their names in memory, the tensors that stay in fp32 when the model is loaded in BF16, and
  /// in F16. It is empty if the framework does not say.
  std::map<DType, std::set<std::string>> in_fp32;
  /// The name of a trainer's adapter that is not merged, or the names of an engine's adapters that
  /// are not active.
  std::set<std::string> adapters;
  /// The settings of users' wrappers, by module.
  std::map<std::string, std::string> wrappers;
  std::string hash;
};

/// Null stands for tensors that are in the checkpoint's form already, as files and slots are.
using SharedConversions = std::shared_ptr<const Conversions>;

nlohmann::json conversions_json(const SharedConversions& conversions);
/// Refuses a move that leaves either of its tensors.
SharedConversions conversions_from(const nlohmann::json& json);

}  // namespace weightsync
