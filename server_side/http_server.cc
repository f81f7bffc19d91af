#include "server_side/http_server.h"

#include <httplib.h>

#include <future>

#include "server_side/connections.h"
#include "server_side/metrics.h"
#include "server_side/service.h"
#include "sync/http.h"

namespace weightsync::server_side {
namespace {

constexpr int kBacklog = 1024;
constexpr size_t kLargestOtherBody = 8 << 20;
constexpr std::chrono::seconds kLongestSilence(5);
constexpr double kLongestBody = 120;  // seconds

class ThreadPerConnection final : public httplib::TaskQueue {
 public:
  // void in older releases of cpp-httplib, bool in newer ones.
  using Queued = decltype(std::declval<httplib::TaskQueue>().enqueue(nullptr));

  explicit ThreadPerConnection(Connections& connections) : connections_(connections) {}

  Queued enqueue(std::function<void()> task) override {
    connections_.serve(task);
    return Queued(true);
  }
  void on_idle() override { connections_.sweep(); }
  void shutdown() override { connections_.close(); }

 private:
  Connections& connections_;
};

bool is_allowed(const std::string& method) {
  return method == "GET" || method == "HEAD" || method == "POST";
}

Reply json_reply(int status, Json body) {
  body["protocol"] = kProtocolVersion;
  return {status, dump_json(body), nullptr};
}

Reply failure(int status, const std::exception& error) {
  return json_reply(status, error_json(error));
}

Reply control(Service& service, const std::string& call, const httplib::Request& request,
              const std::string& text) {
  Json body;
  if (request.method == "POST") {
    // A web page cannot send this content type to another origin without asking first.
    constexpr std::string_view kJson = "application/json";
    if (strncasecmp(request.get_header_value("Content-Type").c_str(), kJson.data(), kJson.size()) !=
        0)
      return failure(415, Error("the content type must be application/json"));
    if (request.has_header(kDigestHeader) &&
        request.get_header_value(kDigestHeader) != digest_of_body(text)) {
      return failure(400, Error("the request was damaged on the way"));
    }
    try {
      body = parse_json(text, "the request");
      if (!body.is_object()) throw Error("the request must be a JSON object");
    } catch (const Error& error) {
      return failure(400, error);
    }
  }
  try {
    return json_reply(200, service.control(call, body));
  } catch (const Error& error) {
    return failure(409, error);
  }
}

Reply unauthorized(const httplib::Request& request) {
  return failure(401,
                 Error(cat(request.has_header("Authorization") ? "the token is not the engine's"
                                                               : "the engine needs a token",
                           ". Give its token as token=, --token or WEIGHTSYNC_TOKEN")));
}

// cpp-httplib would keep all of a chunked body, however long. Returns why it was refused.
std::optional<Reply> read_body(const httplib::Request& request,
                               const httplib::ContentReader& reader, size_t largest,
                               std::string* kept) {
  if (request.is_multipart_form_data()) return failure(415, Error("the body must be JSON"));
  const auto too_large = [&] {
    return failure(413, Error(cat("the request is larger than ", largest >> 20, " MiB")));
  };
  if (std::strtoull(request.get_header_value("Content-Length").c_str(), nullptr, 10) > largest) {
    return too_large();
  }
  size_t size = 0;
  const Deadline deadline = after(kLongestBody);
  const bool is_whole = reader([&](const char* data, size_t length) {
    size += length;
    if (size <= largest && kept != nullptr) kept->append(data, length);
    return size <= largest && Clock::now() < deadline;
  });
  if (is_whole) return std::nullopt;
  return size > largest ? too_large() : failure(400, Error("the request was not understood"));
}

// Browsers say where a page is from, and no other caller does.
std::optional<Reply> refusal_of_a_page(const Exposure& exposure, const httplib::Request& request) {
  if (exposure.token()) return std::nullopt;
  if (request.has_header("Origin"))
    return failure(403, Error("web pages may not call an engine that has no token"));
  if (exposure.admits_host(request.get_header_value("Host"))) return std::nullopt;
  return failure(403, Error("with no token, the engine answers only to an address, to localhost "
                            "and to its host's name. Set WEIGHTSYNC_TOKEN on both sides"));
}

// Empty for a route that is not ours.
std::string method_for(const Service& service, std::string path) {
  if (path.ends_with('/')) path.pop_back();
  if (path == "/health" || path == "/ready" || path == "/metrics" || path == kWeightsRoute)
    return "GET";
  if (!path.starts_with(cat(kWeightsRoute, "/"))) return "";
  const std::string call = path.substr(kWeightsRoute.size() + 1);
  return service.has_call(call, true) ? "POST" : service.has_call(call, false) ? "GET" : "";
}

// `reader` is null for a request with no body.
Reply route(Service& service, const Exposure& exposure, const ExtraRoutes& extra, bool is_busy,
            const httplib::Request& request, const httplib::ContentReader* reader) {
  const Token& token = exposure.token();
  const bool posts = request.method == "POST";
  const std::string path = request.path.ends_with('/') ? request.path : request.path + "/";
  if (!posts && path == "/health/") return json_reply(200, {{"alive", true}});
  if (!posts && path == "/ready/") {
    const std::string fault = service.why_not_ready();
    return fault.empty() ? json_reply(200, {{"ready", true}})
                         : failure(503, Error(Error::kEngine, fault));
  }
  const std::string prefix = cat(kWeightsRoute, "/");
  const bool is_barred =
      path.starts_with(prefix) && token && !token.is_in(request.get_header_value("Authorization"));
  const size_t largest = path.starts_with(prefix) ? kLargestControlMessage : kLargestOtherBody;
  std::string body;
  // Even a body that is not wanted is read, or closing could take the answer with it.
  const auto refusal = reader != nullptr
                           ? read_body(request, *reader, largest, is_barred ? nullptr : &body)
                           : std::nullopt;
  if (is_barred) return unauthorized(request);
  if (refusal) return *refusal;
  if (std::optional<Reply> reply = refusal_of_a_page(exposure, request)) return *reply;
  if (!posts && path == "/metrics/" && service.has_call("", false))
    return {200, metrics_of(service.control("", nullptr)), nullptr, "text/plain; version=0.0.4"};
  if (path.starts_with(prefix)) {
    std::string call = path.substr(prefix.size());
    if (!call.empty()) call.pop_back();
    if (service.has_call(call, posts)) return control(service, call, request, body);
  }
  if (is_busy)
    return failure(503, Error(cat("more than ", Connections::kBusy, " connections are open")));
  if (std::optional<Reply> reply = extra ? extra(request.method, request.path, body) : std::nullopt)
    return *reply;
  return failure(404, Error(cat("there is no route ", request.method, " ", request.path)));
}

void send(const Reply& reply, httplib::Response& response) {
  response.status = reply.status;
  if (reply.status == 401) response.set_header("WWW-Authenticate", "Bearer");
  if (!reply.events) {
    response.set_header(kDigestHeader, digest_of_body(reply.body));
    return response.set_content(reply.body, reply.type);
  }
  response.set_chunked_content_provider(
      "text/event-stream", [events = reply.events](size_t /*offset*/, httplib::DataSink& sink) {
        try {
          if (const std::optional<std::string> event = events())
            return sink.write(event->data(), event->size());
        } catch (const std::exception&) {
          return false;  // the client sees the stream cut short
        }
        sink.done();
        return true;
      });
}

void refuse_method(const Service& service, const httplib::Request& request,
                   httplib::Response& response) {
  // One that cpp-httplib does not know leaves only the target.
  std::string methods = method_for(service, request.target.substr(0, request.target.find('?')));
  if (methods.empty()) methods = "GET, POST";
  response.set_header("Allow", methods);
  send(failure(405, Error("the method must be " + methods)), response);
}

std::unique_ptr<httplib::Server> server_for(const Exposure& exposure) {
  if (!exposure.address().is_secure) return std::make_unique<httplib::Server>();
#ifdef CPPHTTPLIB_OPENSSL_SUPPORT
  auto server = std::make_unique<httplib::SSLServer>(
      exposure.certificate().c_str(), exposure.private_key().c_str(), nullptr, nullptr, "-");
  if (server->is_valid()) return server;
  throw Error(cat("cannot use the certificate ", exposure.certificate(), " with the key ",
                  exposure.private_key(),
                  ". They must be PEM files that belong together, with no password"));
#else
  throw Error(kBuiltWithoutTls);
#endif
}

}  // namespace

struct HttpServer::Running {
  std::unique_ptr<httplib::Server> server;
  Connections connections;
  int listening_socket = -1;
  std::future<bool> loop;
};

HttpServer::HttpServer(Service& service, const Exposure& exposure, ExtraRoutes extra)
    : address_(exposure.address()), running_(std::make_unique<Running>()) {
  running_->server = server_for(exposure);
  httplib::Server& server = *running_->server;
  Connections& connections = running_->connections;
  server.new_task_queue = [&connections] { return new ThreadPerConnection(connections); };
  server.set_idle_interval(1);
  server.set_read_timeout(kLongestSilence);
  server.set_write_timeout(kLongestSilence);
  server.set_keep_alive_timeout(kLongestSilence.count());
  server.set_tcp_nodelay(true);
  server.set_payload_max_length(kLargestControlMessage);
  server.set_keep_alive_max_count(1);  // an idle connection would hold up closing
  // The default, SO_REUSEPORT, would let two engines share a port and split its calls.
  server.set_socket_options([running = running_.get()](int socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    running->listening_socket = socket;
  });
  const auto handle = [&service, &connections, exposure, extra = std::move(extra)](
                          const httplib::Request& request, httplib::Response& response,
                          const httplib::ContentReader* reader) {
    const std::string method = method_for(service, request.path);
    if (!method.empty() && (method == "POST") != (request.method == "POST")) {
      if (reader != nullptr) read_body(request, *reader, kLargestOtherBody, nullptr);
      return refuse_method(service, request, response);
    }
    try {
      send(route(service, exposure, extra, connections.is_busy(), request, reader), response);
    } catch (const std::exception& error) {
      send(failure(500, error), response);
    }
  };
  server.Get(".*", [handle](const httplib::Request& request, httplib::Response& response) {
    handle(request, response, nullptr);
  });
  server.Post(
      ".*", [handle](const httplib::Request& request, httplib::Response& response,
                     const httplib::ContentReader& reader) { handle(request, response, &reader); });
  server.set_pre_routing_handler(
      [&connections, &service](const httplib::Request& request, httplib::Response& response) {
        connections.note_head(request.remote_port);
        if (is_allowed(request.method)) return httplib::Server::HandlerResponse::Unhandled;
        refuse_method(service, request, response);
        return httplib::Server::HandlerResponse::Handled;
      });
  server.set_error_handler(
      [&service](const httplib::Request& request, httplib::Response& response) {
        if (!response.body.empty()) return;
        if (request.version.starts_with("HTTP/1") && !is_allowed(request.method))
          return refuse_method(service, request, response);
        send(failure(response.status, Error("the request was not understood")), response);
      });

  const Address& address = exposure.address();
  const std::string& host = exposure.numeric_host();
  if (address.port == 0) address_.port = server.bind_to_any_port(host);
  if (address.port == 0 ? address_.port < 0 : !server.bind_to_port(host, address.port)) {
    throw system_failure("cannot listen on ", address.url());
  }
  connections.set_address(host, address_.port);
  ::listen(running_->listening_socket, kBacklog);  // cpp-httplib's own backlog is 5
  running_->loop = std::async(std::launch::async, [&server] { return server.listen_after_bind(); });
  // `stop` does nothing to a server whose loop has not begun.
  while (!server.is_running() &&
         running_->loop.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
  }
}

HttpServer::~HttpServer() {
  running_->server->stop();
}

}  // namespace weightsync::server_side
