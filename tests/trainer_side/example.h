// Random sharded models, with the bytes that a capture must produce.
#pragma once

#include <deque>
#include <mutex>

#include "kernels/cpu/kernels.h"
#include "tests/support/gpus.h"
#include "tests/support/regions.h"
#include "trainer_side/capture/cpu_capture.h"

namespace weightsync::trainer_side {

/// Plans a capture of the whole model in bf16, into full tensors at the addresses `outs`.
inline CapturePlan plan_into(const Model& model, const ShardAssignment& assignment, int rank,
                             const std::vector<std::byte*>& outs) {
  const SharedSchema schema = own_schema(model, {DType::kBF16});
  std::vector<int64_t> places(outs.size());
  std::ranges::transform(outs, places.begin(), std::bit_cast<int64_t, std::byte*>);
  return plan_within(model, schema, assignment, rank, {}, schema->boundaries.back(), places);
}

/// Random tensors, adapters and shardings, with what one pass over each whole tensor gives.
class Example {
 public:
  Example(int seed, int shards) : chance_(seed), shards_(shards) {
    for (int i = 0; i < 6; ++i) {
      const int64_t rows = chance_.between(1, 12);
      const int64_t columns =
          chance_.between(0, 1) == 0 ? chance_.between(1, 70) : 8 * chance_.between(1, 9);
      const int64_t rank = chance_.between(1, 5);
      ModelTensor tensor{make(rows, columns)};
      LowRank update{.rank = rank, .columns = columns, .scale = 1.5F};
      if (i % 3 == 1) {
        const auto& [a, b, transposed, scale, experts, magnitude] = tensor.adapters.emplace_back(
            Adapter{make(rank, columns), make(rows, rank), false, 1.5F});
        std::tie(update.left, update.right) = std::pair(matrix(b), matrix(a));
      } else if (i % 3 == 2) {
        const auto& [a, b, transposed, scale, experts, magnitude] = tensor.adapters.emplace_back(
            Adapter{make(rank, rows), make(columns, rank), true, 1.5F});
        std::tie(update.left, update.right) =
            std::pair(matrix(a).transposed(), matrix(b).transposed());
      }
      std::byte* out = expected.emplace_back(rows * columns * 2).data();
      const Run run{tensor.view.data, tensor.view.dtype, out, DType::kBF16, 0, rows * columns};
      sums.push_back(cpu::capture(run, tensor.adapters.empty() ? nullptr : &update).sum);
      whole_.tensors.push_back(tensor);
    }
    for (int kind = 0; kind < 4; ++kind) add_elaborate(kind);
  }

  Positions positions(int rank) const { return {rank % shards_}; }

  /// These take several blocks of FP8 and of scratch memory. Nothing is expected of them.
  void add_large() {
    for (const bool is_quantised : {false, true}) {
      const int64_t rows = 2 * chance_.between(100, 200);
      const int64_t columns = chance_.between(130, 400);
      ModelTensor& tensor = whole_.tensors.emplace_back(ModelTensor{make(rows, columns)});
      tensor.adapters.push_back({make(3, columns), make(rows, 3), false, 0.5F});
      if (chance_.between(0, 1) == 0) tensor.adapters.back().magnitude = make(rows, 1);
      if (!is_quantised) continue;
      tensor.sharding = {.chunk = (rows * columns / shards_ + 2) / 2 * 2};
      tensor.view =
          TensorView::contiguous(memory_.emplace_back(chance_.bytes(rows * columns / 2)).data(),
                                 DType::kU8, {rows * columns / 2});
      arrays_ = chance_.numbers(DType::kF32, 16 + rows * columns / 64 + 1);
      tensor.quantised = {.table = reinterpret_cast<float*>(arrays_.data()),
                          .dtype = tensor.info.dtype,
                          .block = 64,
                          .absmax = &arrays_[64]};
    }
  }

  Model unsharded() const {
    Model model = whole_;
    for (ModelTensor& tensor : model.tensors) {
      tensor.sharding = {};
      for_each_factor(tensor, [](LocalTensor& factor) { factor.sharding = {}; });
    }
    return model;
  }

  Model on_rank(int rank, Device device = {}) const {
    Model model = whole_;
    model.device = device;
    model.positions = positions(rank);
    // Its dtypes are mixed at random, and none of its tensors needs fp32.
    model.conversions = std::make_shared<Conversions>(Conversions{.in_fp32 = {{DType::kBF16, {}}}});
    for (ModelTensor& tensor : model.tensors) {
      tensor.quantised ? cut_codes(tensor, *tensor.quantised, model) : cut(tensor, model);
      for_each_factor(tensor, [&](LocalTensor& factor) { cut(factor, model); });
    }
    return model;
  }

  std::vector<std::vector<std::byte>> expected;
  std::vector<DigestSum> sums;

