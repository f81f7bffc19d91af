// What a framework says about the trainer's model on one rank. Only `positions`, stated ranges, the
// views and the choice of card may differ between ranks.
#pragma once

#include <array>
#include <optional>

#include "sync/manifest.h"

namespace weightsync::trainer_side {

constexpr int kMostAxes = 8;
/// A rank's position on each axis along which tensors are sharded.
using Positions = std::array<int32_t, kMostAxes>;

/// Elements [first, first + count) of a tensor, in row-major order.
struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  bool contains(const Range& other) const {
    return other.count == 0 || (first <= other.first && other.end() <= end());
  }
  bool operator==(const Range&) const = default;
};

/// The tensor lies from `offset` in a flat array, and position p on `axis` holds the array's
/// elements [p * chunk, (p + 1) * chunk). That describes FSDP1's flat parameters and FSDP2's rows.
struct Sharding {
  int axis = 0;
  int64_t offset = 0;
  int64_t chunk = 0;  // 0: every rank holds the whole tensor
  /// In place of that rule, each rank may state its own range. The roll call gathers them.
  std::optional<Range> stated;
  std::vector<Range> by_rank;

  bool replicated() const { return chunk == 0 && !stated; }
  /// By a rank at these positions, or if it is stated, by this one.
  Range held(int64_t count, const Positions& positions) const;
};

struct Holding {
  TensorInfo info;
  Sharding sharding;
  /// Whether ranks that hold the same elements hold the same values, as they do of a parameter.
  bool replicas_agree = true;
  /// The elements that this rank holds, in any shape.
  TensorView view;
};

/// LoRA adds scale * b @ a to the weight, or that product's transpose.
struct Adapter {
  Holding a;
  Holding b;
  bool transposed = false;
  float scale = 0;
};

struct ModelTensor : Holding {
  std::optional<Adapter> adapter;
};

struct Model {
  std::vector<ModelTensor> tensors;
  Positions positions{};
  /// Where all views are. On a GPU they must be contiguous, and `stream` is the one that writes
  /// them.
  Device device;
  void* stream = nullptr;

  Manifest manifest() const;
  /// Of all that must be the same on every rank, except for the adapters' scales.
  std::string structure_hash() const;
  /// Refuses, by name, a tensor whose parts do not fit each other.
  void check() const;
};

}  // namespace weightsync::trainer_side
