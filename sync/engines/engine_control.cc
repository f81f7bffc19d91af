#include "sync/engines/engine_control.h"

#include <mutex>

#include "sync/net/socket.h"

namespace weightsync {
namespace {

// Has vLLM's first worker say where its receiver listens. It opens that port only for a caller that
// `publishes`. To any other caller that has no way to the port, it gives the answer to `name`.
Json ask_plugin(const EngineApi& vllm, const std::string& name, bool publishes, Deadline deadline) {
  if (vllm.address.is_secure) {
    throw Error(Error::kEngine,
                "vLLM's plugin has no HTTPS, and the token would reach it in the clear. "
                "Give vLLM's http URL, on a network that you trust");
  }
  const Json request{{"call", "listen"},
                     {"url", vllm.address.url()},
                     {"token", vllm.token ? vllm.token.header() : ""},
                     {"is_local", is_loopback(numeric_address(vllm.address.host))},
                     {"publishes", publishes},
                     {"name", name}};
  Json answer = vllm.ask("/collective_rpc",
                         {{"method", "weightsync"}, {"args", {dump_json(request)}}}, deadline)
                    .at("results")
                    .at(0);
  if (is_error(answer)) throw restated(error_in(answer), "", Error::kEngine);
  return answer;
}

class Router {
 public:
  Router(const Address& address, const Token& token, bool publishes)
      : server_{address, token}, direct_(http_control(address, token)), publishes_(publishes) {}

  Json call(const std::string& name, const Json& body, Deadline deadline) {
    // A connection begins with `slots`. By then the engine may have started again, on other ports.
    Control plugin = known();
    if (plugin && name != "slots") return plugin(name, body, deadline);
    try {
      Json answer = direct_(name, body, deadline);
      remember(nullptr);
      return answer;
    } catch (const NotAReceiver&) {
      const std::optional<EngineIdentity> identity = identify(server_, deadline);
      if (!identity) throw;
      if (identity->kind != EngineIdentity::kVllmWithPlugin) throw IsStock(*identity);
    }
    const Json told = ask_plugin(server_, name, publishes_ && name == "slots", deadline);
    if (told.contains("answer")) {
      remember(nullptr);
      return told["answer"];
    }
    plugin = http_control({server_.address.host, told.at("port")}, server_.token);
    remember(plugin);
    try {
      return plugin(name, body, deadline);
    } catch (const Unreachable&) {
      throw Error(Error::kEngine,
                  "vLLM answers, but the port of its plugin cannot be reached. Set "
                  "WEIGHTSYNC_LISTEN and WEIGHTSYNC_DATA_PORT for vLLM, and open both");
    }
  }

 private:
  Control known() {
    const std::lock_guard lock(mutex_);
    return plugin_;
  }
  void remember(Control plugin) {
    const std::lock_guard lock(mutex_);
    plugin_ = std::move(plugin);
  }

  const EngineApi server_;
  const Control direct_;
  const bool publishes_;
  std::mutex mutex_;
  Control plugin_;
};

Control routed(const Address& address, const Token& token, bool publishes) {
  return [router = std::make_shared<Router>(address, token, publishes)](
             const std::string& name, const Json& body, Deadline deadline) {
    return router->call(name, body, deadline);
  };
}

}  // namespace

IsStock::IsStock(EngineIdentity identity)
    : Error(kEngine, cat("it is ", identity.kind == EngineIdentity::kSglang ? "SGLang" : "vLLM",
                         " with no weightsync receiver, so it has none of weightsync's routes")),
      identity_(std::make_shared<EngineIdentity>(std::move(identity))) {}

Control engine_control(const Address& address, const Token& token) {
  return routed(address, token, true);
}

Control inspection_control(const Address& address, const Token& token) {
  return routed(address, token, false);
}

}  // namespace weightsync
