#include "trainer_side/model/call_header.h"

#include "trainer_side/model/replicas.h"

namespace weightsync::trainer_side {
namespace {

struct Answer {
  CallHeader header;
  int64_t failed = 0;
  std::array<char, 32> structure{};
  std::array<char, 32> hash{};  // of that, and the scales
  std::array<char, 32> config{};
  Positions positions{};
  int64_t card = -1;
  Flags flags{};
};

std::string line_of(const ModelTensor& tensor) {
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

// Collective. Throws the first tensor in which a rank differs from rank 0.
[[noreturn]] void explain_difference(Group& group, const Model& model) {
  std::vector<std::string> mine;
  mine.reserve(model.tensors.size() + 1);
  for (const ModelTensor& tensor : model.tensors) mine.push_back(line_of(tensor));
  mine.emplace_back("no more tensors");
  const std::vector<std::string> first = group.ask([&] { return Json(mine); });
  group.agree([&] {
    const auto [ours, theirs] = std::ranges::mismatch(mine, first);
    if (ours == mine.end() || theirs == first.end()) return;
    throw Error(Error::kMismatch, cat("the ranks hold different models: rank ", group.rank(),
                                      " has ", *ours, " where rank 0 has ", *theirs));
  });
  throw Error(Error::kMismatch,
              "the ranks hold models that are tied, sharded or stored differently");
}

// Collective.
void gather_stated_ranges(Group& group, Model& model, Hasher& layout) {
  std::vector<Sharding*> shardings;
  std::vector<Range> mine;
  const auto note = [&](LocalTensor& holding) {
    if (!holding.sharding.stated) return;
    shardings.push_back(&holding.sharding);
    mine.push_back(*holding.sharding.stated);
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

// Collective. All ranks must plan from one config, though each stage knows only its own modules.
// The lowest rank's value of each setting counts.
void share_config(Group& group, const std::vector<Answer>& answers, Model& model,
                  GlobalModelCache& cache) {
  const auto is_as_first = [&](const Answer& each) { return each.config == answers[0].config; };
  if (std::ranges::all_of(answers, is_as_first)) return;
  Hasher hasher;
  for (const Answer& answer : answers) hasher.add({answer.config.data(), answer.config.size()});
  if (hasher.hex() != cache.configs_hash) {
    const auto first_alike =
        std::ranges::find(answers, answers[group.rank()].config, &Answer::config);
    const bool speaks = first_alike - answers.begin() == group.rank();
    cache.config =
        merged_config(group.poll([&] { return speaks ? config_json(model.config) : Json(); }));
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

GlobalModel exchange_call_header(Group& group, const CallHeader& header, const Describe& describe,
                                 const Flags& flags, GlobalModelCache* cache) {
  GlobalModelCache fresh;
  GlobalModelCache& known = cache != nullptr ? *cache : fresh;
  GlobalModel global;
  Answer mine{.header = header, .flags = flags};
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
    if (global.model.device.is_gpu()) mine.card = global.model.device.index;
  } catch (const std::exception& error) {
    failure = restated(error, group.size() > 1 ? cat("on rank ", group.rank(), ": ") : "");
    mine.failed = 1;
  }

  const std::vector<Answer> answers = group.gather(mine);
  if (std::ranges::find(answers, 1, &Answer::failed) != answers.end()) {
    group.agree([&] {
      if (failure) throw Error(*failure);
    });
  }
  Hasher devices;
  std::vector<std::string> hashes;
  for (size_t rank = 0; rank < answers.size(); ++rank) {
    const Answer& answer = answers[rank];
    if (answer.header != answers[0].header) {
      throw Error(cat("rank ", rank, " called ", answer.header.text(), " while rank 0 called ",
                      answers[0].header.text(), ". Every rank must make the same calls"));
    }
    hashes.emplace_back(answer.hash.begin(), answer.hash.end());
    layout.add({answer.structure.data(), answer.structure.size()});
    if ((answer.card < 0) != (answers[0].card < 0)) {
      throw Error(cat("rank ", answer.card < 0 ? rank : 0, " has the model on the CPU and rank ",
                      answer.card < 0 ? 0 : rank, " on a GPU. Move it alike on all ranks"));
    }
    devices.add(answer.card);
    global.positions.push_back(answer.positions);
    for (const int32_t position : answer.positions) layout.add(position);
    for (size_t i = 0; i < flags.size(); ++i) global.flags[i] |= answer.flags[i];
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
  share_config(group, answers, global.model, known);
  return global;
}

void compare_replicas(Group& group, const GlobalModel& global, GlobalModelCache* cache) {
  if (cache != nullptr && cache->compared == global.layout_hash) return;
  require_equal_replicas(group, global.model, global.positions);
  if (cache != nullptr) cache->compared = global.layout_hash;
}

}  // namespace weightsync::trainer_side
