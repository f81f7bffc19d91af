#include "sync/model/name_match.h"

#include <algorithm>
#include <numeric>
#include <regex>

#include "sync/base/error.h"

namespace weightsync {
namespace {

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      diagonal = std::exchange(
          row[j + 1], std::min({row[j] + 1, row[j + 1] + 1, diagonal + (c == b[j] ? 0 : 1)}));
    }
  }
  return row.back();
}

// An engine lists an inactive adapter's tensor as "NAME (adapter ADAPTER)".
constexpr std::string_view kOfAdapter = " (adapter ";

bool is_of_inactive_adapter(const TensorInfo& slot) {
  return slot.role == Role::kAdapter && slot.name().find(kOfAdapter) != std::string::npos;
}

struct Side {
  std::string_view name;
  const Manifest& tensors;
  std::vector<size_t> unmatched;
};

// Returns advice for a model inside a wrapper module. The wrapper's prefix is stripped only once
// all tensors outside the model are skipped.
std::string advice_on_prefix(const Side& side, const std::string& prefix) {
  const auto outside = std::ranges::find_if(
      side.tensors, [&](const TensorInfo& info) { return !info.name().starts_with(prefix); });
  if (outside == side.tensors.end()) return "";
  return cat(" (if ", outside->name(), " is not part of the model, list it in skip)");
}

// Says that a tensor is on one side only, and what it may have been meant to match.
std::string describe_unmatched(const TensorInfo& info, const Side& has, const Side& lacks) {
  const std::string& name = info.name();
  std::string text = cat(name, " ", to_string(info.shape), " is in the ", has.name,
                         " but not in the ", lacks.name);
  const TensorInfo* nearest = nullptr;
  size_t least = SIZE_MAX;
  const auto consider = [&](const TensorInfo& other) {
    const size_t distance = edit_distance(name, other.name());
    if (distance < least) std::tie(least, nearest) = std::pair(distance, &other);
  };
  for (const size_t i : lacks.unmatched) {
    const std::string& other = lacks.tensors[i].name();
    const bool longer = name.size() > other.size();
    const auto [whole, tail] = longer ? std::tie(name, other) : std::tie(other, name);
    if (whole.ends_with("." + tail)) {
      const std::string prefix = whole.substr(0, whole.size() - tail.size());
      return cat(text, ", which has ", other, ". The ", longer ? has.name : lacks.name,
                 "'s names seem to have the prefix '", prefix, "'",
                 advice_on_prefix(longer ? has : lacks, prefix));
    }
    consider(lacks.tensors[i]);
  }
  if (nearest == nullptr) std::ranges::for_each(lacks.tensors, consider);
  if (nearest == nullptr) return text;
  return cat(text, "; the nearest name there is ", nearest->name(), " ", to_string(nearest->shape));
}

std::optional<std::string> describe_misfit(const std::string& name, const TensorInfo& ours,
                                           const TensorInfo& theirs) {
  if (ours.dtype == DType::kU8 && is_castable(theirs.dtype) && ours.is_kept)
    return cat(name, " is quantised in the trainer but not in the engine, so it is another base");
  if (ours.shape != theirs.shape) {
    const bool vocabulary = ours.shape.size() == 2 && theirs.shape.size() == 2 &&
                            ours.shape[1] == theirs.shape[1] &&
                            std::regex_search(name, std::regex("emb|wte|lm_head"));
    return cat(name, " is ", to_string(ours.shape), " in the trainer but ", to_string(theirs.shape),
               " in the engine", vocabulary ? " (was the vocabulary resized?)" : "");
  }
  if (ours.dtype != theirs.dtype && !(is_castable(ours.dtype) && is_castable(theirs.dtype))) {
    return cat(name, " is ", name_of(ours.dtype), " in the trainer but ", name_of(theirs.dtype),
               " in the engine, and only F32, BF16 and F16 are converted",
               theirs.dtype == DType::kF8E4M3
                   ? ", or quantised if the engine has scales beside them"
                   : "");
  }
  return std::nullopt;
}

