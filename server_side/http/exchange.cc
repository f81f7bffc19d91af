#include "server_side/http/exchange.h"

#include "sync/net/http_client.h"
#include "sync/net/http_stream.h"
#include "sync/net/message_limit.h"
#include "sync/protocol/version.h"

namespace weightsync::server_side {
namespace {

constexpr double kSecondsForAHead = 10;
constexpr double kSecondsForABody = 120;  // for a request's body, and again for its reply

using Route = std::function<Reply(HttpRequest&)>;

HttpError not_understood() {
  return {400, "the request was not understood"};
}

size_t length_of(const httplib::Request& request) {
  return std::strtoull(request.get_header_value("Content-Length").c_str(), nullptr, 10);
}

bool has_body(const httplib::Request& request) {
  return request.has_header("Transfer-Encoding") || length_of(request) > 0;
}

// Whether no proxy could see the request's body end anywhere else than we do.
bool has_plain_length(const httplib::Request& request) {
  const std::string length = request.get_header_value("Content-Length");
  return !request.has_header("Transfer-Encoding") && request.headers.count("Content-Length") <= 1 &&
         length.find_first_not_of("0123456789") == std::string::npos;
}

// Returns the error for a head or a body that did not arrive completely.
HttpError error_for(const HttpStream& stream, HttpError too_large) {
  if (stream.fault() == HttpStream::Fault::kTooLarge) return too_large;
  if (!stream.failure()) return not_understood();
  return {408, cat("the request did not arrive whole: ", stream.failure()->what())};
}

class Exchange final : public HttpRequest {
 public:
  Exchange(Connection& connection, HttpStream& stream) : connection_(connection), stream_(stream) {}

  const std::string& method() const override { return request_->method; }
  const std::string& path() const override { return path_; }
  std::optional<std::string> header(const char* name) const override {
    if (!request_->has_header(name)) return std::nullopt;
    return request_->get_header_value(name);
  }
  Connection& connection() override { return connection_; }
  void admit() override { caller_ = Caller::kAdmitted; }

  std::string read_body(size_t largest) override {
    const std::optional<std::string> framing = header("Transfer-Encoding");
    if (reader_ == nullptr) return "";
    if (framing && strcasecmp(framing->c_str(), "chunked") != 0) throw not_understood();
    if (request_->is_multipart_form_data()) throw HttpError(415, "the body must be JSON");
    if (header("Content-Encoding").value_or("identity") != "identity")
      throw HttpError(415, "the body must not be compressed. Send it with no Content-Encoding");
    const HttpError too_large(413, cat("the request is larger than ", largest >> 20, " MiB"));
    const size_t most = framing ? largest : length_of(*request_);
    if (most > largest) throw HttpError(too_large);

    std::string body;
    bool has_memory = true;
    connection_.allow_seconds(kSecondsForABody);
    const bool is_whole = (*reader_)([&](const char* data, size_t size) {
      if (stream_.bytes_after_head() > largest) return false;
      if (body.size() + size > body.capacity()) {
        // Count the size twice, for the copy that growing the string makes, or that a route makes.
        held_ = 2 * std::min(most, std::max(2 * body.capacity(), body.size() + size));
        has_memory = connection_.hold(caller_, held_);
        if (!has_memory) return false;
        body.reserve(held_ / 2);
      }
      body.append(data, size);
      stream_.allow(kLargestHead);
      return true;
    });
    if (!has_memory) throw out_of_memory();
    if (stream_.bytes_after_head() > largest) throw HttpError(too_large);
    is_body_read_ = is_whole && stream_.fault() == HttpStream::Fault::kNone;
    if (is_body_read_) return body;
    throw error_for(stream_, {413, cat("the request's chunk size lines or trailers are over ",
                                       kLargestHead >> 10, " KiB")});
  }

  void hold_more(size_t bytes) override {
    held_ += bytes;
    if (!connection_.hold(caller_, held_)) throw out_of_memory();
  }

  // Hides the path from httplib, which matches paths with regular expressions whose stack use grows
  // with the path.
  void take_path(httplib::Request& request) { path_ = std::exchange(request.path, "/"); }

  // `reader` is null for a request with no body.
  void answer(const Route& route, const httplib::Request& request,
              const httplib::ContentReader* reader, httplib::Response& response) {
    request_ = &request;
    reader_ = reader;
    try {
      fill_in(route(*this), response);
    } catch (const HttpError& http_error) {
      fill_in(failure(http_error.status(), http_error), response);
    } catch (const std::exception& error) {
      fill_in(failure(500, error), response);
    }
  }

  // Answers a request that httplib has refused, which may only mean that it did not know the
  // method.
  void explain(const Route& route, const httplib::Request& request, httplib::Response& response) {
    const bool is_served = request.method == "GET" || request.method == "HEAD" ||
                           request.method == "POST" || !request.version.starts_with("HTTP/1");
    if (is_served) return fill_in(failure(response.status, not_understood()), response);
    path_ = request.target;
    answer(route, request, nullptr, response);
  }

  // Only a caller that may use the control routes gets to keep its connection, if it asks to, and
  // if nothing of its request is left unread.
  void choose_connection_header(httplib::Response& response) {
    is_kept_ = caller_ == Caller::kAdmitted && header("Connection") == "keep-alive" &&
               response.has_header("Content-Length") && has_plain_length(*request_) &&
               (is_body_read_ || !has_body(*request_)) && stream_.is_between_messages() &&
               connection_.keep_open();
    if (!is_kept_) return;
    response.headers.erase("Connection");
    response.set_header("Connection", "keep-alive");
    response.set_header("Keep-Alive", "timeout=4");  // a second less than a client may be silent
  }

