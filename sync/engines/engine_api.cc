#include "sync/engines/engine_api.h"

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

}  // namespace

Error error_from_answer(const std::string& path, const HttpAnswer& answer) {
  constexpr size_t kLongest = 2000;
  Json message = json_in(answer);
  for (const char* key : {"error", "detail", "message"}) {
    if (message.contains(key)) message = Json(message[key]);
  }
  std::string text =
      (message.is_string() ? message.get<std::string>() : answer.text).substr(0, kLongest);
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' '; }, ' ');
  return {Error::kEngine,
          cat(path.substr(0, path.find('?')), " answered HTTP ", answer.status, ": ", text)};
}

bool has_passed(Deadline deadline) {
  return seconds_until(deadline) < 0.005;
}

std::string text_at(const Json& json, const char* pointer) {
  const Json::json_pointer at(pointer);
  return json.is_object() && json.contains(at) && json[at].is_string() ? json[at] : "";
}

Json EngineApi::ask(const std::string& path, const Json& body, Deadline deadline) const {
  const HttpAnswer answer = http_request(address, token, path, body, deadline);
  if (answer.status != 200) throw error_from_answer(path, answer);
  return json_in(answer);
}

Json EngineApi::ask_if_there(const std::string& path, const Json& body, Deadline deadline) const {
  const HttpAnswer answer = http_request(address, token, path, body, deadline);
  return answer.status == 200 ? json_in(answer) : Json();
}

std::optional<EngineIdentity> identify(const EngineApi& server, Deadline deadline) {
  const auto get = [&](const char* path) { return server.ask_if_there(path, nullptr, deadline); };
  const std::string release = text_at(get("/version"), "/version");
  const std::string route = "/server_info?config_format=json";
  const HttpAnswer info_answer =
      http_request(server.address, server.token, route, nullptr, deadline);
  Json info = info_answer.status == 200 ? json_in(info_answer) : Json();
  if (info.contains("vllm_config")) {
    const bool has_plugin =
        text_at(info, "/vllm_config/weight_transfer_config/backend") == "weightsync";
    return EngineIdentity{EngineIdentity::kVllm, release, info, has_plugin};
  }
  if (info.is_null()) info = get("/get_server_info");
  if (!text_at(info, "/model_path").empty() && info.contains("tp_size")) {
    return EngineIdentity{EngineIdentity::kSglang, text_at(info, "/version"), info,
                          info.contains("has_weightsync")};
  }
  // Without an API key, vLLM still answers /version, whereas SGLang answers only /ready.
  const auto tells_readiness = [&] {
    const int status = http_request(server.address, {}, "/ready", nullptr, deadline).status;
    return status == 200 || status == 503;
  };
  if (release.empty() && info_answer.status == 401 &&
      text_at(json_in(info_answer), "/error") == "Unauthorized" && tells_readiness()) {
    throw Error(
        Error::kEngine,
        "SGLang describes itself only with its --api-key. Give that key as token= or in "
        "WEIGHTSYNC_TOKEN, and its --admin-api-key in WEIGHTSYNC_ADMIN_KEY if that differs");
  }
  if (release.empty()) return std::nullopt;
  // If vLLM requires an API key that we lack, only its metrics identify it.
  const auto has_vllm_metrics = [&] {
    const HttpAnswer metrics = http_request(server.address, {}, "/metrics", nullptr, deadline);
    return metrics.text.find("\nvllm:") != std::string::npos;
  };
  if (text_at(get("/v1/models"), "/data/0/owned_by") != "vllm" && !has_vllm_metrics())
    return std::nullopt;
  if (info_answer.status == 500) {
    throw Error(Error::kEngine,
                cat("it is vLLM, and its ", error_from_answer(route, info_answer).what(),
                    ". That route needs pip or uv in vLLM's environment"));
  }
  throw Error(Error::kEngine,
              "it is vLLM, without the routes that change its weights. Install weightsync beside "
              "it, and start it as: VLLM_PLUGINS=weightsync vllm serve MODEL "
              "--weight-transfer-config '{\"backend\": \"weightsync\"}'. A vLLM without weightsync "
              "needs VLLM_SERVER_DEV_MODE=1");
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

}  // namespace weightsync
