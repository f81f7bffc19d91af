#include "sync/protocol/messages.h"

#include "sync/base/base64.h"

namespace weightsync {
namespace {

constexpr size_t kDigestBytes = 16;
constexpr std::string_view kHexDigits = "0123456789abcdef";

// An empty digest becomes zeros.
std::string block_of(const std::vector<std::string>& digests) {
  const auto value_of = [](char digit) { return digit <= '9' ? digit - '0' : digit - 'a' + 10; };
  std::vector<std::byte> block(digests.size() * kDigestBytes);
  for (size_t i = 0; i < digests.size(); ++i) {
    const std::string& hex = digests[i];
    for (size_t j = 0; j < std::min(hex.size() / 2, kDigestBytes); ++j)
      block[i * kDigestBytes + j] =
          static_cast<std::byte>(value_of(hex[2 * j]) * 16 + value_of(hex[2 * j + 1]));
  }
  return to_base64(block);
}

std::vector<std::string> digests_in_block(const std::string& text) {
  const std::vector<std::byte> block = from_base64(text, kDigestBytes);
  std::vector<std::string> digests(block.size() / kDigestBytes, std::string(2 * kDigestBytes, '0'));
  for (size_t i = 0; i < block.size(); ++i) {
    char* pair = &digests[i / kDigestBytes][i % kDigestBytes * 2];
    pair[0] = kHexDigits[static_cast<size_t>(block[i]) / 16];
    pair[1] = kHexDigits[static_cast<size_t>(block[i]) % 16];
  }
  for (std::string& digest : digests) {
    if (digest.find_first_not_of('0') == std::string::npos) digest.clear();
  }
  return digests;
}

}  // namespace

void to_json(Json& json, const SlotsAnswer& answer) {
  json = load_rules_json(answer.rules);
  json.update({{"slots", answer.tensors},
               {"workers", layout_json(answer.layout, answer.tensors)},
               {"config", answer.config},
               {"has_loader", answer.has_loader},
               {"hash", answer.hash},
               {"instance", answer.instance},
               {"clock", answer.clock},
               {"holder", answer.holder},
               {"serves", answer.serves}});
}

void from_json(const Json& json, SlotsAnswer& answer) {
  answer = {.tensors = json.at("slots"),
            .rules = load_rules_in(json),
            .config = json.at("config"),
            .has_loader = json.at("has_loader"),
            .hash = json.at("hash"),
            .instance = json.at("instance"),
            .clock = json.at("clock"),
            .holder = json.at("holder"),
            .serves = json.at("serves")};
  check_names(answer.tensors);
  answer.layout = layout_from(json.at("workers"), answer.tensors);
}

void to_json(Json& json, const StageRequest& request) {
  json = {{"update", request.update},
          {"digests", block_of(request.digests)},
          {"rounds", request.rounds},
          {"delta", request.delta},
          {"adapter", request.adapter}};
}

void from_json(const Json& json, StageRequest& request) {
  json.at("update").get_to(request.update);
  request.digests = digests_in_block(json.at("digests"));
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
