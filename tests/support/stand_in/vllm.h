// A stand-in for a vLLM server with its nccl backend, which needs GPUs. It is written from the
// sources of vLLM 0.30 to 0.36, and receives over the stand-in for NCCL.
#pragma once

#include "server_side/http/server.h"
#include "server_side/http/service.h"
#include "sync/base/in_parallel.h"
#include "sync/tensor/tensor_view.h"
#include "sync/transport/nccl/communicator.h"
#include "tests/support/gpus.h"

namespace weightsync::stand_in {

class Vllm final : private server_side::Service {
 public:
  using Tensors = std::map<std::string, std::vector<std::byte>>;

  Vllm(int minor, size_t workers, const std::string& certificate = "")
      : minor_(minor), weights(workers), communicators_(workers), certificate_(certificate) {}
  std::string url() const { return server_.address().url(); }

 private:
  const int minor_;

 public:
  std::vector<Tensors> weights;  // of each worker
  std::vector<std::vector<std::string>> calls;
  std::string version = "default";
  bool is_paused = false;
  bool is_open = false;  // a round
  int joins = 0;
  Json system_env;                // as in its /server_info
  int failing_updates = 0;        // so many more fail before they receive
  std::function<void()> on_load;  // runs after each broadcast has arrived, and before the answer

 private:
  std::string fault() override { return ""; }

  void on_workers(const std::function<void(size_t)>& step) const {
    for (const std::exception_ptr& failure : in_parallel(weights.size(), step)) {
      if (failure) std::rethrow_exception(failure);
    }
  }

  std::vector<std::byte> receive(size_t worker, Communicator::Transfer::Direction how,
                                 int64_t size) {
    const int device = communicators_[worker]->stream().device();
    const std::shared_ptr<Memory> buffer = gpu::allocate(device, size);
    communicators_[worker]->stream().zero(buffer->data(), size);
    const Communicator::Transfer transfer{how, 0, buffer->data(), size};
    communicators_[worker]->queue({&transfer, 1}, after(10));
    communicators_[worker]->drain(after(10));
    return gpus::get(gpus::device(device), buffer->data(), size);
  }

  void join(const Json& terms) {
    ++joins;
    const std::string digits = terms.at("nccl_unique_id_b64");
    if (terms.size() != 5 || digits.size() != 172) throw Error("Invalid init_info");
    constexpr std::string_view kDigits =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    gpu::nccl::Id id{};
    for (size_t bit = 0; bit < id.size() * 8; ++bit) {
      const size_t value = kDigits.find(digits[bit / 6]) >> (5 - bit % 6) & 1;
      id[bit / 8] = static_cast<uint8_t>(static_cast<size_t>(id[bit / 8]) << 1 | value);
    }
    is_packed_ = terms.at("packed");
    buffer_bytes_ = terms.at("packed_buffer_size_bytes");
    on_workers([&](size_t worker) {
      const int rank = terms.at("rank_offset").get<int>() + static_cast<int>(worker);
      communicators_[worker] = std::make_unique<Communicator>(rank, [] { return true; });
      communicators_[worker]->join(id, rank, terms.at("world_size"), after(10));
      receive(worker, Communicator::Transfer::kSum, 4);
    });
  }

