#include "trainer_side/model/global_model.h"

#include <atomic>

#include "sync/collective/deferred_error.h"
#include "trainer_side/model/replicas.h"

namespace weightsync::trainer_side {
namespace {

GlobalModelCache::RankModelSummary summary_of(const Model& model, int64_t replacements) {
  const std::string structure = model.structure_hash();
  Hasher scaled = Hasher().add(structure);
  Hasher local;
  for (const ModelTensor& tensor : model.tensors) {
    for (const Adapter& adapter : tensor.adapters)
      scaled.add(std::bit_cast<uint32_t>(adapter.scale));
    for_each_local_tensor(tensor, [&](const LocalTensor& each) {
      local.add(each.view.is_contiguous() ? 1 : 0);
      if (const auto& shard = each.sharding.stated)
        local.add(shard->first).add(shard->count).add(shard->is_box);
    });
  }
  return {.structure = Hasher().add(structure).digest(),
          .scaled = scaled.digest(),
          .config = Hasher().add(config_hash(model.config)).digest(),
          .local = local.digest(),
          .positions = model.positions,
          .gpu_index = model.device.is_gpu() ? model.device.index : -1,
          .replacements = replacements};
}

std::string summary_line(const ModelTensor& tensor) {
  const Sharding& sharding = tensor.sharding;
  std::string adapters = tensor.tokens.empty() ? "" : " with trainable tokens";
  for (const Adapter& adapter : tensor.adapters) {
    adapters += cat(" with ", adapter.magnitude ? "DoRA" : "LoRA", " of rank ", adapter.rank(),
                    " and scale ", adapter.scale);
  }
  return cat(tensor.info.name(), " ", to_string(tensor.info.shape), " ", name_of(tensor.info.dtype),
             sharding.replicated() ? ""
             : sharding.chunk == 0 ? " in shards"
                                   : cat(" in shards of ", sharding.chunk),
             adapters, tensor.info.names.size() > 1 ? ", tied to " + tensor.info.names.back() : "");
}

// Collective. Throws a mismatch that names the first tensor in which a rank differs from rank 0.
[[noreturn]] void explain_difference(Group& group, const Model& model) {
  std::vector<std::string> mine;
  mine.reserve(model.tensors.size() + 1);
  for (const ModelTensor& tensor : model.tensors) mine.push_back(summary_line(tensor));
  mine.emplace_back("no more tensors");
  const std::vector<std::string> first = group.broadcast_result([&] { return Json(mine); });
  group.run_on_all([&] {
    const auto [ours, theirs] = std::ranges::mismatch(mine, first);
    if (ours == mine.end() || theirs == first.end()) return;
    throw Error(Error::kMismatch, cat("the ranks hold different models: rank ", group.rank(),
                                      " has ", *ours, " where rank 0 has ", *theirs));
  });
  throw Error(Error::kMismatch,
              "the ranks hold models that are tied, sharded or stored differently");
}

// Collective. Gathers every rank's stated shards, and adds them to `layout`.
void gather_stated_shards(Group& group, Model& model, Hasher& layout) {
  std::vector<Sharding*> shardings;
  std::vector<StatedShard> mine;
  const auto note = [&](LocalTensor& local) {
    if (!local.sharding.stated) return;
    shardings.push_back(&local.sharding);
    mine.push_back(*local.sharding.stated);
  };
  for (ModelTensor& tensor : model.tensors) for_each_local_tensor(tensor, note);
  if (mine.empty()) return;
  std::vector<StatedShard> all(mine.size() * group.size());
  group.all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  for (size_t i = 0; i < all.size(); ++i) {
    shardings[i % mine.size()]->by_rank.push_back(all[i]);
    layout.add(all[i].first).add(all[i].count).add(all[i].is_box);
  }
}

}  // namespace

// Steps:
// 1. Refresh the model, or else walk it. An error is deferred, so that no rank is left waiting.
// 2. Exchange the call header, which says whether any rank's model has changed.
// 3. If none has, refresh the addresses. Otherwise all ranks walk their models, and build anew.
RankStatus GlobalModelCache::open_call(Group& group, const CallHeader& header,
                                       const ModelSource& source, RankStatus status,
                                       std::exception_ptr refusal) {
  std::unique_ptr<GlobalModel> global = std::move(global_);
  const RankModelSummary before = own_;
  std::optional<AddressUpdate> refresh;
  std::optional<Model> local;
  const auto walk = [&] {
    local = source.walk();
    local->check();
    own_ = summary_of(*local, own_.replacements);
  };
  const bool can_refresh = global && source.refresh;
  attempt(refusal, [&] {
    if (can_refresh) refresh = source.refresh();
    if (!refresh) walk();
  });
  // A layer that has been replaced or pruned on only one rank looks the same, but has other values.
  if (can_refresh && !refresh && own_.scaled == before.scaled && group.size() > 1)
    ++own_.replacements;
  status.model_has_changed = !global || own_ != before;
  status = exchange_call_header(group, header, status, refusal);
  if (status.model_has_changed) {
    global.reset();
    if (!local) attempt(refusal, walk);
    throw_if_any_refuses(group, refusal);
    global = build(group, std::move(*local));
  } else {
    refresh ? relocate(*refresh, global->model) : take_addresses(std::move(*local), global->model);
    if (has_stages_) stages_.compare_tied(group, global->model);
  }
  global_ = std::move(global);
  return status;
}

void GlobalModelCache::for_each_own(Model& model,
                                    const std::function<void(size_t, ModelTensor&)>& visit) {
  if (has_stages_) return stages_.for_each_own(model, visit);
  for (size_t i = 0; i < model.tensors.size(); ++i) visit(i, model.tensors[i]);
}

void GlobalModelCache::take_addresses(Model local, Model& model) {
  model.stream = local.stream;
  std::vector<TensorView*> views;
  const auto take = [&](size_t index, ModelTensor& kept) {
    const ModelTensor& own = local.tensors[index];
    kept.quantised = own.quantised;
    views.clear();
    for_each_local_tensor(kept, [&](LocalTensor& each) { views.push_back(&each.view); });
    auto next = views.begin();
    for_each_local_tensor(own, [&](const LocalTensor& each) { **next++ = each.view; });
  };
  for_each_own(model, take);
}

void GlobalModelCache::relocate(const AddressUpdate& refresh, Model& model) {
  model.stream = refresh.stream;
  const std::vector<Relocation>& relocations = refresh.relocations;
  if (relocations.empty()) return;
  const auto move = [&](size_t /*index*/, ModelTensor& kept) {
    for_each_local_tensor(kept, [&](LocalTensor& each) {
      each.view.data = std::bit_cast<std::byte*>(
          relocated(std::bit_cast<intptr_t>(each.view.data), relocations));
    });
  };
  for_each_own(model, move);
}

// If the ranks' models differ, this joins them as pipeline stages, or else reports the difference.
std::unique_ptr<GlobalModel> GlobalModelCache::build(Group& group, Model local) {
  static std::atomic<uint64_t> last_id = 0;
  auto global = std::make_unique<GlobalModel>(GlobalModel{++last_id, std::move(local)});
  const std::vector<RankModelSummary> summaries = group.gather(own_);
  Hasher layout;
  Hasher devices;
  std::vector<std::string> hashes;
  for (size_t rank = 0; rank < summaries.size(); ++rank) {
    const RankModelSummary& summary = summaries[rank];
    hashes.push_back(summary.scaled.hex());
    layout.add(summary.structure);
    if ((summary.gpu_index < 0) != (summaries[0].gpu_index < 0)) {
      throw Error(cat("rank ", summary.gpu_index < 0 ? rank : 0,
                      " has the model on the CPU and rank ", summary.gpu_index < 0 ? 0 : rank,
                      " on a GPU. Move it alike on all ranks"));
    }
    devices.add(summary.gpu_index);
    global->positions.push_back(summary.positions);
    for (const int32_t position : summary.positions) layout.add(position);
  }
  has_stages_ = std::ranges::count(hashes, hashes.front()) < group.size();
  if (has_stages_) {
    const auto numbers = stages_.join(group, hashes, global->model);
    if (!numbers) explain_difference(group, global->model);
    for (int rank = 0; rank < group.size(); ++rank) {
      global->positions[rank][kStageAxis] = (*numbers)[rank];
      layout.add((*numbers)[rank]);
    }
  }
  gather_stated_shards(group, global->model, layout);
  global->devices_hash = devices.hex();
  global->layout_hash = layout.add(global->devices_hash).hex();
  Hasher replaced = Hasher().add(global->layout_hash);
  for (const RankModelSummary& summary : summaries) replaced.add(summary.replacements);
  to_compare_ = replaced.hex();
  share_config(group, summaries, global->model);
  global->schema_key = global->model.schema_key();
  return global;
}

// Merges the ranks' configs: all ranks must plan from the same config, but a pipeline stage knows
// only its own modules. The lowest rank's value of each setting wins.
void GlobalModelCache::share_config(Group& group, const std::vector<RankModelSummary>& summaries,
                                    Model& model) {
  if (std::ranges::count(summaries, summaries[0].config, &RankModelSummary::config) == group.size())
    return;
  Hasher hasher;
  for (const RankModelSummary& summary : summaries) hasher.add(summary.config);
  if (hasher.hex() != configs_hash_) {
    const auto first_alike = std::ranges::find(summaries, own_.config, &RankModelSummary::config);
    const bool sends = first_alike - summaries.begin() == group.rank();
    config_ = merged_config(
        group.all_gather_json([&] { return sends ? config_json(model.config) : Json(); }));
    configs_hash_ = hasher.hex();
  }
  model.config = config_;
}

void GlobalModelCache::compare_replicas(Group& group) {
  if (compared_ == to_compare_) return;
  require_equal_replicas(group, global_->model, global_->positions);
  compared_ = to_compare_;
}

}  // namespace weightsync::trainer_side
