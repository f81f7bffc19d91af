// The C++ side of cpp_path.py. It answers each line of input with one line of output.
//
//   weightsync_libtorch_bench MODEL_FILE                                   an engine
//   weightsync_libtorch_bench MODEL_FILE RANK FOLDER SHM_URL TCP_URL       one of two ranks
//
// MODEL_FILE has a line for each parameter: its name, the rank of its LoRA, and its shape.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/nn/module.h>

#include <fstream>
#include <iostream>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "weightsync/libtorch.h"

namespace weightsync::libtorch {
namespace {

using torch::nn::Module;

constexpr int kRanks = 2;

struct Parameter {
  std::string name;
  int64_t lora = 0;
  Shape shape;
};

std::vector<Parameter> read_model(const std::string& path) {
  std::vector<Parameter> parameters;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    Parameter& parameter = parameters.emplace_back();
    std::istringstream words(line);
    words >> parameter.name >> parameter.lora;
    for (int64_t extent = 0; words >> extent;) parameter.shape.push_back(extent);
  }
  return parameters;
}

// Adds the tensor in modules nested as deep as its name, so that walking the model has a realistic
// cost.
void add(Module& module, const std::string& name, const at::Tensor& tensor, bool is_trained) {
  const size_t dot = name.find('.');
  if (dot == std::string::npos)
    return static_cast<void>(module.register_parameter(name, tensor, is_trained));
  const std::string child = name.substr(0, dot);
  if (!module.named_children().contains(child))
    module.register_module(child, std::make_shared<Module>());
  add(*module.named_children()[child], name.substr(dot + 1), tensor, is_trained);
}

void serve(const std::vector<Parameter>& parameters) {
  std::vector<std::unique_ptr<Receiver>> receivers(2);
  for (auto& receiver : receivers) {
    const auto module = std::make_shared<Module>();
    for (const Parameter& one : parameters)
      add(*module, one.name, at::zeros(one.shape, at::kBFloat16), false);
    receiver = std::make_unique<Receiver>(Model{module}, ReceiverOptions{.listen = "127.0.0.1:0"});
  }
  for (std::string line; std::getline(std::cin, line);)
    std::cout << receivers[0]->url() << ' ' << receivers[1]->url() << '\n' << std::flush;
}

Model sharded(const std::vector<Parameter>& parameters, int rank) {
  Model model{std::make_shared<Module>()};
  const bool has_lora = std::ranges::any_of(parameters, &Parameter::lora);
  const auto add_rows = [&](const std::string& name, const Shape& shape, bool is_trained) {
    Shape own = shape;
    own[0] /= kRanks;
    model.shards[name] = {shape, Shape(shape.size())};
    model.shards[name].offsets[0] = rank * own[0];
    add(*model.module, name, at::randn(own) / 50, is_trained);
  };
  for (const auto& [name, lora, shape] : parameters) {
    if (lora == 0) {
      add_rows(name, shape, !has_lora);
      continue;
    }
    const std::string layer = name.substr(0, name.rfind('.'));
    const Lora& adapter = model.adapters[layer + ".base_layer.weight"] = {
        layer + ".lora_A.default.weight", layer + ".lora_B.default.weight", 0.5F};
    add_rows(layer + ".base_layer.weight", shape, false);
    add_rows(adapter.a, {lora, shape[1]}, true);
    add_rows(adapter.b, {shape[0], lora}, true);
  }
  return model;
}

void train(const Model& model, int rank, const std::filesystem::path& folder,
           const std::string& shm_url, const std::string& tcp_url) {
  const auto options = c10d::ProcessGroupGloo::Options::create(std::chrono::seconds(600));
  options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
  const auto group = c10::make_intrusive<c10d::ProcessGroupGloo>(
      c10::make_intrusive<c10d::FileStore>(folder / "ranks", kRanks), rank, kRanks, options);
  Publisher shm(model,
                {.engines = {shm_url}, .checkpoints = folder, .transport = "shm", .group = group});
  Publisher tcp(model, {.engines = {tcp_url}, .transport = "tcp", .group = group});
  int64_t step = 0;
  for (std::string command; std::getline(std::cin, command); std::cout << '\n' << std::flush) {
    if (command == "change") {
      const double change = std::array{0.01, 0.02, -0.03}[++step % 3];
      for (const at::Tensor& parameter : model.module->parameters()) {
        if (parameter.requires_grad()) parameter.detach().add_(change);
      }
    } else if (command == "save") {
      std::cout << shm.save(step).wait().checkpoint;
    } else {
      group->barrier()->wait();
      const auto start = std::chrono::steady_clock::now();
      (command == "shm" ? shm : tcp).publish(step).wait(Update::kServing);
      std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
  }
}

}  // namespace
}  // namespace weightsync::libtorch

int main(int argc, char** argv) try {
  using namespace weightsync::libtorch;
  if (argc != 2 && argc != 6) throw std::invalid_argument("it is for bench/cpp_path.py to run");
  at::set_num_threads(1);
  if (argc == 2) {
    serve(read_model(argv[1]));
  } else {
    const int rank = std::stoi(argv[2]);
    train(sharded(read_model(argv[1]), rank), rank, argv[3], argv[4], argv[5]);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
