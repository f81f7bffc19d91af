// What the trainer and the server agree on: a model that predicts the next token from the last.
#pragma once

#include <ATen/ATen.h>

#include <ostream>

namespace example {

constexpr int64_t kVocabulary = 17;
constexpr int64_t kWidth = 25;

/// `hidden` and `head` are the model's two linear layers.
template <typename Hidden, typename Head>
at::Tensor logits_of(const at::Tensor& tokens, const at::Tensor& embeddings, const Hidden& hidden,
                     const Head& head) {
  return head(at::relu(hidden(at::embedding(embeddings, tokens))));
}

/// Prints {"version": ..., "logits": [...]}, for one token.
inline void print(std::ostream& out, std::optional<int64_t> version, const at::Tensor& logits) {
  out << R"({"version": )" << (version ? std::to_string(*version) : "null") << R"(, "logits": [)";
  for (int64_t i = 0; i < kVocabulary; ++i) out << (i > 0 ? ", " : "") << logits[i].item<float>();
  out << "]}\n";
}

}  // namespace example