// Throws the first few problems of each kind, if there are any.
void throw_if_mismatched(const std::vector<std::string>& misfits, const Side& trainer,
                         const Side& engine) {
  constexpr size_t kShown = 3;
  std::vector<std::string> shown(
      misfits.begin(), misfits.begin() + static_cast<ptrdiff_t>(std::min(kShown, misfits.size())));
  for (const auto& [has, lacks] : {std::tie(trainer, engine), std::tie(engine, trainer)}) {
    for (size_t i = 0; i < std::min(kShown, has.unmatched.size()); ++i) {
      shown.push_back(describe_unmatched(has.tensors[has.unmatched[i]], has, lacks));
    }
  }
  if (shown.empty()) return;
  std::string text;
  const auto is_adapter = [](const TensorInfo& info) { return info.role == Role::kAdapter; };
  if (std::ranges::any_of(trainer.tensors, is_adapter) &&
      std::ranges::none_of(engine.tensors, is_adapter))
    text =
        "merge=False needs an engine with one active LoRA adapter that is not merged, and a swap "
        "mode other than flip";
  for (const std::string& problem : shown) text += (text.empty() ? "" : ". ") + problem;
  const size_t more =
      misfits.size() + trainer.unmatched.size() + engine.unmatched.size() - shown.size();
  throw Error(Error::kMismatch,
              more == 0 ? text : cat(text, ". ", more, " more tensors do not match"));
}

}  // namespace

void NameMatch::require_equal_tied(const Manifest& tensors, const Digests& digests) const {
  for (const auto& [sent, tied] : must_equal) {
    if (digests[sent] == digests[tied]) continue;
    throw Error(Error::kMismatch,
                cat("the engine ties ", tensors[sent].name(), " to ", tensors[tied].name(),
                    ", but their values differ in the trainer. ",
                    "Load the engine's model untied (tie_word_embeddings=False)"));
  }
}

void PlannedEngine::offer(const Manifest& version) {
  if (!declared) return;
  tensors.resize(*declared);
  for (const TensorInfo& info : version) {
    if (info.role == Role::kAdapter && *declared == 0) {
      throw Error(Error::kMismatch,
                  "merge=False needs an engine whose base can be compared with the trainer's, and "
                  "this one only has a loader");
    }
    if (info.role != Role::kAdapter && *declared > 0) continue;
    tensors.emplace_back(info).is_kept = false;
  }
  layout = with_whole_tensors(std::move(layout), tensors, *declared);
}

NameMatch match_names(const Manifest& trainer, const Manifest& engine) {
  const auto by_name = positions_of(trainer);
  Side ours{"trainer", trainer, {}};
  Side theirs{"engine", engine, {}};
  std::vector<std::string> misfits;
  std::vector<bool> placed(trainer.size());
  std::vector<size_t> first_slots(trainer.size(), SIZE_MAX);
  const bool is_merged =
      std::ranges::find(trainer, Role::kAdapter, &TensorInfo::role) == trainer.end();
  NameMatch plan;
  for (size_t slot = 0; slot < engine.size(); ++slot) {
    std::optional<size_t> source;
    for (const std::string& name : engine[slot].names) {
      const auto found = by_name.find(name);
      if (found == by_name.end() || found->second == source) continue;
      placed[found->second] = true;
      if (auto misfit = describe_misfit(name, trainer[found->second], engine[slot]))
        misfits.push_back(*misfit);
      if (source) {
        plan.must_equal.emplace_back(*source, found->second);
      } else {
        source = found->second;
      }
    }
    if (!source && !(is_merged && engine[slot].role == Role::kAdapter) &&
        !is_of_inactive_adapter(engine[slot]) && !engine[slot].is_optional)
      theirs.unmatched.push_back(slot);
    plan.sources.push_back(source.value_or(NameMatch::kNone));
    plan.kept.push_back(!source || trainer[*source].is_kept);
    if (!plan.kept.back()) first_slots[*source] = std::min(first_slots[*source], slot);
    plan.leaders.push_back(plan.kept.back() ? slot : first_slots[*source]);
  }
  for (size_t i = 0; i < trainer.size(); ++i) {
    if (!placed[i]) ours.unmatched.push_back(i);
  }
  throw_if_mismatched(misfits, ours, theirs);
  return plan;
}

