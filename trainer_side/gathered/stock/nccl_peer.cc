#include "trainer_side/gathered/stock/nccl_peer.h"

#include "sync/base/environment.h"
#include "sync/engines/engine_api.h"
#include "sync/gpu/nccl.h"
#include "trainer_side/gathered/stock/server.h"

namespace weightsync::trainer_side::stock {
namespace {

std::vector<std::string> split_at(const std::string& text, char separator) {
  std::istringstream stream(text);
  std::vector<std::string> parts;
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

std::string engine_variable(const Json& info, const std::string& name) {
  for (const std::string& line : split_at(text_at(info, "/system_env/env_vars"), '\n')) {
    if (line.starts_with(name + "=")) return line.substr(name.size() + 1);
  }
  return "";
}

void require_equal_versions(const Json& info, int version) {
  if (!text_at(info, "/vllm_env/VLLM_NCCL_SO_PATH").empty()) return;  // overrides the pip package
  const std::string ours = gpu::nccl::name_of_version(version);
  std::string theirs;
  for (const std::string& line : split_at(text_at(info, "/system_env/pip_packages"), '\n')) {
    if (!line.starts_with("nvidia-nccl-") && !line.starts_with("nvidia_nccl_")) continue;
    if (line.ends_with("==" + ours) || line.find(cat("==", ours, ".")) != std::string::npos) return;
    theirs = line;
  }
  if (theirs.empty()) return;
  throw Error(cat("vLLM has ", theirs, " and the trainer has NCCL ", ours,
                  ", but NCCL works only between equal versions. Install one on both sides"));
}

// Returns the name that CUDA_VISIBLE_DEVICES gives to the device with that index.
std::string gpu_at(const std::string& visible, size_t index) {
  const std::vector<std::string> names = split_at(visible, ',');
  return index < names.size() ? names[index] : cat(index);
}

void require_separate_gpus(const Json& info, int device) {
  if (environment_variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1") return;
  // If any of these variables differs, one number may name two GPUs, or NCCL sees two hosts.
  for (const char* name : {"NVIDIA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NCCL_HOSTID"}) {
    if (environment_variable(name) != engine_variable(info, name)) return;
  }
  const Json parallel = info.value(Json::json_pointer("/vllm_config/parallel_config"), Json());
  const std::string executor = text_at(parallel, "/distributed_executor_backend");
  if (text_at(info, "/system_env/env_vars").empty() || (executor != "uni" && executor != "mp"))
    return;
  const Json assigned = parallel.value("assigned_physical_gpu_ids", Json());
  const size_t workers = parallel.value<size_t>("world_size", 1) *
                         parallel.value<size_t>("data_parallel_size_local", 1) /
                         std::max<size_t>(1, parallel.value<size_t>("nnodes", 1));
  const std::string ours = gpu_at(environment_variable("CUDA_VISIBLE_DEVICES"), device);
  const std::string visible = engine_variable(info, "CUDA_VISIBLE_DEVICES");
  for (size_t i = 0; i < workers; ++i) {
    if (ours != (i < assigned.size() ? cat(assigned[i]) : gpu_at(visible, i))) continue;
    throw Error(cat("vLLM and the trainer's rank 0 are both on GPU ", ours,
                    ", which NCCL refuses. Give each its own GPUs with CUDA_VISIBLE_DEVICES"));
  }
}

}  // namespace

void require_nccl_peer(const Json& info, const NcclTrainer& trainer) {
  require_equal_versions(info, trainer.version);
  if (trainer.is_on_engines_host) require_separate_gpus(info, trainer.device);
}

}  // namespace weightsync::trainer_side::stock