  void update(const Json& info) {
    if (!std::exchange(is_open, false)) throw Error("start_weight_update must be called first");
    if (!is_paused) throw Error("the model would run while it is half loaded");
    if (failing_updates-- > 0) throw Error("CUDA out of memory");
    static const std::map<std::string, int64_t> kSizes{
        {"float32", 4}, {"bfloat16", 2}, {"int64", 8}, {"bool", 1}};
    std::vector<std::pair<int64_t, int64_t>> spans;
    int64_t size = 0;
    for (size_t i = 0; i < info.at("names").size(); ++i) {
      const int64_t each = kSizes.at(info.at("dtype_names").at(i));
      const int64_t bytes = element_count(info.at("shapes").at(i)) * each;
      const int64_t alignment = minor_ > 36 ? 256 : minor_ >= 35 ? 16 : 1;  // 256 is made up
      if (bytes > 0) size = (size + alignment - 1) / alignment * alignment;
      if (size % each != 0) throw Error("storage_offset() must be divisible");
      spans.emplace_back(size, size + bytes);
      size += bytes;
    }
    if (size > buffer_bytes_) throw Error("the stand-in takes only calls of one broadcast");
    calls.push_back(info["names"]);
    on_workers([&](size_t worker) {
      for (size_t i = 0; !is_packed_ && i < spans.size(); ++i) {
        const int64_t bytes = spans[i].second - spans[i].first;
        std::vector<std::byte>& held = weights[worker][calls.back()[i]];
        if (bytes > 0) held = receive(worker, Communicator::Transfer::kBroadcast, bytes);
      }
      if (!is_packed_) return;
      const auto packed = receive(worker, Communicator::Transfer::kBroadcast, size);
      for (size_t i = 0; i < spans.size(); ++i)
        weights[worker][calls.back()[i]].assign(packed.begin() + spans[i].first,
                                                packed.begin() + spans[i].second);
    });
    if (on_load) on_load();
    is_open = true;
  }

  Json route(const std::string& path, const Json& body) {
    const Json config{{"model_config", {{"model", "some/model"}, {"dtype", "torch.bfloat16"}}},
                      {"parallel_config",
                       {{"world_size", weights.size()}, {"distributed_executor_backend", "mp"}}},
                      {"weight_transfer_config", {{"backend", "nccl"}}}};
    if (path == "/version") return {{"version", cat("0.", minor_, ".0")}};
    if (path == "/server_info") return {{"vllm_config", config}, {"system_env", system_env}};
    if (path == "/get_world_size") return {{"world_size", weights.size()}};
    if (path == "/weight_info") return {{"weight_version", version}};
    if (path == "/is_paused") return {{"is_paused", is_paused}};
    if (path == "/update_weight_version") version = body.at("new_version");
    if (path == "/sleep" || path == "/pause" || path == "/wake_up") is_paused = path != "/wake_up";
    if (path == "/init_weight_transfer_engine") join(body.at("init_info"));
    if (path == "/update_weights") update(body.at("update_info"));
    if (path == "/start_weight_update" && std::exchange(is_open, true))
      throw Error("already active");
    if (path == "/finish_weight_update" && !std::exchange(is_open, false))
      throw Error("none active");
    if (path == "/collective_rpc" && body.at("method") == "reload_weights")
      throw Error("the stand-in reads no folder");
    return Json::object();
  }

  server_side::Reply reply(const std::string& path, const std::string& body) {
    if (path.starts_with("/v1/")) return {404, R"({"detail": "Not Found"})"};
    if (path == "/metrics") {
      return {200,
              "vllm:num_requests_running{} 0.0\nvllm:num_requests_waiting{} 0.0\n"
              "vllm:num_preemptions_total{} 0.0\n"};
    }
    const std::lock_guard lock(mutex_);  // vLLM's workers take one call at a time
    try {
      return {200, dump_json(route(path, body.empty() ? Json() : Json::parse(body)))};
    } catch (const std::exception& error) {
      return {500, dump_json({{"error", {{"message", error.what()}}}})};
    }
  }

  std::mutex mutex_;
  int64_t buffer_bytes_ = 0;
  bool is_packed_ = true;
  std::vector<std::unique_ptr<Communicator>> communicators_;
  std::string certificate_;
  server_side::HttpServer server_{
      *this, server_side::ListenPolicy({.listen = "127.0.0.1:0", .certificate = certificate_}),
      [this](const std::string& /*method*/, const std::string& path, const std::string& body) {
        return reply(path, body);
      }};
};

}  // namespace weightsync::stand_in
