#include "sync/protocol/messages.h"

namespace weightsync {
namespace {

// A JSON object for each tensor would take ten times the memory of the manifest. So tensors that
// differ only in their names share one entry of "kinds".
Json columns_of(const Manifest& tensors) {
  std::map<std::tuple<Shape, DType, Role, bool, bool, size_t>, size_t> known;
  Json columns{{"kinds", Json::array()}, {"kind_of", Json::array()}, {"names", Json::array()}};
  for (const TensorInfo& info : tensors) {
    const auto [kind, is_new] = known.try_emplace(
        {info.shape, info.dtype, info.role, info.is_kept, info.is_optional, info.names.size()},
        known.size());
    if (is_new) columns["kinds"].push_back(info);
    columns["kind_of"].push_back(kind->second);
    for (const std::string& name : info.names) columns["names"].push_back(name);
  }
  return columns;
}

Manifest manifest_in_columns(const Json& columns) {
  const Manifest kinds = columns.at("kinds");
  const Json& names = columns.at("names");
  Manifest tensors;
  tensors.reserve(columns.at("kind_of").size());
  size_t next = 0;
  for (const size_t kind : columns["kind_of"]) {
    if (kind >= kinds.size()) throw Error("a tensor of the engine has no shape");
    for (std::string& name : tensors.emplace_back(kinds[kind]).names) name = names.at(next++);
  }
  return tensors;
}

}  // namespace

void to_json(Json& json, const SlotsAnswer& answer) {
  json = load_rules_json(answer.rules);
  json["slots"] = columns_of(answer.tensors);
  json["workers"] = layout_json(answer.layout, answer.tensors);
  json.update({{"config", answer.config},
               {"has_loader", answer.has_loader},
               {"hash", answer.hash},
               {"instance", answer.instance},
               {"clock", answer.clock},
               {"holder", answer.holder},
               {"serves", answer.serves},
               {"version_id", answer.version_id},
               {"localities", answer.localities}});
}

void from_json(const Json& json, SlotsAnswer& answer) {
  answer = {.tensors = manifest_in_columns(json.at("slots")),
            .rules = load_rules_in(json),
            .config = json.at("config"),
            .has_loader = json.at("has_loader"),
            .hash = json.at("hash"),
            .instance = json.at("instance"),
            .clock = json.at("clock"),
            .holder = json.at("holder"),
            .serves = json.at("serves"),
            .version_id = json.at("version_id"),
            .localities = json.at("localities")};
  check_names(answer.tensors);
  answer.layout = layout_from(json.at("workers"), answer.tensors);
}

void to_json(Json& json, const StageRequest& request) {
  json = {{"update", request.update},
          {"digests", digests_in_base64(request.digests)},
          {"rounds", request.rounds},
          {"delta", request.delta},
          {"adapter", request.adapter}};
}

void from_json(const Json& json, StageRequest& request) {
  json.at("update").get_to(request.update);
  request.digests = digests_from_base64(json.at("digests"));
  json.at("rounds").get_to(request.rounds);
  json.at("delta").get_to(request.delta);
  request.adapter = json.at("adapter");
}

void to_json(Json& json, const RollbackRequest& request) {
  json = {{"rollback", request.rollback},
          {"seconds", request.seconds},
          {"before_stage", request.before_stage}};
  if (!request.version_id.empty()) json["version_id"] = request.version_id;
}

void from_json(const Json& json, RollbackRequest& request) {
  request = {json.value("rollback", ""), json.value("version_id", ""), json.value("seconds", 0.0),
             json.value("before_stage", false)};
  // An operator's script that has lost the id must not roll back to whatever came before.
  if (json.contains("version_id") && request.version_id.empty())
    throw Error("version_id is empty. Give the previous version's id, or leave the field out");
}

}  // namespace weightsync
