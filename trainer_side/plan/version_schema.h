// The schema of a version: its tensors, and how they are made of the model's. Pure functions.
#pragma once

#include "kernels/fp8.h"
#include "sync/base/error.h"
#include "sync/model/name_match.h"
#include "sync/model/version_tensors.h"
#include "trainer_side/model/model.h"

namespace weightsync::trainer_side {

/// The value of a dtype option. FP8 applies only to linear layers.
struct Encoding {
  std::optional<DType> dtype;
  bool per_channel = false;       // FP8 has a scale for each row, not each block
  std::set<std::string> in_fp32;  // names of tensors that a stock engine wants in fp32

  std::string text() const;
  /// Refuses a dtype that tensors cannot be converted to.
  void check() const;
};

/// Here "source" is an index into the model's tensors, and "target" is an index into `manifest`.
struct VersionSchema : VersionTensors {
  /// Says that one of the model's tensors is copied to a target.
  struct Use {
    size_t target = 0;
    const Move* move = nullptr;  // null if all elements keep their places
  };
  /// A point at which the model can be split: no tensor of the version is made of sources on both
  /// sides. It holds the first source and the first target after the split.
  struct Boundary {
    size_t source = 0;
    size_t target = 0;
  };

  /// The FP8 block layout of each target. A target's scales, if it has any, are the next target.
  std::vector<Blocks> blocks;
  /// The uses of each source. `conversions` owns the moves that they point to.
  std::vector<std::vector<Use>> uses;
  std::vector<Boundary> boundaries;  // including the beginning and the end

  bool has_scales(size_t target) const { return blocks[target].height > 0; }
};
using SharedSchema = std::shared_ptr<const VersionSchema>;

/// Returns the model's own schema, which has the layout of its checkpoint.
SharedSchema own_schema(const Model& model, const Encoding& encoding);

/// Returns a schema that all the engines accept, and sets their name matches. It tries the model's
/// own schema, then the first engine's checkpoint layout, or the in-memory layout if that engine
/// holds a dict. Throws EngineMismatch.
SharedSchema schema_for(const Model& model, std::span<PlannedEngine* const> engines,
                        const Encoding& encoding);

/// Returns the schema for a checkpoint: the model's own, in `encoding`, or else in the dtypes of
/// `sent`. Tensors that are sent in FP8 are stored in FP8 only if `keeps_fp8`. The model's fp32
/// tensors stay in fp32.
SharedSchema stored_schema(const Model& model, const SharedSchema& sent, const Encoding& encoding,
                           bool keeps_fp8);

}  // namespace weightsync::trainer_side
