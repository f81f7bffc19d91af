#include "sync/model/load_rules.h"

#include <regex>

#include "sync/base/json.h"

namespace weightsync {
namespace {

// A pattern that uses Python-only syntax matches nothing. The tensor that it should match is then
// reported as missing or unexpected.
std::optional<std::regex> compile_python_pattern(const std::string& pattern) {
  try {
    return std::regex(pattern);
  } catch (const std::regex_error&) {
    return std::nullopt;
  }
}

// Finds the name by which an engine knows a checkpoint's tensor, either in memory or as stored.
class NameResolver {
 public:
  NameResolver(const Manifest& engine, const LoadRules& rules)
      : rules_(rules), prefix_(rules.prefix + "."), slots_(positions_of(engine)) {
    if (rules.conversions) conversions_ = *rules.conversions;
    for (const auto& [name, stored] : conversions_.renamed) converted_.insert(stored);
    for (const auto& [name, rearranged] : conversions_.rearranged) {
      for (const Move& move : rearranged.moves) converted_.insert(move.name);
    }
    for (const auto& rename : rules.renames)
      renames_.push_back(compile_python_pattern(rename.pattern));
    for (const std::string& pattern : rules.ignored)
      ignored_.push_back(compile_python_pattern(pattern));
  }

  bool is_slot(const std::string& name) const { return slots_.contains(name); }
  bool is_converted(const std::string& name) const {
    return conversions_.renamed.contains(name) || conversions_.rearranged.contains(name);
  }
  bool is_only_stored(const std::string& name) const {
    return converted_.contains(name) && !is_converted(name);
  }
  bool is_ignored(const std::string& name) const {
    return std::ranges::any_of(ignored_, [&](const auto& pattern) {
      return pattern && std::regex_search(name, *pattern);
    });
  }
  std::string stored_name(const std::string& name) const {
    const auto found = conversions_.renamed.find(name);
    return found == conversions_.renamed.end() ? name : found->second;
  }

  std::optional<std::string> resolve(std::string name) const {
    std::optional<std::string> found = with_or_without_prefix(name);
    if (found) return found;
    // An MoE expert's tensor has a known name after only some of the renames, and any other tensor
    // after all of them. So the last known name wins.
    for (size_t i = 0; i < renames_.size(); ++i) {
      name = renamed(name, i);
      if (auto known = with_or_without_prefix(name)) found = std::move(known);
    }
    return found;
  }

 private:
  std::optional<std::string> with_or_without_prefix(const std::string& name) const {
    const std::string stripped = name.starts_with(prefix_) ? name.substr(prefix_.size()) : name;
    for (const std::string& candidate : {name, prefix_ + name, stripped}) {
      if (is_slot(candidate) || is_converted(candidate)) return candidate;
    }
    return std::nullopt;
  }

  std::string renamed(const std::string& name, size_t index) const {
    const LoadRules::Rename& rename = rules_.renames[index];
    const std::optional<std::regex>& pattern = renames_[index];
    if (!pattern || !name.starts_with(rename.scope)) return name;
    return rename.scope + std::regex_replace(name.substr(rename.scope.size()), *pattern,
                                             rename.replacement,
                                             std::regex_constants::format_first_only);
  }

  const LoadRules& rules_;
  std::string prefix_;
  std::map<std::string, size_t> slots_;
  Conversions conversions_;
  std::set<std::string> converted_;  // the stored names that the conversions lead to
  std::vector<std::optional<std::regex>> renames_;
  std::vector<std::optional<std::regex>> ignored_;
};

bool ties_embeddings(const Json& config) {
  if (!config.is_object()) return false;
  if (config.contains("tie_word_embeddings")) return config["tie_word_embeddings"] == true;
  return config.contains("text_config") && ties_embeddings(config["text_config"]);
}

// If the checkpoint has a tensor with one of `names`, adds the missing names to that tensor.
void add_tied_names(Manifest& checkpoint, const std::vector<std::string>& names) {
  const auto positions = positions_of(checkpoint);
  const auto is_there = [&](const std::string& name) { return positions.contains(name); };
  const auto stored = std::ranges::find_if(names, is_there);
  if (stored == names.end()) return;
  for (const std::string& name : names) {
    if (!is_there(name)) checkpoint[positions.at(*stored)].names.push_back(name);
  }
}

}  // namespace

Json load_rules_json(const LoadRules& rules) {
  Json renames = Json::array();
  for (const auto& [scope, pattern, replacement] : rules.renames)
    renames.push_back(Json::array({scope, pattern, replacement}));
  return {{"prefix", rules.prefix},
          {"ignored", rules.ignored},
          {"conversions", conversions_json(rules.conversions)},
          {"renames", std::move(renames)},
          {"embeddings", rules.embeddings},
          {"skips_unexpected", rules.skips_unexpected}};
}

LoadRules load_rules_in(const Json& slots) {
  LoadRules rules{.prefix = slots.at("prefix"),
                  .ignored = slots.at("ignored").get<std::vector<std::string>>(),
                  .conversions = conversions_from(slots.value("conversions", Json())),
                  .embeddings = slots.value("embeddings", std::vector<std::string>()),
                  .skips_unexpected = slots.value("skips_unexpected", false)};
  for (const Json& row : slots.value("renames", Json::array()))
    rules.renames.push_back({row.at(0), row.at(1), row.at(2)});
  return rules;
}

LoadSelection apply_load_rules(Manifest& checkpoint, const Json& config, const Manifest& engine,
                               const LoadRules& rules) {
  const NameResolver resolver(engine, rules);
  // Nothing is skipped in a quantised checkpoint, because its extra tensors change what the weights
  // mean.
  const bool skips = rules.skips_unexpected &&
                     (config.contains("model_type") || config.contains("_class_name")) &&
                     config.value("quantization_config", Json()).is_null();
  const auto slots = positions_of(engine);
  LoadSelection selection;
  bool has_stored_name = false;
  bool fits_slots = true;
  for (size_t i = 0; i < checkpoint.size(); ++i) {
    bool is_placed = false;
    for (std::string& name : checkpoint[i].names) {
      const std::optional<std::string> known = resolver.resolve(name);
      if (!known) continue;
      name = *known;
      is_placed = true;
      has_stored_name = has_stored_name || resolver.is_only_stored(name);
      const bool fits = slots.contains(name) && engine[slots.at(name)].shape == checkpoint[i].shape;
      fits_slots = fits_slots && (fits || !resolver.is_converted(name));
    }
    if (!is_placed && resolver.is_ignored(checkpoint[i].name())) continue;
    if (is_placed || !skips) {
      selection.kept.push_back(i);
    } else {
      selection.unexpected.push_back(checkpoint[i].name());
    }
  }
  selection.is_in_stored_form = has_stored_name || fits_slots;
  std::vector<std::string> embeddings = rules.embeddings;
  if (selection.is_in_stored_form) {
    for (std::string& name : embeddings) name = resolver.stored_name(name);
    // The renames produce in-memory names, so map those to stored names.
    for (const size_t i : selection.kept) {
      for (std::string& name : checkpoint[i].names) {
        if (!resolver.is_slot(name)) name = resolver.stored_name(name);
      }
    }
  }
  if (ties_embeddings(config)) add_tied_names(checkpoint, embeddings);
  return selection;
}

}  // namespace weightsync
