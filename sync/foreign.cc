#include "sync/foreign.h"

#include <charconv>

namespace weightsync {
namespace {

Json json_in(const HttpAnswer& answer) {
  try {
    return parse_json(answer.text, "the answer");
  } catch (const Error&) {
    return nullptr;
  }
}

Error complaint(const std::string& path, const HttpAnswer& answer) {
  constexpr size_t kLongest = 2000;
  Json said = json_in(answer);
  for (const char* key : {"error", "detail", "message"}) {
    if (said.contains(key)) said = Json(said[key]);
  }
  std::string text = (said.is_string() ? said.get<std::string>() : answer.text).substr(0, kLongest);
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, ' ');
  return {Error::kEngine,
          cat(path.substr(0, path.find('?')), " answered HTTP ", answer.status, ": ", text)};
}

}  // namespace

std::string text_at(const Json& json, const char* pointer) {
  const Json::json_pointer at(pointer);
  return json.is_object() && json.contains(at) && json[at].is_string() ? json[at] : "";
}

Json ForeignServer::ask(const std::string& path, const Json& body, Deadline deadline) const {
  const HttpAnswer answer = http_request(address, token, path, body, deadline);
  if (answer.status != 200) throw complaint(path, answer);
  return json_in(answer);
}

Json ForeignServer::ask_if_there(const std::string& path, const Json& body,
                                 Deadline deadline) const {
  const HttpAnswer answer = http_request(address, token, path, body, deadline);
  return answer.status == 200 ? json_in(answer) : Json();
}

std::optional<Identity> identify(const ForeignServer& server, Deadline deadline) {
  const auto get = [&](const char* path) { return server.ask_if_there(path, nullptr, deadline); };
  const std::string release = text_at(get("/version"), "/version");
  const std::string route = "/server_info?config_format=json";
  const HttpAnswer described = http_request(server.address, server.token, route, nullptr, deadline);
  Json info = described.status == 200 ? json_in(described) : Json();
  if (info.contains("vllm_config")) {
    const bool has_plugin =
        text_at(info, "/vllm_config/weight_transfer_config/backend") == "weightsync";
    return Identity{has_plugin ? Identity::kVllmWithPlugin : Identity::kVllm, release, info};
  }
  if (info.is_null()) info = get("/get_server_info");
  if (!text_at(info, "/model_path").empty() && info.contains("tp_size"))
    return Identity{Identity::kSglang, text_at(info, "/version"), info};
  if (release.empty()) return std::nullopt;
  // With an API key that we lack, only its metrics tell.
  const auto has_vllm_metrics = [&] {
    const HttpAnswer metrics = http_request(server.address, {}, "/metrics", nullptr, deadline);
    return metrics.text.find("\nvllm:") != std::string::npos;
  };
  if (text_at(get("/v1/models"), "/data/0/owned_by") != "vllm" && !has_vllm_metrics())
    return std::nullopt;
  if (described.status == 500) {
    throw Error(Error::kEngine, cat("it is vLLM, and its ", complaint(route, described).what(),
                                    ". That route needs pip or uv in vLLM's environment"));
  }
  throw Error(Error::kEngine,
              "it is vLLM, without the routes that change its weights. Install weightsync beside "
              "it, and start it as: VLLM_SERVER_DEV_MODE=1 vllm serve MODEL "
              "--weight-transfer-config '{\"backend\": \"weightsync\"}'");
}

std::optional<int> minor_release(const std::string& release) {
  const std::string number = release.substr(0, std::min(release.find('+'), release.find(".post")));
  int minor = 0;
  if (!number.starts_with("0.") || number.find_first_not_of("0123456789.") != std::string::npos ||
      std::from_chars(number.data() + 2, number.data() + number.size(), minor).ec != std::errc()) {
    return std::nullopt;
  }
  return minor;
}

// /pause would turn new requests away while the others end. A sleep of level 0 queues them. The
// cache of processed images stays: it owes nothing to the weights, and queued requests refer to it.
void pause_vllm(const ForeignServer& server, InFlight in_flight, Deadline deadline) {
  if (in_flight != InFlight::kKeep) {
    server.ask(cat("/sleep?level=0&mode=", in_flight == InFlight::kAbort ? "abort" : "wait"),
               Json::object(), deadline);
  }
  server.ask("/pause?mode=keep&clear_cache=true", Json::object(), deadline);
}

}  // namespace weightsync
