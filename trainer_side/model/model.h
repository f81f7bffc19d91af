// A framework's description of the trainer's model on one rank. Only the positions, the stated
// shards, the views and the choice of GPU may differ between ranks.
#pragma once

#include "kernels/unpacking.h"
#include "sync/model/conversions.h"
#include "sync/model/model_config.h"
#include "trainer_side/model/sharding.h"

namespace weightsync::trainer_side {

/// A tensor of the model, and this rank's shard of it.
struct LocalTensor {
  TensorInfo info;
  Sharding sharding;
  /// Whether ranks that hold the same elements hold the same values. That is true of parameters.
  bool replicas_agree = true;
  /// The elements that this rank holds, in any shape.
  TensorView view;
};

/// A LoRA adapter, which adds scale * b @ a, or that product's transpose, to the weight. The
/// weight, a and b are treated as matrices by flattening their later dimensions, as for a
/// convolution.
struct Adapter {
  LocalTensor a;
  LocalTensor b;
  bool transposed = false;
  float scale = 0;
  /// The weight may be a stack of experts' matrices. Expert e uses the rows [e * rank, (e + 1) *
  /// rank) of a, and the columns e, e + experts, e + 2 * experts and so on of b.
  int64_t experts = 1;
  /// Set for DoRA, which then multiplies each output's weights by its magnitude divided by their
  /// norm.
  std::optional<LocalTensor> magnitude;

  int64_t rank() const { return a.info.shape[0] / experts; }
  int64_t inputs() const { return a.info.count() / a.info.shape[0]; }
  int64_t outputs() const { return b.info.shape[0]; }
  int64_t rows() const { return transposed ? inputs() : outputs(); }
  int64_t columns() const { return transposed ? outputs() : inputs(); }
};

/// PEFT's trainable tokens: `rows` replace the weight's rows at `indices`.
struct Tokens {
  LocalTensor rows;
  std::vector<int64_t> indices;
};

/// A weight with its PEFT changes: either adapters, which apply in order, or trainable tokens.
struct ModelTensor : LocalTensor {
  std::vector<Adapter> adapters;
  std::vector<Tokens> tokens;
  /// Set if the weight is quantised. The view then holds the shard's quantised codes, as bytes.
  std::optional<Unpacking> quantised;

  /// Whether merging takes more than one kernel, and so needs scratch memory between them.
  bool needs_scratch() const {
    return adapters.size() > 1 || (!adapters.empty() && adapters[0].magnitude);
  }
};

/// Visits the factors of a ModelTensor, which may be const, in a fixed order. Its factors are its
/// adapters' a, b and magnitude, and its trainable token rows.
template <typename Tensor, typename Visit>
void for_each_factor(Tensor& tensor, const Visit& visit) {
  for (auto& adapter : tensor.adapters) {
    visit(adapter.a);
    visit(adapter.b);
    if (adapter.magnitude) visit(*adapter.magnitude);
  }
  for (auto& tokens : tensor.tokens) visit(tokens.rows);
}

/// Visits a ModelTensor, which may be const, and then its factors.
template <typename Tensor, typename Visit>
void for_each_local_tensor(Tensor& tensor, const Visit& visit) {
  visit(tensor);
  for_each_factor(tensor, visit);
}

struct Model {
  std::vector<ModelTensor> tensors;
  Positions positions{};
  /// The device of all views. On a GPU the views must be contiguous, and `stream` is the CUDA
  /// stream that writes them.
  Device device;
  void* stream = nullptr;
  SharedConversions conversions;
  SharedConfig config;

  Manifest manifest() const;
  /// Hash of everything that must be the same on every rank, except for the adapters' scales.
  std::string structure_hash() const;
  /// Hash of the names, shapes, conversions and config. A version's schema depends on nothing else.
  std::string schema_key() const;
  /// Throws an error that names the tensor if its view, sharding or factors are inconsistent.
  void check() const;
};

/// Hashes all fields of `info`, for a cache key.
void add_info(Hasher& hasher, const TensorInfo& info);

}  // namespace weightsync::trainer_side
