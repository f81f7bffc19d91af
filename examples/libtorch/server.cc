// Answers GET /logits/TOKEN, while weightsync swaps the weights under it.
//
//   libtorch_server
//
// It prints its own URL and then its receiver's, and serves until it is killed.
#include <httplib.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <weightsync/libtorch.h>

#include <iostream>

#include "model.h"

namespace {

using example::kVocabulary;
using example::kWidth;

struct Net : torch::nn::Module {
  torch::nn::Linear linear(const std::string& name, int64_t outputs) {
    return register_module(
        name, torch::nn::Linear(torch::nn::LinearOptions(kWidth, outputs).bias(false)));
  }

  at::Tensor forward(const at::Tensor& tokens) {
    return example::logits_of(
        tokens, embed->weight, [&](const at::Tensor& x) { return hidden(x); },
        [&](const at::Tensor& x) { return head(x); });
  }

  torch::nn::Embedding embed = register_module("embed", torch::nn::Embedding(kVocabulary, kWidth));
  torch::nn::Linear hidden = linear("hidden", kWidth);
  torch::nn::Linear head = linear("head", kVocabulary);
};

}  // namespace

int main() try {
  const auto net = std::make_shared<Net>();
  weightsync::libtorch::Receiver receiver({.module = net}, {.listen = "127.0.0.1:0"});

  httplib::Server server;
  server.Get(R"(/logits/(\d{1,9}))", [&](const httplib::Request& request,
                                         httplib::Response& response) {
    const c10::InferenceMode inference;
    const at::Tensor token = at::full({1}, std::stoi(request.matches[1]) % kVocabulary, at::kLong);
    std::ostringstream reply;
    const weightsync::Pin pin = receiver.pin();  // the weights cannot change while it lives
    example::print(reply, pin.version(), net->forward(token)[0]);
    response.set_content(reply.str(), "application/json");
  });
  const int port = server.bind_to_any_port("127.0.0.1");
  std::cout << "http://127.0.0.1:" << port << '\n' << receiver.url() << '\n' << std::flush;
  return server.listen_after_bind() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
