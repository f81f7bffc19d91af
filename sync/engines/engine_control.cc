#include "sync/engines/engine_control.h"

#include <mutex>
#include <thread>

#include "sync/base/interrupt.h"
#include "sync/net/socket.h"
#include "sync/protocol/calls.h"

namespace weightsync {
namespace {

constexpr std::chrono::milliseconds kOpeningInterval{20};

Json call_plugin(const EngineApi& server, EngineIdentity::Kind kind, const Json& request,
                 Deadline deadline) {
  if (kind == EngineIdentity::kSglang) return server.ask("/weightsync", request, deadline);
  const Json call{{"method", "weightsync"}, {"args", {dump_json(request)}}};
  return server.ask("/collective_rpc", call, deadline).at("results").at(0);
}

// Asks the engine's first worker for the port of its receiver. The worker opens that port only if
// the caller `publishes`. If any other caller cannot reach the port, the worker instead returns the
// answer to the control call `name`.
Json ask_plugin(const EngineApi& server, const EngineIdentity& engine, const std::string& serve_as,
                const std::string& name, bool publishes, Deadline deadline) {
  if (server.address.is_secure) {
    throw Error(Error::kEngine,
                cat(engine.name(),
                    "'s plugin has no HTTPS, and the token would reach it in the clear. "
                    "Give its http URL, on a network that you trust"));
  }
  const Json request{{"call", "listen"},
                     {"url", server.address.url()},
                     {"token", server.token ? server.token.header() : ""},
                     {"is_local", is_loopback(numeric_address(server.address.host))},
                     {"publishes", publishes},
                     {"serve_as", serve_as},
                     {"name", name}};
  while (true) {
    Json answer = call_plugin(server, engine.kind, request, deadline);
    if (is_error(answer)) throw restated(error_in(answer), "", Error::kEngine);
    if (!answer.contains("is_opening")) return answer;
    std::this_thread::sleep_for(kOpeningInterval);
    check_interrupt();
    if (has_passed(deadline))
      throw Error(Error::kEngine, "timed out while the engine's workers started their receivers");
  }
}

// Tries each call on the URL itself, and falls back on the engine's plugin, whose port it caches
// until the next `slots` call, or the next `watch` call after one has failed. Thread-safe: `mutex_`
// guards `plugin_`.
class Router {
 public:
  Router(const Address& address, const Token& token, bool publishes, std::string serve_as)
      : server_{address, token},
        direct_(http_control(address, token)),
        publishes_(publishes),
        serve_as_(std::move(serve_as)) {}

  // A connection begins with `slots`. The engine may have restarted on other ports by then, and
  // also after a failed `watch`, so those calls ignore the cached port.
  Json call(const std::string& name, const Json& body, Deadline deadline) {
    if (name != calls::kWatch.name) return route(name, body, deadline, name != calls::kSlots.name);
    Json answer = route(name, body, deadline, !has_watch_failed_.exchange(true));
    has_watch_failed_ = false;
    return answer;
  }

 private:
  Json route(const std::string& name, const Json& body, Deadline deadline, bool uses_cache) {
    Control plugin = cached_plugin();
    if (plugin && uses_cache) return plugin(name, body, deadline);
    std::optional<EngineIdentity> identity;
    try {
      if (serve_as_.empty()) {
        Json answer = direct_(name, body, deadline);
        cache_plugin(nullptr);
        return answer;
      }
      identity = identify(server_, deadline);
      if (!identity || !identity->has_plugin)
        throw Error(Error::kEngine,
                    "it is not a vLLM or SGLang with the plugin, which serve_as needs");
    } catch (const NotAReceiver&) {
      identity = identify(server_, deadline);
      if (!identity) throw;
      if (!identity->has_plugin) throw IsStock(*identity);
    }
    const Json reply =
        ask_plugin(server_, *identity, serve_as_, name, publishes_ && name == "slots", deadline);
    if (reply.contains("answer")) {
      cache_plugin(nullptr);
      return reply["answer"];
    }
    plugin = http_control({server_.address.host, reply.at("port")}, server_.token);
    cache_plugin(plugin);
    try {
      return plugin(name, body, deadline);
    } catch (const Unreachable&) {
      throw Error(Error::kEngine,
                  cat(identity->name(),
                      " answers, but the port of its plugin cannot be reached. Set "
                      "WEIGHTSYNC_LISTEN and WEIGHTSYNC_DATA_PORT for it, and open both"));
    }
  }

  Control cached_plugin() {
    const std::lock_guard lock(mutex_);
    return plugin_;
  }
  void cache_plugin(Control plugin) {
    const std::lock_guard lock(mutex_);
    plugin_ = std::move(plugin);
  }

  const EngineApi server_;
  const Control direct_;
  const bool publishes_;
  const std::string serve_as_;
  std::atomic<bool> has_watch_failed_ = false;
  std::mutex mutex_;
  Control plugin_;
};

Control routed(const Address& address, const Token& token, bool publishes,
               const std::string& serve_as) {
  return [router = std::make_shared<Router>(address, token, publishes, serve_as)](
             const std::string& name, const Json& body, Deadline deadline) {
    return router->call(name, body, deadline);
  };
}

}  // namespace

IsStock::IsStock(EngineIdentity identity)
    : Error(kEngine, cat("it is ", identity.name(),
                         " with no weightsync receiver, so it has none of weightsync's routes")),
      identity_(std::make_shared<EngineIdentity>(std::move(identity))) {}

Control engine_control(const Address& address, const Token& token, const std::string& serve_as) {
  return routed(address, token, true, serve_as);
}

Control inspection_control(const Address& address, const Token& token) {
  return routed(address, token, false, "");
}

}  // namespace weightsync
