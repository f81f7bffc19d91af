#include "trainer_side/model/pipeline_stages.h"

#include <set>

#include "trainer_side/model/replicas.h"

namespace weightsync {

// Other stages need to know only whether a weight is quantised.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Unpacking, block)

}  // namespace weightsync

namespace weightsync::trainer_side {

// A stage's description for the other stages. It has no addresses.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StatedShard, first, count, is_box)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Split, axis, dimension, packs, parts)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Sharding, axis, offset, chunk, splits, stated)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LocalTensor, info, sharding, replicas_agree)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Adapter, a, b, transposed, scale, experts, magnitude)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tokens, rows, indices)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ModelTensor, info, sharding, replicas_agree, adapters, tokens,
                                   quantised)

namespace {

Json json_of(const Model& model) {
  return {{"tensors", model.tensors}, {"conversions", conversions_json(model.conversions)}};
}

// Returns another stage's tensor, of which this rank holds nothing.
ModelTensor tensor_from(const Json& json, int32_t stage) {
  ModelTensor tensor = json;
  for_each_local_tensor(tensor, [&](LocalTensor& local) {
    if (local.sharding.stated) local.sharding.stated = StatedShard();
    local.sharding.stage = stage;
    local.view = TensorView::contiguous(nullptr, local.info.dtype, {0});
  });
  return tensor;
}

void add_conversions(Json& all, const Json& more) {
  if (all.is_null() || more.is_null()) {
    if (all.is_null()) all = more;
    return;
  }
  for (const char* key : {"renamed", "rearranged", "wrappers"}) all[key].update(more[key]);
  const auto append = [](Json& list, const Json& items) {
    for (const Json& item : items) list.push_back(item);
  };
  append(all["linears"], more["linears"]);
  for (const auto& [dtype, names] : more["in_fp32"].items()) append(all["in_fp32"][dtype], names);
}

// Any rank may state a shard of a tensor, whatever its stage. All must describe the tensor alike.
void require_same_tensor(const ModelTensor& first, const ModelTensor& later) {
  const auto text = [](const ModelTensor& tensor) {
    return cat(to_string(tensor.info.shape), " ", name_of(tensor.info.dtype),
               tensor.sharding.stated ? "" : " with no stated shard",
               tensor.adapters.empty() && tensor.tokens.empty() ? "" : " with an adapter");
  };
  if (text(first) != text(later)) {
    throw Error(Error::kMismatch, cat(first.info.name(), " is ", text(first), " on one rank, and ",
                                      text(later), " on another"));
  }
}

// Whether the stages' shards of the tensor are joined. Otherwise the first stage provides it.
bool spans_stages(const ModelTensor& tensor) {
  return tensor.sharding.stated && tensor.adapters.empty() && tensor.tokens.empty();
}

// Whether all tensor names of one stage are also in another stage. A rank may leave out a tensor of
// which it would state an empty shard, so stages that state all their shards do not count.
bool has_a_subset_stage(const std::vector<Json>& stages) {
  std::vector<std::set<std::string>> names;
  for (const Json& stage : stages) {
    const auto is_stated = [](const Json& each) { return !each["sharding"]["stated"].is_null(); };
    if (std::ranges::all_of(stage["tensors"], is_stated)) continue;
    std::set<std::string>& own = names.emplace_back();
    for (const Json& tensor : stage["tensors"]) {
      for (const std::string name : tensor["info"]["names"]) own.insert(name);
    }
  }
  for (const auto& one : names) {
    for (const auto& other : names) {
      if (&one != &other && std::ranges::includes(other, one)) return true;
    }
  }
  return false;
}

// Hash of where this rank's shard of a tensor begins, and of its values.
using ShardHash = std::array<char, 32>;

ShardHash shard_hash_of(const ModelTensor& tensor, const Model& model) {
  Hasher hasher;
  for_each_local_tensor(tensor, [&](const LocalTensor& local) {
    hasher.add(local.sharding.held(local.info.shape, model.positions).first);
    if (local.info.role != Role::kBuffer)
      hasher.add(local.info.digest(sums_on_device({local.view}, model).front()));
  });
  ShardHash shard_hash{};
  hasher.hex().copy(shard_hash.data(), shard_hash.size());
  return shard_hash;
}

// Collective. Throws if two stages hold different values under one name. Stages may really share a
// tensor, such as tied embeddings, but stages that each number their layers from 0 only seem to.
// `own` maps each shared name to this rank's tensor, or to null.
void require_same_values(Group& group, const Model& model, const std::vector<int32_t>& stages,
                         const std::map<std::string, const ModelTensor*>& own) {
  std::vector<ShardHash> mine;
  group.run_on_all([&] {
    for (const auto& [name, tensor] : own)
      mine.push_back(tensor != nullptr ? shard_hash_of(*tensor, model) : ShardHash());
  });
  std::vector<ShardHash> all(own.size() * group.size());
  group.all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  size_t index = 0;
  for (const auto& [name, tensor] : own) {
    std::map<int32_t, std::set<ShardHash>> by_stage;
    for (int rank = 0; rank < group.size(); ++rank) {
      const ShardHash& shard_hash = all[rank * own.size() + index];
      if (shard_hash != ShardHash()) by_stage[stages[rank]].insert(shard_hash);
    }
    const auto rank_of = [&](int32_t stage) {
      return std::ranges::find(stages, stage) - stages.begin();
    };
    for (const auto& [stage, shard_hashes] : by_stage) {
      if (shard_hashes == by_stage.begin()->second) continue;
      throw Error(
          Error::kMismatch,
          cat("the stages overlap: ranks ", rank_of(by_stage.begin()->first), " and ",
              rank_of(stage), " hold different parts of the model, and each a different ", name,
              ". A stage must keep the names that its layers have in the whole, and tied weights "
              "must stay equal"));
    }
    ++index;
  }
}

}  // namespace

