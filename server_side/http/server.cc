#include "server_side/http/server.h"

#include <strings.h>

#include "server_side/http/metrics.h"
#include "server_side/http/service.h"
#include "sync/net/http_client.h"
#include "sync/net/message_limit.h"

namespace weightsync::server_side {
namespace {

constexpr size_t kLargestOtherBody = 8 << 20;
// Limits on the memory of a parsed control call. A call has up to one JSON object for each tensor.
constexpr size_t kParsedBytesForAnyCall = 16 << 20;
constexpr size_t kParsedBytesForATensor = 1536;
constexpr size_t kObjectsForAnyCall = 1 << 16;

Reply json_reply(Json body) {
  body["protocol"] = kProtocolVersion;
  return {200, dump_json(body)};
}

Json control_body(const Service& service, HttpRequest& request) {
  // A web page cannot send this content type to another origin without a CORS preflight.
  constexpr std::string_view kJson = "application/json";
  const std::string type = request.header("Content-Type").value_or("");
  const size_t tensors = service.most_tensors();
  const size_t most_bytes = kParsedBytesForAnyCall + tensors * kParsedBytesForATensor;
  const std::string text = request.read_body(std::min(most_bytes, kLargestControlMessage));
  if (strncasecmp(type.c_str(), kJson.data(), kJson.size()) != 0)
    throw HttpError(415, "the content type must be application/json");
  if (const auto digest = request.header(kDigestHeader); digest && *digest != digest_of_body(text))
    throw HttpError(400, "the request was damaged on the way");
  const JsonSize size = measure_json(text);
  if (size.bytes_parsed > most_bytes || size.objects > kObjectsForAnyCall + tensors) {
    throw HttpError(413, cat("the request holds more JSON than any call about ", tensors,
                             " tensors does. Was it meant for this engine?"));
  }
  request.hold_more(size.bytes_parsed);
  try {
    Json body = parse_json(text, "the request");
    if (!body.is_object()) throw Error("the request must be a JSON object");
    return body;
  } catch (const Error& error) {
    throw HttpError(400, error.what());
  }
}

Reply control(Service& service, const std::string& call, HttpRequest& request) {
  const Json body = request.method() == "POST" ? control_body(service, request) : Json();
  try {
    return json_reply(service.control(call, body));
  } catch (const Error& error) {
    return failure(409, error);
  }
}

void require_admitted(const ListenPolicy& listen_policy, HttpRequest& request) {
  const std::optional<std::string> given = request.header("Authorization");
  if (listen_policy.token() && !listen_policy.token().is_in(given.value_or(""))) {
    throw HttpError(401, cat(given ? "the token is not the engine's" : "the engine needs a token",
                             ". Give its token as token=, --token or WEIGHTSYNC_TOKEN"));
  }
  const std::string why = listen_policy.why_user_is_barred(request.connection().descriptor());
  if (!why.empty()) throw HttpError(403, why);
  request.admit();
}

// Browsers send an Origin header, and no other caller does.
void refuse_web_pages(const ListenPolicy& listen_policy, const HttpRequest& request) {
  if (listen_policy.token()) return;
  if (request.header("Origin"))
    throw HttpError(403, "web pages may not call an engine that has no token");
  if (listen_policy.admits_host(request.header("Host").value_or(""))) return;
  throw HttpError(403,
                  "with no token, the engine answers only to an address, to localhost and to its "
                  "host's name. Set WEIGHTSYNC_TOKEN on both sides");
}

Reply not_found(const HttpRequest& request) {
  return failure(404, Error(cat("there is no route ", request.method(), " ", request.path())));
}

Reply extra_route(const ExtraRoutes& extra, HttpRequest& request) {
  if (!extra) return not_found(request);
  const std::string body = request.read_body(kLargestOtherBody);
  if (!request.connection().begin_long_request())
    throw HttpError(503,
                    "the engine has as many requests in progress as it takes. Try again later");
  std::optional<Reply> reply = extra(request.method(), request.path(), body);
  return reply ? std::move(*reply) : not_found(request);
}

// Returns the name of the call, if the path is under the control routes.
std::optional<std::string> call_at(const std::string& path) {
  if (path == kWeightsRoute) return "";
  if (!path.starts_with(cat(kWeightsRoute, "/"))) return std::nullopt;
  return path.substr(kWeightsRoute.size() + 1);
}

// Returns the HTTP method of a route, or an empty string if the route is not weightsync's.
std::string method_for(const Service& service, const std::string& path) {
  if (path == "/health" || path == "/ready" || path == "/metrics" || path == kWeightsRoute)
    return "GET";
  const std::optional<std::string> call = call_at(path);
  if (!call) return "";
  return service.has_call(*call, true) ? "POST" : service.has_call(*call, false) ? "GET" : "";
}

Reply route(Service& service, const ListenPolicy& listen_policy, const ExtraRoutes& extra,
            HttpRequest& request) {
  std::string path = request.path();
  if (path.ends_with('/')) path.pop_back();
  const std::string method = request.method() == "HEAD" ? "GET" : request.method();
  const std::string expected = method_for(service, path);
  if (expected.empty() ? method != "GET" && method != "POST" : method != expected) {
    const std::string methods = expected.empty() ? "GET, POST" : expected;
    Reply reply = failure(405, Error("the method must be " + methods));
    reply.allowed_methods = methods;
    return reply;
  }
  if (path == "/health") return json_reply({{"alive", true}});
  if (path == "/ready") {
    const std::string fault = service.why_not_ready();
    return fault.empty() ? json_reply({{"ready", true}})
                         : failure(503, Error(Error::kEngine, fault));
  }
  refuse_web_pages(listen_policy, request);
  if (path == "/metrics" && service.has_call("", false))
    return {200, metrics_of(service.control("", nullptr)), nullptr, "text/plain; version=0.0.4"};
  if (const std::optional<std::string> call = call_at(path)) {
    require_admitted(listen_policy, request);
    if (service.has_call(*call, method == "POST")) return control(service, *call, request);
  }
  return extra_route(extra, request);
}

}  // namespace

HttpServer::HttpServer(Service& service, const ListenPolicy& listen_policy, ExtraRoutes extra)
    : address_(listen_policy.address()) {
  Fd listening = listen_tcp(listen_policy.numeric_host(), address_.port);
  if (!listening) throw system_failure("cannot listen on ", address_.url());
  address_.port = port_of(listening);
  connections_ = std::make_unique<Connections>(
      std::move(listening), listen_policy.certificate(),
      http_exchange([&service, listen_policy, extra = std::move(extra)](HttpRequest& request) {
        return route(service, listen_policy, extra, request);
      }));
}

}  // namespace weightsync::server_side
