// The tensors that a version has, and which of the model's they are made of. Pure functions.
#pragma once

#include "kernels/fp8.h"
#include "sync/base/error.h"
#include "sync/model/name_match.h"
#include "trainer_side/model/model.h"

namespace weightsync::trainer_side {

/// A dtype option. FP8 is for the linear layers alone.
struct Encoding {
  std::optional<DType> dtype;
  bool per_channel = false;       // FP8's scales, which are otherwise for blocks
  std::set<std::string> in_fp32;  // the names of tensors that a stock engine wants so

  std::string text() const;
  /// Refuses a dtype that tensors cannot be converted to.
  void check() const;
};

struct VersionSchema {
  struct Use {
    size_t target = 0;
    const Move* move = nullptr;  // null if all elements keep their places
  };
  /// Where no tensor of the version is made of both what comes before and what comes after.
  struct Boundary {
    size_t source = 0;
    size_t target = 0;
  };

  Manifest manifest;
  /// For each of those. The scales of a tensor that has some are the next tensor.
  std::vector<Blocks> blocks;
  /// For each of the model's tensors.
  std::vector<std::vector<Use>> uses;
  std::vector<Boundary> boundaries;  // with the beginning and the end
  SharedConversions conversions;     // which hold the moves
  std::string hash;
  SharedConfig config;  // the model's, which the hash leaves out

  bool has_scales(size_t target) const { return blocks[target].height > 0; }
};
using SharedSchema = std::shared_ptr<const VersionSchema>;

/// Of the model's names, shapes, conversions and config, which are all that a form depends on.
std::string schema_key(const Model& model);

/// As its checkpoint has it.
SharedSchema own_schema(const Model& model, const Encoding& encoding);

/// The form that the engines take, whose plans it sets: the model's own, or else as the first
/// engine would store it, or else as it is in memory. Throws Unfit.
SharedSchema schema_for(const Model& model, std::span<PlannedEngine* const> engines,
                        const Encoding& encoding);

/// Likewise for a form that is settled, in whose dtypes the engines must be.
void plan_for(const VersionSchema& schema, std::span<PlannedEngine* const> engines);

/// For a checkpoint: the model's own form, in `encoding`, or else in the dtypes that are sent.
/// What is sent in FP8 is stored so only if `keeps_fp8`, and the model's fp32 tensors stay in fp32.
SharedSchema stored_schema(const Model& model, const SharedSchema& sent, const Encoding& encoding,
                           bool keeps_fp8);

}  // namespace weightsync::trainer_side