NameMatch match_names(const Manifest& trainer, const SharedConversions& conversions,
                      const PlannedEngine& engine) {
  const bool is_named = conversions && conversions->adapters.size() == 1 && engine.conversions &&
                        engine.conversions->adapters.contains(*conversions->adapters.begin());
  if (!is_named) return match_names(trainer, engine.tensors);
  const std::string& adapter = *conversions->adapters.begin();
  const std::string suffix = cat(kOfAdapter, adapter, ")");
  std::set<std::string> own;
  for (const TensorInfo& slot : engine.tensors) {
    for (const std::string& name : slot.names) {
      if (name.ends_with(suffix)) own.insert(name.substr(0, name.size() - suffix.size()));
    }
  }
  if (own.empty()) {
    throw Error(Error::kMismatch,
                cat("its adapter '", adapter, "' can be written only while it is the active one"));
  }
  // The slots as the engine would list them with that adapter active.
  Manifest slots = engine.tensors;
  for (TensorInfo& slot : slots) {
    const bool is_replaced = slot.role == Role::kAdapter || own.contains(slot.name());
    if (is_replaced) slot.role = Role::kAdapter;
    for (std::string& name : slot.names) {
      if (name.ends_with(suffix)) {
        name.resize(name.size() - suffix.size());
      } else if (is_replaced) {
        name += cat(kOfAdapter, "not written)");
      }
    }
  }
  return match_names(trainer, slots);
}

Manifest choose_dtypes(const Manifest& trainer, std::span<PlannedEngine* const> engines,
                       std::optional<DType> dtype, const std::set<size_t>& in_fp32) {
  Manifest encoded = trainer;
  for (size_t i = 0; dtype && i < encoded.size(); ++i) {
    if (is_castable(encoded[i].dtype))
      encoded[i].dtype = in_fp32.contains(i) ? DType::kF32 : *dtype;
  }
  std::vector<const PlannedEngine*> chosen_by(trainer.size());
  for (size_t index = 0; index < engines.size(); ++index) {
    const PlannedEngine& engine = *engines[index];
    // An engine whose model is in the requested dtype may still keep some tensors in fp32.
    const bool has_the_dtype =
        dtype &&
        std::ranges::find(engine.tensors, *dtype, &TensorInfo::dtype) != engine.tensors.end();
    const auto choose = [&](size_t tensor, const TensorInfo& slot) {
      TensorInfo& info = encoded[tensor];
      if (info.role == Role::kUnknown) info.role = slot.role;
      const PlannedEngine* earlier = std::exchange(chosen_by[tensor], &engine);
      if (info.dtype == slot.dtype) return;
      const bool is_exempt = info.role == Role::kBuffer || slot.role == Role::kBuffer ||
                             info.role == Role::kAdapter || slot.dtype == dtype ||
                             (slot.dtype == DType::kF32 && has_the_dtype);
      if (earlier != nullptr || (dtype && !is_exempt)) {
        throw EngineMismatch(
            index, {Error::kMismatch,
                    cat("it holds ", slot.name(), " in ", name_of(slot.dtype), ", but ",
                        earlier != nullptr ? earlier->name + " holds it in "
                                           : "the dtype option asks for ",
                        name_of(info.dtype), ". A publisher sends each tensor in one dtype")});
      }
      info.dtype = slot.dtype;
    };
    for (size_t slot = 0; slot < engine.declared.value_or(engine.tensors.size()); ++slot) {
      if (const size_t source = engine.match.sources[slot]; source != NameMatch::kNone)
        choose(source, engine.tensors[slot]);
    }
    for (const auto& [sent, tied] : engine.match.must_equal) choose(tied, encoded[sent]);
  }
  return encoded;
}

}  // namespace weightsync