 private:
  /// DoRA by rows and by columns, a stack of experts, or tokens. What is expected of these is what
  /// one rank makes of them on the CPU, which tests/python checks against PEFT.
  void add_elaborate(int kind) {
    const int64_t experts = kind == 2 ? chance_.between(2, 4) : 1;
    const int64_t rows = chance_.between(2, 12);
    const int64_t columns = chance_.between(1, 9) * (chance_.between(0, 1) == 0 ? 8 : 3);
    ModelTensor tensor{make(experts * rows, columns)};
    if (kind == 2) {
      tensor.info.shape = {experts, rows, columns};
      for (Split& split : tensor.sharding.splits)
        split.dimension += static_cast<int>(chance_.between(0, 1));
    }
    if (kind == 3)
      tensor.tokens.push_back({make(2, columns), {rows - 1, chance_.between(0, rows - 2)}});
    const bool transposed = kind == 1 || (kind == 2 && chance_.between(0, 1) == 0);
    const int64_t outputs = transposed ? columns : rows;
    for (int64_t left = kind == 3 ? 0 : chance_.between(1, 3); left > 0; --left) {
      const int64_t rank = experts * chance_.between(1, 5);
      tensor.adapters.push_back({make(rank, transposed ? rows : columns), make(outputs, rank),
                                 transposed, 0.7F, experts});
      if (kind < 2 && left != 2) tensor.adapters.back().magnitude = make(outputs, 1);
    }
    whole_.tensors.push_back(tensor);

    const Model model{{unsharded().tensors.back()}};
    const ShardAssignment assignment(model, {{}}, ShardAssignment::kSpreadOverRanks);
    const CapturePlan capture_plan =
        plan_into(model, assignment, 0, {expected.emplace_back(tensor.info.count() * 2).data()});
    SingleRankGroup alone;
    CpuCapturer capturer(alone);
    sums.push_back(
        capturer.capture(capturer.compile(model, assignment, capture_plan), nullptr).stats[0].sum);
  }

  LocalTensor make(int64_t rows, int64_t columns) {
    const DType dtype = chance_.castable();
    std::byte* data = memory_.emplace_back(chance_.numbers(dtype, rows * columns)).data();
    const int64_t offset = chance_.between(0, 100);
    const Split split{0, static_cast<int>(chance_.between(0, 1)), chance_.between(1, 3), shards_};
    const std::array<Sharding, 4> shardings{
        {{},
         {.splits = {split}},
         {.chunk = (rows + shards_ - 1) / shards_ * columns},
         {.offset = offset,
          .chunk = (offset + rows * columns) / shards_ + chance_.between(1, 99)}}};
    return {.info = {{cat("t", memory_.size())}, {rows, columns}, dtype},
            .sharding = shardings[chance_.between(0, 3)],
            .view = TensorView::contiguous(data, dtype, {rows, columns})};
  }
  static Matrix matrix(const LocalTensor& factor) {
    return {factor.view.data, factor.view.dtype, factor.info.shape[1], 1};
  }
  // The shard is a copy, so that a read outside it cannot find the right values.
  void cut(LocalTensor& holding, const Model& model) const {
    const Shard held = holding.sharding.held(holding.info.shape, model.positions);
    const int64_t size = size_of(holding.info.dtype);
    std::vector<std::byte> bytes(held.elements() * size);
    // Each dimension's indices ascend, and so do the elements'.
    std::set<int64_t> indices;
    for (const Box& box : held.boxes) {
      for (const int64_t index : indices_of(box.region, holding.info.shape)) indices.insert(index);
    }
    if (indices.empty()) holding.view.read(held.first, held.count, bytes.data());
    int64_t done = 0;
    for (const int64_t index : indices) holding.view.read(index, 1, &bytes[size * done++]);
    holding.view = copy_of(bytes, holding.info.dtype, model.device);
  }
  void cut_codes(LocalTensor& holding, Unpacking& unpacking, const Model& model) const {
    const Shard held = holding.sharding.held(holding.info.shape, model.positions);
    const std::byte* codes = holding.view.data;
    holding.view =
        copy_of({codes + held.first / 2, codes + held.end() / 2}, DType::kU8, model.device);
    const std::byte* arrays = copy_of(arrays_, DType::kU8, model.device).data;
    unpacking.table = reinterpret_cast<const float*>(arrays);
    unpacking.absmax = arrays + 64;
  }
  TensorView copy_of(const std::vector<std::byte>& bytes, DType dtype, Device device) const {
    const std::lock_guard lock(mutex_);
    std::byte* data =
        device.is_gpu()
            ? on_gpus_.emplace_back(gpu::allocate(device.index, std::ssize(bytes)))->data()
            : memory_.emplace_back(bytes.size()).data();
    gpus::put(device, data, bytes);
    return {data, dtype, {std::ssize(bytes) / size_of(dtype)}, {1}, device};
  }

  Chance chance_;
  int shards_;
  Model whole_;
  std::vector<std::byte> arrays_;  // the table of the quantised weight, and then its absmax
  mutable std::mutex mutex_;
  mutable std::deque<std::vector<std::byte>> memory_;
  mutable std::vector<std::shared_ptr<Memory>> on_gpus_;
};

}  // namespace weightsync::trainer_side
