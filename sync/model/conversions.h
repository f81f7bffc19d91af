// How a model's tensors in memory map to the tensors of its Hugging Face checkpoint, which may be
// renamed, split or joined.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "sync/tensor/manifest.h"

namespace weightsync {

/// Says where a box of an in-memory tensor lies in the checkpoint's tensor `name`.
struct Move {
  std::string name;
  Shape shape;  // of the checkpoint's tensor
  Region box;
  /// The index of the box's first element, and the stride of each of its dimensions, in the
  /// row-major order of the checkpoint's tensor.
  int64_t origin = 0;
  Shape strides;
};

struct Conversions {
  enum Holder : uint8_t {
    kModule,
    kDict  // a dict's tensors may have either the in-memory or the checkpoint layout
  };
  struct Rearranged {
    Shape shape;  // in memory
    std::vector<Move> moves;
  };

  Holder holder = kModule;
  /// `renamed` and `rearranged` are keyed by the in-memory name. A tensor that is in neither is
  /// stored unchanged.
  std::map<std::string, std::string> renamed;
  std::map<std::string, Rearranged> rearranged;
  /// The checkpoint names of the weights that can be quantised to FP8.
  std::set<std::string> linears;
  /// For BF16 and for F16, the in-memory names of the tensors that stay in fp32 when the model is
  /// loaded in that dtype. It is empty if the framework does not say.
  std::map<DType, std::set<std::string>> in_fp32;
  /// The name of a trainer's adapter that is not merged, or the names of an engine's adapters that
  /// are not active.
  std::set<std::string> adapters;
  /// The settings of users' wrappers, by module.
  std::map<std::string, std::string> wrappers;
  std::string hash;
};

/// Null means that the tensors already have the checkpoint's layout, as files and slots do.
using SharedConversions = std::shared_ptr<const Conversions>;

nlohmann::json conversions_json(const SharedConversions& conversions);
/// Parses conversions. Throws if a Move is out of bounds in either of its tensors.
SharedConversions conversions_from(const nlohmann::json& json);

}  // namespace weightsync
