#include "trainer_side/model/call_header.h"

#include "trainer_side/model/replicas.h"

namespace weightsync::trainer_side {
namespace {

// What each rank contributes to the opening all-gather.
struct RankSummary {
  CallHeader header;
  int64_t failed = 0;
  std::array<char, 32> structure{};
  std::array<char, 32> hash{};  // of the structure and the adapters' scales
  std::array<char, 32> config{};
  Positions positions{};
  int64_t gpu_index = -1;
  RankStatus status;
};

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

// Collective. Gathers every rank's explicitly stated shard ranges, and adds them to `layout`.
void gather_stated_ranges(Group& group, Model& model, Hasher& layout) {
  std::vector<Sharding*> shardings;
  std::vector<Range> mine;
  const auto note = [&](LocalTensor& local) {
    if (!local.sharding.stated) return;
    shardings.push_back(&local.sharding);
    mine.push_back(*local.sharding.stated);
  };
  for (ModelTensor& tensor : model.tensors) {
    note(tensor);
    for_each_factor(tensor, note);
  }
  if (mine.empty()) return;
  std::vector<Range> all(mine.size() * group.size());
  group.all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  for (size_t i = 0; i < all.size(); ++i) {
    shardings[i % mine.size()]->by_rank.push_back(all[i]);
    layout.add(all[i].first).add(all[i].count);
  }
}

// Collective. Merges the ranks' configs: all ranks must plan from the same config, but a pipeline
// stage knows only its own modules. The lowest rank's value of each setting wins.
void share_config(Group& group, const std::vector<RankSummary>& summaries, Model& model,
                  GlobalModelCache& cache) {
  const auto is_as_first = [&](const RankSummary& each) {
    return each.config == summaries[0].config;
  };
  if (std::ranges::all_of(summaries, is_as_first)) return;
  Hasher hasher;
  for (const RankSummary& summary : summaries)
    hasher.add({summary.config.data(), summary.config.size()});
  if (hasher.hex() != cache.configs_hash) {
    const auto first_alike =
        std::ranges::find(summaries, summaries[group.rank()].config, &RankSummary::config);
    const bool sends = first_alike - summaries.begin() == group.rank();
    cache.config = merged_config(
        group.all_gather_json([&] { return sends ? config_json(model.config) : Json(); }));
    cache.configs_hash = hasher.hex();
  }
  model.config = cache.config;
}

}  // namespace

std::string CallHeader::text() const {
  switch (call) {
    case kConnect:
      return "Publisher()";
    case kPublish:
      return cat("publish(", step, save != 0 ? ", save=True)" : ")");
    case kSave:
      return cat("save(", step, ")");
    case kClose:
      return "close()";
    case kRelease:
      return "release()";
    case kExplain:
      return "explain()";
    default:
      return "full_tensors()";
  }
}

// Steps:
// 1. Describe and hash the local model. An error is deferred, so that no rank is left waiting.
// 2. All-gather the headers and hashes. Throw on all ranks if any failed or is in another call.
// 3. If the models differ, join them as pipeline stages, or else report the difference.
// 4. Gather the stated shard ranges, and merge the configs if those differ.
GlobalModel exchange_call_header(Group& group, const CallHeader& header, const Describe& describe,
                                 const RankStatus& status, GlobalModelCache* cache) {
  GlobalModelCache fresh;
  GlobalModelCache& known = cache != nullptr ? *cache : fresh;
  GlobalModel global;
  RankSummary mine{.header = header, .status = status};
  std::optional<Error> failure;
  Hasher layout;
  try {
    if (describe) {
      global.model = describe();
      global.model.check();
    }
    Hasher with_scales = Hasher().add(global.model.structure_hash());
    with_scales.hex().copy(mine.structure.data(), mine.structure.size());
    for (const ModelTensor& tensor : global.model.tensors) {
      for (const Adapter& adapter : tensor.adapters)
        with_scales.add(std::bit_cast<uint32_t>(adapter.scale));
    }
    with_scales.hex().copy(mine.hash.data(), mine.hash.size());
    config_hash(global.model.config).copy(mine.config.data(), mine.config.size());
    mine.positions = global.model.positions;
    if (global.model.device.is_gpu()) mine.gpu_index = global.model.device.index;
  } catch (const std::exception& error) {
    failure = restated(error, group.size() > 1 ? cat("on rank ", group.rank(), ": ") : "");
    mine.failed = 1;
  }

  const std::vector<RankSummary> summaries = group.gather(mine);
  if (std::ranges::find(summaries, 1, &RankSummary::failed) != summaries.end()) {
    group.run_on_all([&] {
      if (failure) throw Error(*failure);
    });
  }
  Hasher devices;
  std::vector<std::string> hashes;
  for (size_t rank = 0; rank < summaries.size(); ++rank) {
    const RankSummary& summary = summaries[rank];
    if (summary.header != summaries[0].header) {
      throw Error(cat("rank ", rank, " called ", summary.header.text(), " while rank 0 called ",
                      summaries[0].header.text(), ". Every rank must make the same calls"));
    }
    hashes.emplace_back(summary.hash.begin(), summary.hash.end());
    layout.add({summary.structure.data(), summary.structure.size()});
    if ((summary.gpu_index < 0) != (summaries[0].gpu_index < 0)) {
      throw Error(cat("rank ", summary.gpu_index < 0 ? rank : 0,
                      " has the model on the CPU and rank ", summary.gpu_index < 0 ? 0 : rank,
                      " on a GPU. Move it alike on all ranks"));
    }
    devices.add(summary.gpu_index);
    global.positions.push_back(summary.positions);
    for (const int32_t position : summary.positions) layout.add(position);
    global.status = combined(global.status, summary.status);
  }
  if (std::ranges::count(hashes, hashes.front()) < group.size()) {
    const auto numbers = known.stages.join(group, hashes, global.model);
    if (!numbers) explain_difference(group, global.model);
    for (int rank = 0; rank < group.size(); ++rank) {
      global.positions[rank][kStageAxis] = (*numbers)[rank];
      layout.add((*numbers)[rank]);
    }
  }
  gather_stated_ranges(group, global.model, layout);
  global.devices_hash = devices.hex();
  global.layout_hash = layout.add(global.devices_hash).hex();
  share_config(group, summaries, global.model, known);
  global.schema_key = global.model.schema_key();
  return global;
}

void compare_replicas(Group& group, const GlobalModel& global, GlobalModelCache* cache) {
  if (cache != nullptr && cache->compared == global.layout_hash) return;
  require_equal_replicas(group, global.model, global.positions);
  if (cache != nullptr) cache->compared = global.layout_hash;
}

}  // namespace weightsync::trainer_side