  bool is_kept() const { return is_kept_ && stream_.is_between_messages(); }

 private:
  static HttpError out_of_memory() {
    return {503, "other requests hold all the memory that the engine allows them. Try again later"};
  }

  void fill_in(Reply reply, httplib::Response& response) {
    connection_.allow_seconds(kSecondsForABody);
    response.status = reply.status;
    if (reply.status == 401) response.set_header("WWW-Authenticate", "Bearer");
    if (reply.status == 405) response.set_header("Allow", reply.allowed_methods);
    if (reply.events) return stream_events(std::move(reply.events), response);
    // A POST has had its effect, so its reply is sent in any case.
    if (!connection_.hold(caller_, reply.body.size()) && method() != "POST")
      return fill_in(failure(503, out_of_memory()), response);
    response.set_header(kDigestHeader, digest_of_body(reply.body));
    response.set_header("Content-Type", reply.type);
    response.body = std::move(reply.body);
  }

  void stream_events(decltype(Reply::events) events, httplib::Response& response) {
    response.set_chunked_content_provider(
        "text/event-stream",
        [this, events = std::move(events)](size_t /*offset*/, httplib::DataSink& sink) {
          try {
            if (connection_.is_server_closing()) return false;
            if (const std::optional<std::string> event = events())
              return sink.write(event->data(), event->size());
          } catch (const std::exception&) {
            return false;  // the client sees the stream cut short
          }
          sink.done();
          return true;
        });
  }

  Connection& connection_;
  HttpStream& stream_;
  const httplib::Request* request_ = nullptr;
  const httplib::ContentReader* reader_ = nullptr;
  std::string path_;
  Caller caller_ = Caller::kAnyone;
  size_t held_ = 0;
  bool is_body_read_ = false;
  bool is_kept_ = false;
};

// Thread-safe. httplib's handlers take no user argument, so they find the exchange in a
// thread-local variable.
class StreamServer final : httplib::Server {
 public:
  explicit StreamServer(Route route) : route_(std::move(route)) {
    using httplib::Request;
    using httplib::Response;
    svr_sock_ = INVALID_SOCKET - 1;  // a server with INVALID_SOCKET streams nothing
    set_payload_max_length(kLargestControlMessage);
    set_pre_routing_handler([this](const Request& request, Response& response) {
      if (request.method == "POST" && has_body(request)) return HandlerResponse::Unhandled;
      current->answer(route_, request, nullptr, response);
      return HandlerResponse::Handled;
    });
    Post("/",
         [this](const Request& request, Response& response, const httplib::ContentReader& reader) {
           current->answer(route_, request, &reader, response);
         });
    set_post_routing_handler([](const Request& /*request*/, Response& response) {
      current->choose_connection_header(response);
    });
    set_error_handler([this](const Request& request, Response& response) {
      if (response.body.empty()) current->explain(route_, request, response);
    });
  }

  // Answers one request. Returns whether the connection stays open for another.
  bool serve(Connection& connection, bool is_first) {
    HttpStream stream([&](std::span<std::byte> into) { return connection.receive(into); },
                      [&](std::span<const std::byte> bytes) { connection.send(bytes); });
    connection.allow_seconds(kSecondsForAHead);
    if (stream.await_head()) {
      if (!is_first) connection.reset_usage();
      Exchange exchange(connection, stream);
      current = &exchange;
      process(*this, stream, [&](httplib::Request& request) { exchange.take_path(request); });
      if (exchange.is_kept()) return true;
    } else if (stream.fault() == HttpStream::Fault::kLost) {
      return false;
    } else {
      refuse_head(stream);
    }
    if (stream.fault() == HttpStream::Fault::kLost) return false;
    connection.finish(kLargestControlMessage -
                      std::min(kLargestControlMessage, stream.bytes_after_head()));
    return false;
  }

 private:
  // Later releases of httplib also take the connection's addresses.
  template <typename Self>
  static void process(Self& self, HttpStream& stream,
                      const std::function<void(httplib::Request&)>& prepare) {
    bool is_closed = false;
    if constexpr (requires { self.process_request(stream, true, is_closed, prepare); }) {
      self.process_request(stream, true, is_closed, prepare);
    } else {
      self.process_request(stream, "", 0, "", 0, true, is_closed, prepare);
    }
  }

  static void refuse_head(HttpStream& stream) {
    const HttpError http_error =
        error_for(stream, {431, cat("the request's head is over ", kLargestHead >> 10,
                                    " KiB, or has too many lines or too long a line")});
    const std::string body = failure(http_error.status(), http_error).body;
    const std::string reply =
        cat("HTTP/1.1 ", http_error.status(), " Refused\r\nConnection: close\r\n",
            "Content-Type: application/json\r\nContent-Length: ", body.size(), "\r\n\r\n", body);
    stream.write(reply.data(), reply.size());
  }

  inline static thread_local Exchange* current = nullptr;
  const Route route_;
};

}  // namespace

Reply failure(int status, const std::exception& error) {
  Json body = error_json(error);
  body["protocol"] = kProtocolVersion;
  return {status, dump_json(body)};
}

std::function<void(Connection&)> http_exchange(Route route) {
  return [server = std::make_shared<StreamServer>(std::move(route))](Connection& connection) {
    for (bool is_first = true; server->serve(connection, is_first); is_first = false)
      connection.reset_usage();
  };
}

}  // namespace weightsync::server_side