// Collective. The first rank of each stage broadcasts its tensors' descriptions, and every rank
// merges them into `tensors_`. Tensors that have a name in common become one tensor, which the
// earliest stage provides, unless it `spans_stages`. Returns false if one stage's names are all in
// another.
bool PipelineStages::exchange_descriptions(Group& group, const Model& model) {
  std::vector<Json> descriptions;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (stages_[rank] != std::ssize(descriptions)) continue;
    descriptions.push_back(
        group.broadcast_result([&] { return rank == group.rank() ? json_of(model) : Json(); }));
  }
  if (has_a_subset_stage(descriptions)) return false;

  tensors_.clear();
  places_.clear();
  shared_.clear();
  Json conversions;
  std::map<std::string, size_t> known;
  std::map<size_t, std::optional<size_t>> own;
  for (int32_t stage = 0; stage < std::ssize(descriptions); ++stage) {
    add_conversions(conversions, descriptions[stage]["conversions"]);
    for (const Json& json : descriptions[stage]["tensors"]) {
      ModelTensor tensor = tensor_from(json, stage);
      const std::vector<std::string> names = tensor.info.names;
      const auto known_name =
          std::ranges::find_if(names, [&](const auto& name) { return known.contains(name); });
      const bool is_new = known_name == names.end();
      const size_t place = is_new ? tensors_.size() : known[*known_name];
      if (!is_new && (spans_stages(tensor) || spans_stages(tensors_[place])))
        require_same_tensor(tensors_[place], tensor);
      const bool provides = is_new || spans_stages(tensor);
      if (is_new) tensors_.push_back(std::move(tensor));
      if (!provides) shared_[place] = {};
      for (const std::string& name : names) {
        if (known.emplace(name, place).second && !is_new)
          tensors_[place].info.names.push_back(name);
      }
      if (stage != stages_[group.rank()]) continue;
      own[place] = places_.size();
      places_.push_back(provides ? std::optional(place) : std::nullopt);
    }
  }
  for (auto& [place, shared] : shared_) shared.index = own[place];
  conversions_ = conversions_from(conversions);
  return true;
}

// Collective. Replicas are trusted to stay equal after the first check. Tied weights are compared
// at every call, because it is easy to forget to synchronise them between stages.
void PipelineStages::compare_shared(Group& group, const Model& model, bool only_tied) const {
  std::map<std::string, const ModelTensor*> own;
  for (const auto& [place, shared] : shared_) {
    const TensorInfo& info = tensors_[place].info;
    if (!only_tied || info.names.size() > 1)
      own[info.name()] = shared.index ? &shared.own : nullptr;
  }
  if (!own.empty()) require_same_values(group, model, stages_, own);
}

std::optional<std::vector<int32_t>> PipelineStages::join(Group& group,
                                                         const std::vector<std::string>& hashes,
                                                         Model& model) {
  const bool is_known = hashes == hashes_;
  if (!is_known) {
    hashes_.clear();
    stages_.clear();
    std::map<std::string, int32_t> numbers;
    for (const std::string& hash : hashes)
      stages_.push_back(numbers.emplace(hash, numbers.size()).first->second);
    if (!exchange_descriptions(group, model)) return std::nullopt;
  }
  for (auto& [place, shared] : shared_) {
    if (shared.index) shared.own = model.tensors[*shared.index];
  }
  compare_shared(group, model, is_known);
  hashes_ = hashes;
  const int32_t stage = stages_[group.rank()];
  std::vector<ModelTensor> own = std::exchange(model.tensors, tensors_);
  for (size_t i = 0; i < own.size(); ++i) {
    const std::optional<size_t> place = places_[i];
    if (!place) continue;
    own[i].info.names = tensors_[*place].info.names;
    for_each_local_tensor(own[i], [&](LocalTensor& local) { local.sharding.stage = stage; });
    model.tensors[*place] = std::move(own[i]);
  }
  model.positions[kStageAxis] = stage;
  model.conversions = conversions_;
  return stages_;
}

void PipelineStages::for_each_own(Model& model,
                                  const std::function<void(size_t, ModelTensor&)>& visit) {
  for (size_t i = 0; i < places_.size(); ++i) {
    if (const std::optional<size_t> place = places_[i]) visit(i, model.tensors[*place]);
  }
  for (auto& [place, shared] : shared_) {
    if (shared.index) visit(*shared.index, shared.own);
  }
}

}  // namespace weightsync::trainer_side
