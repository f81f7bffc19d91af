// The layouts of two large models, with no data. The ranks hold rows, as under FSDP2, and the
// engine has tensor and expert parallelism.
#pragma once

#include "sync/base/error.h"
#include "sync/tensor/layout.h"
#include "trainer_side/model/model.h"

namespace weightsync::trainer_side {

class Workload {
 public:
  /// The 723 tensors of Llama 3 70B, each made tiny.
  static Workload dense(int ranks, int workers) {
    Workload made(ranks, workers);
    const Shape matrix{256, 128};
    made.add("model.embed_tokens.weight", matrix, 0);
    for (int layer = 0; layer < 80; ++layer) {
      const std::string at = cat("model.layers.", layer, ".");
      made.add_attention(at, matrix[0], matrix[1]);
      made.add(at + "mlp.gate_proj.weight", matrix, 0);
      made.add(at + "mlp.up_proj.weight", matrix, 0);
      made.add(at + "mlp.down_proj.weight", matrix, 1);
    }
    made.add("model.norm.weight", {matrix[0]}, std::nullopt);
    made.add("lm_head.weight", matrix, 0);
    return made;
  }

  /// 140,973 tensors, which have 1.05 T parameters unless they are made tiny.
  static Workload mixture_of_experts(int ranks, int workers, bool is_tiny) {
    constexpr int kExperts = 768;
    Workload made(ranks, workers);
    const int64_t hidden = is_tiny ? 7 : 7168;
    const int64_t inner = is_tiny ? 14 : 1024;
    const Shape embeddings{is_tiny ? 128 : 163840, hidden};
    made.add("model.embed_tokens.weight", embeddings, 0);
    for (int layer = 0; layer < 61; ++layer) {
      const std::string at = cat("model.layers.", layer, ".");
      made.add_attention(at, hidden, is_tiny ? 128 : 8192);
      made.add(at + "mlp.gate.weight", {is_tiny ? 7 : kExperts, hidden}, std::nullopt);
      for (int expert = 0; expert < kExperts; ++expert) {
        const std::string of = cat(at, "mlp.experts.", expert, ".");
        const int worker = expert * workers / kExperts;
        made.add(of + "gate_proj.weight", {inner, hidden}, std::nullopt, worker);
        made.add(of + "up_proj.weight", {inner, hidden}, std::nullopt, worker);
        made.add(of + "down_proj.weight", {hidden, inner}, std::nullopt, worker);
      }
    }
    made.add("lm_head.weight", embeddings, 0);
    return made;
  }

  Model model;  // with no views
  Manifest slots;
  Layout layout;

 private:
  Workload(int ranks, int workers) : layout(workers), ranks_(ranks), workers_(workers) {}

  void add_attention(const std::string& at, int64_t hidden, int64_t heads) {
    for (const char* name : {"input_layernorm", "post_attention_layernorm"})
      add(cat(at, name, ".weight"), {hidden}, std::nullopt);
    for (const char* name : {"q_proj", "k_proj", "v_proj"})
      add(cat(at, "self_attn.", name, ".weight"), {heads, hidden}, 0);
    add(at + "self_attn.o_proj.weight", {hidden, heads}, 1);
  }

  /// The engine slices the tensor along `sliced`, or gives it whole to `only` or to every worker.
  void add(const std::string& name, const Shape& shape, std::optional<int> sliced,
           std::optional<int> only = std::nullopt) {
    const int64_t rows = (shape[0] + ranks_ - 1) / ranks_;
    model.tensors.push_back({{.info = {{name}, shape, DType::kF32},
                              .sharding = {.chunk = rows * element_count(shape) / shape[0]}}});
    for (int worker = only.value_or(0); worker <= only.value_or(workers_ - 1); ++worker) {
      Region region = whole_of(shape);
      if (sliced) region.offsets[*sliced] = worker * (region.extents[*sliced] /= workers_);
      layout[worker].push_back({slots.size(), region});
    }
    slots.push_back({{name}, shape, DType::kBF16});
  }

  int ranks_;
  int workers_;
};

}  // namespace weightsync::trainer_side
