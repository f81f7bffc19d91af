// One rank of a trainer that teaches the model to count. Each rank holds some rows of every tensor,
// only LoRA factors are trained, and the names are those that DDP and PEFT would give.
//
//   libtorch_trainer RANK RANKS FOLDER ENGINE_URL
//
// The ranks rendezvous in FOLDER, where the checkpoint is also saved. For each version, rank 0
// prints the logits of token 3 from its own unmerged forward pass.
#include <weightsync/libtorch.h>

#include <iostream>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "model.h"

namespace {

using example::kVocabulary;
using example::kWidth;
using Group = c10::intrusive_ptr<c10d::ProcessGroupGloo>;
using Tensors = std::map<std::string, at::Tensor>;

constexpr int64_t kSteps = 60;
constexpr int64_t kLoraRank = 8;
constexpr float kLoraScale = 2;
constexpr double kLearningRate = 0.1;

std::string wrapped(const std::string& name) {
  return "module.base_model.model." + name;
}

Group join(int rank, int ranks, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  const auto options = c10d::ProcessGroupGloo::Options::create(std::chrono::seconds(60));
  options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
  return c10::make_intrusive<c10d::ProcessGroupGloo>(
      c10::make_intrusive<c10d::FileStore>(folder / "store", ranks), rank, ranks, options);
}

class Trainer {
 public:
  explicit Trainer(Group group) : group_(std::move(group)) {
    at::manual_seed(0);
    keep_own_rows(wrapped("embed.weight"), at::randn({kVocabulary, kWidth}));
    for (const auto& [layer, outputs] : {std::pair("hidden", kWidth), {"head", kVocabulary}}) {
      const std::string name = wrapped(layer);
      const weightsync::libtorch::Lora lora{name + ".lora_A.default.weight",
                                            name + ".lora_B.default.weight", kLoraScale};
      keep_own_rows(name + ".base_layer.weight", at::randn({outputs, kWidth}) / 5);
      keep_own_rows(lora.a, at::randn({kLoraRank, kWidth}) / 5);
      keep_own_rows(lora.b, at::zeros({outputs, kLoraRank}));
      model.adapters[name + ".base_layer.weight"] = lora;
    }
  }

  /// Each rank takes its share of the tokens.
  void train() {
    const Tensors whole = gather();
    const at::Tensor tokens =
        at::arange(group_->getRank(), kVocabulary, group_->getSize(), at::kLong);
    at::cross_entropy_loss(forward(whole, tokens), (tokens + 1) % kVocabulary).backward();
    for (const auto& [name, tensor] : whole) {
      if (tensor.requires_grad())
        model.tensors[name] -= kLearningRate * own_rows(name, sum(tensor.grad()));
    }
  }

  at::Tensor logits_of(int64_t token) {
    return forward(gather(), at::full({1}, token, at::kLong))[0];
  }

  weightsync::libtorch::Model model;

 private:
  void keep_own_rows(const std::string& name, const at::Tensor& whole) {
    const at::Tensor own = whole.tensor_split(group_->getSize())[group_->getRank()];
    model.tensors[name] = own.clone();
    model.shards[name] = {whole.sizes().vec(), {own.storage_offset() / whole.size(1), 0}};
  }

  at::Tensor own_rows(const std::string& name, const at::Tensor& whole) {
    return whole.narrow(0, model.shards[name].offsets[0], model.tensors[name].size(0));
  }

  at::Tensor sum(const at::Tensor& own) {
    std::vector<at::Tensor> tensors{own};
    group_->allreduce(tensors)->wait();
    return own;
  }

  Tensors gather() {
    Tensors whole;
    for (const auto& [name, shard] : model.shards) {
      const at::Tensor padded = at::zeros(shard.shape);
      own_rows(name, padded).copy_(model.tensors[name]);
      whole[name] = sum(padded).set_requires_grad(name.find("lora_") != std::string::npos);
    }
    return whole;
  }

  at::Tensor forward(const Tensors& whole, const at::Tensor& tokens) {
    const auto layer = [&](const std::string& name) {
      return [&, weight = wrapped(name + ".base_layer.weight")](const at::Tensor& x) {
        const auto& [a, b, scale, transposed] = model.adapters[weight];
        return at::linear(x, whole.at(weight)) +
               *scale * at::linear(at::linear(x, whole.at(a)), whole.at(b));
      };
    };
    return example::logits_of(tokens, whole.at(wrapped("embed.weight")), layer("hidden"),
                              layer("head"));
  }

  Group group_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5)
    throw std::invalid_argument("usage: libtorch_trainer RANK RANKS FOLDER ENGINE_URL");
  const Group group = join(std::stoi(argv[1]), std::stoi(argv[2]), argv[3]);
  Trainer trainer(group);
  weightsync::libtorch::Publisher publisher(
      trainer.model, {.engines = {argv[4]}, .checkpoints = argv[3], .group = group});
  for (int64_t step = 1; step <= kSteps; ++step) {
    trainer.train();
    publisher.publish(step, {.save = step == kSteps});  // returns once captured
    const at::Tensor logits = trainer.logits_of(3);
    if (group->getRank() == 0) example::print(std::cout, step, logits);
  }
  publisher.close();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
