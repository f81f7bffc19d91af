#include "sync/model/model_config.h"

#include <set>

#include "kernels/digest.h"
#include "sync/model/config_settings.h"

namespace weightsync {

struct ModelConfig {
  Json json;
  std::string hash;
};

namespace {

constexpr const char* kTextConfig = "text_config";

Json object_at(const Json& json, const std::string& key) {
  return json.contains(key) && json[key].is_object() ? json[key] : Json::object();
}

bool has_settings(const Json& config) {
  return std::ranges::any_of(config.items(),
                             [](const auto& item) { return !item.key().starts_with('_'); });
}

bool lists(const Json& config, const char* list, const std::string& name) {
  const auto names = config.find(list);
  return names != config.end() && std::find(names->begin(), names->end(), name) != names->end();
}

std::string model_type_of(const Json& config) {
  const Json type = config.value("model_type", Json());
  return type.is_string() ? type.get<std::string>() : "";
}

// Overwrites `config` with `more`. Objects that both have are merged recursively.
void merge_into(Json& config, const Json& more) {
  for (const auto& [name, value] : more.items()) {
    Json& own = config[name];
    if (own.is_object() && value.is_object()) {
      merge_into(own, value);
    } else {
      own = value;
    }
  }
}

// Some releases nest the language model's settings, and others do not.
void lift_text_config(Json& config) {
  Json text = object_at(config, kTextConfig);
  text.erase("model_type");
  config.erase(kTextConfig);
  merge_into(config, text);
}

void apply_aliases(Json& config, const Json& aliases) {
  for (const auto& [alias, name] : aliases.items()) {
    if (!name.is_string() || name == alias || !config.contains(alias)) continue;
    config.emplace(name.get<std::string>(), Json(config[alias]));
    config.erase(alias);
  }
}

// Returns whether `config` has a setting that the other side does not know. Such a setting may be
// an old spelling of one that `config` seems to omit. A setting does not count if the config's own
// class is known not to declare it.
bool has_unknown_setting(const Json& config, const Json& own_defaults, const Json& other) {
  return std::ranges::any_of(config.items(), [&](const auto& item) {
    return !item.value().is_null() && !other.contains(item.key()) &&
           (own_defaults.empty() || own_defaults.contains(item.key())) &&
           !is_inert(item.key(), model_type_of(config));
  });
}

void apply_defaults(Json& config, Json defaults) {
  Json rope = object_at(defaults, kRope);
  // Defaults for single layer types are dropped, because a file may mean its one set of RoPE
  // parameters for all layer types.
  for (auto at = rope.begin(); at != rope.end();)
    at = at->is_object() ? rope.erase(at) : std::next(at);
  defaults.erase(kRope);
  for (const auto& [name, value] : defaults.items()) config.emplace(name, value);
  if (rope.empty()) return;
  rope.emplace("partial_rotary_factor", 1);
  Json& own = *config.emplace(kRope, rope).first;
  if (!own.contains("rope_type")) return;
  for (const char* name : {"rope_theta", "partial_rotary_factor"}) {
    if (rope.contains(name)) own.emplace(name, rope[name]);
  }
}

// Removes each default that `filled` has gained over `given`, if the other side has another value.
void drop_conflicting_defaults(Json& filled, const Json& given, const Json& other) {
  for (auto at = filled.begin(); at != filled.end();) {
    const bool is_given = given.contains(at.key());
    if (is_given && at.key() == kRope && at->is_object())
      drop_conflicting_defaults(*at, given[kRope], object_at(other, kRope));
    at = is_given || other.value(at.key(), Json()) == *at ? std::next(at) : filled.erase(at);
  }
}

// Makes one nesting level of two configs comparable:
// 1. Flatten text_config if only one side nests it.
// 2. Normalise aliases and spellings, and drop nulls that stand for a derived value.
// 3. Fill in omitted settings from the side's own defaults, or else from the other side's.
// 4. Drop the defaults that may be wrong, and reset the settings that are switched off.
void align_configs(std::array<Json, 2>& pair) {
  if (pair[0].value(kTextConfig, Json()).is_object() !=
      pair[1].value(kTextConfig, Json()).is_object()) {
    std::ranges::for_each(pair, lift_text_config);
  }
  std::array<Json, 2> defaults;
  for (const int side : {0, 1}) {
    defaults[side] = object_at(pair[side], "_defaults");
    for (Json* each : {&pair[side], &defaults[side]}) {
      for (const Json& config : pair) apply_aliases(*each, object_at(config, "_aliases"));
      normalise_spelling(*each);
    }
    for (auto at = pair[side].begin(); at != pair[side].end();) {
      const bool is_derived = lists(pair[1 - side], "_derived", at.key()) ||
                              at.key() == "num_key_value_heads" || at.key() == "layer_types";
      at = at->is_null() && is_derived ? pair[side].erase(at) : std::next(at);
    }
  }
  std::array<Json, 2> filled = pair;
  for (const int side : {0, 1}) {
    Json known = defaults[1 - side];
    known.update(defaults[side]);
    apply_defaults(filled[side], known);
  }
  std::array<Json, 2> aligned = filled;
  for (const int side : {0, 1}) {
    // A default that may not be the true value must never cause a difference.
    if (has_unknown_setting(pair[side], defaults[side], filled[1 - side]))
      drop_conflicting_defaults(aligned[side], pair[side], filled[1 - side]);
    reset_unused(aligned[side]);
  }
  pair = std::move(aligned);
}

std::string shown(const Json& value) {
  constexpr size_t kLongest = 200;
  const std::string text = value.is_null() ? "not set" : value.dump(-1, ' ', true);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

std::string join_first_few(const std::vector<std::string>& items, const char* separator) {
  constexpr size_t kShown = 5;
  std::string text;
  for (size_t i = 0; i < std::min(kShown, items.size()); ++i)
    text += cat(i == 0 ? "" : separator, items[i]);
  return items.size() > kShown ? cat(text, separator, "and ", items.size() - kShown, " more")
                               : text;
}

// Walks two configs. It collects the settings that differ, and those that only one side states.
class ConfigComparer {
 public:
  ConfigComparer(const NamedConfig& first, const NamedConfig& second)
      : holders_{first.holder, second.holder},
        holds_modules_(second.config && second.config->json.contains("_state")) {
    for (const SharedConfig& config : {first.config, second.config}) {
      const std::string classes =
          config ? dump_json(config->json.value("architectures", Json())) : "";
      pools_by_padding_ |= classes.find("ForSequenceClassification") != std::string::npos;
      for (const Json& name : config ? config->json.value("_ignored", Json()) : Json()) {
        if (name.is_string()) ignored_.push_back(cat(".", name.get<std::string>(), "."));
      }
    }
  }

  void compare_level(std::array<Json, 2> pair, const std::string& prefix) {
    align_configs(pair);
    const std::string model_type = model_type_of(pair[0]);
    for (const std::string& name : keys_of(pair)) {
      model_type_ = model_type;
      if ((is_inert(name, model_type) && !(name == "pad_token_id" && pools_by_padding_)) ||
          (name == "model_type" && is_same_model_type(pair, prefix)))
        continue;
      const std::array<Json, 2> values = values_of(pair, name);
      if (!pair[0].contains(name) || !pair[1].contains(name)) {
        if (values[0] != values[1]) note_one_sided(prefix + name);
      } else if (!values[0].is_object() || !values[1].is_object()) {
        compare_values(values, prefix + name);
      } else if (name == kRope) {
        compare_rope(values, cat(prefix, name, "."));
      } else {
        compare_level(values, cat(prefix, name, "."));
      }
    }
  }

  /// Compares the two `_state` objects. A buffer's key ends in its shape. A buffer of another shape
  /// was built for another sequence length, so it is not compared.
  void compare_state(const std::array<Json, 2>& pair) {
    const auto without_shape = [](const std::string& name) {
      return name.substr(0, name.find(' '));
    };
    const auto text = [](const Json& each) {
      return each.is_string() ? each.get<std::string>() : shown(each);
    };
    std::set<std::string> held;
    for (const auto& item : pair[1].items()) held.insert(without_shape(item.key()));
    for (const auto& [name, value] : pair[0].items()) {
      const Json other = pair[1].value(name, Json());
      if (value == other || is_ignored(without_shape(name))) continue;
      if (other.is_null() && (!holds_modules_ || held.contains(without_shape(name)))) {
        note_one_sided(name);
      } else {
        add_difference(name, text(value), text(other));
      }
    }
  }

  std::vector<std::string> differences;
  std::vector<std::string> one_sided;

 private:
  static std::set<std::string> keys_of(const std::array<Json, 2>& pair) {
    std::set<std::string> keys;
    for (const Json& each : pair) {
      for (const auto& item : each.items()) keys.insert(item.key());
    }
    return keys;
  }
  static std::array<Json, 2> values_of(const std::array<Json, 2>& pair, const std::string& name) {
    return {pair[0].value(name, Json()), pair[1].value(name, Json())};
  }

  // Releases name the model types of other parts, such as vision towers, in different ways, so only
  // the language model's type counts. One class may also serve several types.
  static bool is_same_model_type(const std::array<Json, 2>& pair, const std::string& prefix) {
    const std::array<Json, 2> classes = values_of(pair, "architectures");
    return (!prefix.empty() && !prefix.ends_with("text_config.")) ||
           (classes[0].is_array() && classes[0] == classes[1]) ||
           architecture_of(model_type_of(pair[0])) == architecture_of(model_type_of(pair[1]));
  }

  bool is_ignored(const std::string& path) const {
    // transformers 4 has all of RoPE's parameters but the base in rope_scaling.
    const bool is_of_scaling =
        path.find(kRope) != std::string::npos && !path.ends_with("rope_theta");
    const std::string dotted = cat(".", path, is_of_scaling ? ".rope_scaling." : ".");
    return std::ranges::any_of(
        ignored_, [&](const std::string& name) { return dotted.find(name) != std::string::npos; });
  }
  void note_one_sided(const std::string& path) {
    if (!is_ignored(path)) one_sided.push_back(path);
  }
  void add_difference(const std::string& path, const std::string& first,
                      const std::string& second) {
    differences.push_back(
        cat(path, " is ", first, " in ", holders_[0], " but ", second, " in ", holders_[1]));
  }
  void compare_values(const std::array<Json, 2>& values, const std::string& path) {
    if (values[0] == values[1] || is_ignored(path)) return;
    const std::string name = path.substr(path.rfind('.') + 1);
    if (!holds_modules_ || !is_unread_by_transformers(name, model_type_))
      add_difference(name == "max_position_embeddings" ? name : path, shown(values[0]),
                     shown(values[1]));
  }

  // A RoPE scaling parameter that one side lacks is a difference, because it has no default.
  void compare_rope(const std::array<Json, 2>& pair, const std::string& prefix) {
    const bool have_types = pair[0].contains("rope_type") && pair[1].contains("rope_type");
    const std::array<Json, 2> types = values_of(pair, "rope_type");
    if (have_types) compare_values(types, prefix + "rope_type");
    for (const std::string& name : keys_of(pair)) {
      const std::array<Json, 2> values = values_of(pair, name);
      const bool is_nested = values[0].is_object() || values[1].is_object();
      const bool is_of_scaling =
          !is_nested && name != "rope_theta" && name != "partial_rotary_factor";
      if (name == "rope_type" || values[0] == values[1]) continue;
      if (values[0].is_object() && values[1].is_object()) {
        compare_rope(values, cat(prefix, name, "."));
      } else if (is_of_scaling ? have_types : !values[0].is_null() && !values[1].is_null()) {
        compare_values(values, prefix + name);
      } else {
        note_one_sided(prefix + name);
      }
    }
  }

  std::array<std::string, 2> holders_;
  bool pools_by_padding_ = false;  // a classifier reads the last token that is not padding
  bool holds_modules_;      // the second side holds modules, so it runs transformers' own code
  std::string model_type_;  // of the level that is being compared
  std::vector<std::string> ignored_;  // each as ".NAME."
};

}  // namespace

SharedConfig config_from(const Json& json) {
  if (!json.is_object()) return nullptr;
  return std::make_shared<const ModelConfig>(
      ModelConfig{json, Hasher().add(dump_json(json)).hex()});
}

SharedConfig ignoring(const SharedConfig& config, const std::vector<std::string>& names) {
  if (!config || names.empty()) return config;
  Json json = config->json;
  json["_ignored"] = names;
  return config_from(json);
}

SharedConfig merged_config(const std::vector<Json>& configs) {
  Json all = Json::object();
  std::for_each(configs.rbegin(), configs.rend(), [&](const Json& config) {
    if (config.is_object()) merge_into(all, config);
  });
  return config_from(all);
}

Json config_json(const SharedConfig& config) {
  return config ? config->json : Json();
}

std::string config_hash(const SharedConfig& config) {
  return config ? config->hash : "";
}

ConfigComparison compare_configs(const NamedConfig& first, const NamedConfig& second) {
  const auto json_of = [](const NamedConfig& side) {
    return side.config ? side.config->json : Json::object();
  };
  const std::array<Json, 2> pair{json_of(first), json_of(second)};
  ConfigComparer comparer(first, second);
  std::vector<std::string> notes;
  if (has_settings(pair[0]) && has_settings(pair[1])) {
    comparer.compare_level(pair, "");
  } else if (has_settings(pair[0]) || has_settings(pair[1])) {
    notes.push_back(cat("The configs were not compared, as that of ",
                        has_settings(pair[0]) ? second.holder : first.holder, " cannot be read."));
  } else if (!pair[0].contains("_state") || !pair[1].contains("_state")) {
    notes.emplace_back("The configs were not compared, as neither can be read.");
  }
  comparer.compare_state({object_at(pair[0], "_state"), object_at(pair[1], "_state")});
  if (!comparer.one_sided.empty()) {
    notes.push_back(cat("These were not compared, as only one side states them: ",
                        join_first_few(comparer.one_sided, ", "), "."));
  }
  return {std::move(comparer.differences), join_first_few(notes, " ")};
}

void require_same_config(const SharedConfig& trainer, const SharedConfig& engine) {
  if (!trainer) return;
  if (trainer->json.contains("_has_sources") && !(engine && engine->json.contains("_state"))) {
    throw Error(Error::kMismatch,
                "only a Receiver around a module that is built as the trainer's is can take them");
  }
  const std::vector<std::string> differences =
      compare_configs({trainer, "the trainer"}, {engine, "the engine"}).differences;
  if (differences.empty()) return;
  throw Error(
      Error::kMismatch,
      cat(join_first_few(differences, "; "),
          ". The engine might not compute what the trainer does. Build both from one config, or "
          "list what may differ in ignore_config (for a command, --ignore-config)"));
}

std::string not_compared(const SharedConfig& trainer, const SharedConfig& engine) {
  return compare_configs({trainer, "the trainer"}, {engine, "the engine"}).not_compared;
}

}  // namespace weightsync
