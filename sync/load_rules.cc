#include "sync/load_rules.h"

#include <regex>

#include "sync/json.h"

namespace weightsync {
namespace {

bool matches_any(const std::string& name, const std::vector<std::string>& patterns) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    try {
      return std::regex_search(name, std::regex(pattern));
    } catch (const std::regex_error&) {
      return false;  // syntax that only Python has: the tensor is then refused, not dropped
    }
  });
}

}  // namespace

Json load_rules_json(const LoadRules& rules) {
  Json renames = Json::array();
  for (const auto& [scope, pattern, replacement] : rules.renames)
    renames.push_back(Json::array({scope, pattern, replacement}));
  return {{"prefix", rules.prefix},
          {"ignored", rules.ignored},
          {"conversions", conversions_json(rules.conversions)},
          {"renames", std::move(renames)}};
}

LoadRules load_rules_in(const Json& slots) {
  LoadRules rules{slots.at("prefix"), slots.at("ignored").get<std::vector<std::string>>(),
                  conversions_from(slots.at("conversions"))};
  for (const Json& row : slots.value("renames", Json::array()))
    rules.renames.push_back({row.at(0), row.at(1), row.at(2)});
  return rules;
}

std::vector<size_t> apply_load_rules(Manifest& checkpoint, const Manifest& engine,
                                     const LoadRules& rules) {
  const auto slots = positions_of(engine);
  const auto is_known = [&](const std::string& name) {
    const SharedConversions& in_memory = rules.conversions;
    return slots.contains(name) || (in_memory && (in_memory->renamed.contains(name) ||
                                                  in_memory->rearranged.contains(name)));
  };
  const std::string prefix = rules.prefix + ".";
  std::vector<size_t> kept;
  for (size_t i = 0; i < checkpoint.size(); ++i) {
    bool placed = false;
    for (std::string& name : checkpoint[i].names) {
      const std::string stripped = name.starts_with(prefix) ? name.substr(prefix.size()) : name;
      for (const std::string& candidate : {name, prefix + name, stripped}) {
        if (!is_known(candidate)) continue;
        name = candidate;
        placed = true;
        break;
      }
    }
    if (placed || !matches_any(checkpoint[i].name(), rules.ignored)) kept.push_back(i);
  }
  return kept;
}

}  // namespace weightsync
