// What a framework says about the trainer's model on one rank. Only `positions`, stated ranges, the
// views and the choice of card may differ between ranks.
#pragma once

#include "kernels/unpacking.h"
#include "sync/model/conversions.h"
#include "sync/model/model_config.h"
#include "trainer_side/model/sharding.h"

namespace weightsync::trainer_side {

struct LocalTensor {
  TensorInfo info;
  Sharding sharding;
  /// Whether ranks that hold the same elements hold the same values, as they do of a parameter.
  bool replicas_agree = true;
  /// The elements that this rank holds, in any shape.
  TensorView view;
};

/// LoRA adds scale * b @ a to the weight, or that product's transpose. Each of the three is a
/// matrix with its later dimensions flattened, as a convolution's are.
struct Adapter {
  LocalTensor a;
  LocalTensor b;
  bool transposed = false;
  float scale = 0;
  /// The weight may be a stack of matrices. Number e has the rows [e * rank, (e + 1) * rank) of a,
  /// and the columns e, e + experts and so on of b.
  int64_t experts = 1;
  /// DoRA then scales each output's weights by its magnitude, over their norm.
  std::optional<LocalTensor> magnitude;

  int64_t rank() const { return a.info.shape[0] / experts; }
  int64_t inputs() const { return a.info.count() / a.info.shape[0]; }
  int64_t outputs() const { return b.info.shape[0]; }
  int64_t rows() const { return transposed ? inputs() : outputs(); }
  int64_t columns() const { return transposed ? outputs() : inputs(); }
};

/// Rows that take the place of the weight's, at these indices.
struct Tokens {
  LocalTensor rows;
  std::vector<int64_t> indices;
};

/// It has adapters, which count in their order, or else tokens.
struct ModelTensor : LocalTensor {
  std::vector<Adapter> adapters;
  std::vector<Tokens> tokens;
  /// If it is set, the view has the codes of the elements that this rank holds, as bytes.
  std::optional<Unpacking> quantised;

  /// Whether it takes more than one kernel to make an element.
  bool needs_scratch() const {
    return adapters.size() > 1 || (!adapters.empty() && adapters[0].magnitude);
  }
};

/// Of a ModelTensor, which may be const: all its other holdings, in one order.
template <typename Tensor, typename Visit>
void for_each_factor(Tensor& tensor, const Visit& visit) {
  for (auto& adapter : tensor.adapters) {
    visit(adapter.a);
    visit(adapter.b);
    if (adapter.magnitude) visit(*adapter.magnitude);
  }
  for (auto& tokens : tensor.tokens) visit(tokens.rows);
}

struct Model {
  std::vector<ModelTensor> tensors;
  Positions positions{};
  /// Where all views are. On a GPU they must be contiguous, and `stream` is the one that writes
  /// them.
  Device device;
  void* stream = nullptr;
  SharedConversions conversions;
  SharedConfig config;

  Manifest manifest() const;
  /// Of all that must be the same on every rank, except for the adapters' scales.
  std::string structure_hash() const;
  /// Refuses, by name, a tensor whose parts do not fit each other.
  void check() const;
};

}  // namespace weightsync::trainer_side
