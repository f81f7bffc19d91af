// The checks that `weightsync doctor` runs on an engine.
#include "cli/checkup.h"
#include "sync/base/in_parallel.h"
#include "sync/engines/engine_control.h"
#include "sync/gpu/nccl.h"
#include "sync/transport/socket_receiver.h"
#include "trainer_side/gathered/stock/server.h"

namespace weightsync::cli {
namespace {

using Findings = std::vector<Finding>;

// Runs one check. `step` returns a description of what works, or throws an error.
Finding run_check(const std::string& check, Finding::Verdict on_failure, const std::string& fix,
                  const std::function<std::string()>& step) {
  try {
    return {check, Finding::kWorks, step()};
  } catch (const Error& error) {
    return {check, on_failure, error.what(), fix};
  }
}

Findings check_stock_engine(const EngineApi& http, const EngineIdentity& identity) {
  const auto server = trainer_side::stock::server_for(http, identity);
  const char* flags =
      identity.kind == EngineIdentity::kSglang
          ? "SGLANG_PLUGINS=weightsync"
          : R"(VLLM_PLUGINS=weightsync and --weight-transfer-config '{"backend": "weightsync"}')";
  Findings found{
      {"control", Finding::kWorks, cat("stock ", identity.name(), " ", identity.release)},
      {"plugin", Finding::kMissing, "without it, versions are not verified in the engine",
       cat("Install weightsync beside ", identity.name(), ", and start that with ", flags)}};
  found.push_back(run_check("nccl", Finding::kMissing, "", [&] {
    server->require_takes_broadcasts();
    return "it is set to take broadcasts from a trainer on a GPU";
  }));
  const bool has_another_way = found.back().verdict == Finding::kWorks;
  found.push_back(
      run_check("folder", has_another_way ? Finding::kMissing : Finding::kFails, "", [&] {
        server->require_loads_folders();
        return "it is set to load one, which it must see under the trainer's path";
      }));
  return found;
}

Finding check_state(const Json& status) {
  if (status.at("state") == "broken") {
    return {"state", Finding::kFails, cat("broken: ", text_at(status, "/last_error")),
            status.at("workers") == 1
                ? "Publish or push a version, which repairs it"
                : "If a worker has gone, restart all workers. Otherwise publish or push a version"};
  }
  if (const Json follow = status.value("follow", Json());
      !follow.is_null() && !follow.at("error").is_null())
    return {"state", Finding::kFails, cat("it cannot follow: ", text_at(follow, "/error"))};
  const Json& step = status.at("version");
  return {"state", Finding::kWorks,
          cat(step.is_null() ? "no version yet" : cat("step ", step), ", swap mode ",
              text_at(status, "/swap"), ", ",
              status.at("trainer_connected") == true
                  ? "a trainer is connected, which a new one would take it from"
                  : "no trainer")};
}

Finding check_token(const Address& address, const CallOptions& access) {
  const auto answers = [&](const Token& token) {
    const std::string route(kWeightsRoute);
    return http_request(address, token, route, nullptr, after(access.timeout)).status == 200;
  };
  const bool is_plugin = !answers(access.token);  // a plugin serves this route on another port
  if (!is_plugin && !answers({})) return {"token", Finding::kWorks, "accepted"};
  const auto status_of = [&](const char* route, const Json& body) {
    return http_request(address, {}, route, body, after(access.timeout)).status;
  };
  const bool has_dev_mode = is_plugin && status_of("/is_paused", nullptr) == 200;
  // Both plugins check the token before the request.
  if (is_plugin && !has_dev_mode &&
      (status_of("/weightsync", Json::object()) == 401 ||
       status_of("/collective_rpc", Json::object()) == 401))
    return {"token", Finding::kWorks, "accepted"};
  if (is_loopback(numeric_address(address.host)))
    return {"token", Finding::kWorks, "none is needed"};
  return {"token", Finding::kMissing, "whoever reaches this engine can replace its weights",
          has_dev_mode
              ? "No token closes vLLM's dev mode. Start it with VLLM_PLUGINS=weightsync instead"
              : "Set WEIGHTSYNC_TOKEN for it, and for the trainer"};
}

Finding check_nccl(const Json& offer, const Machine& machine) {
  const int engine_version = offer.at("nccl");
  if (engine_version == 0)
    return {
        "nccl", Finding::kMissing,
        cat("the engine takes versions on ", text_at(offer, "/device"), ", and has no NCCL there")};
  const std::string text = cat("the engine has NCCL ", gpu::nccl::name_of_version(engine_version));
  if (engine_version == machine.nccl)
    return {"nccl", Finding::kWorks, text + ", as this machine does"};
  return {"nccl", Finding::kMissing, text + ", and this machine does not",
          "Install one version of nvidia-nccl on both sides"};
}

Finding check_rdma_of_engine(const Json& offer, const Machine& machine) {
  if (offer.at("rdma").is_string()) return {"rdma", Finding::kMissing, offer["rdma"]};
  const RdmaDevices devices = offer["rdma"];
  const std::string text = "the engine has NIXL with " + devices.backend();
  if (devices.kind != RdmaDevices::kCard) return {"rdma", Finding::kMissing, text};
  if (machine.rdma == RdmaDevices::kCard) return {"rdma", Finding::kWorks, text};
  return {"rdma", Finding::kMissing, text + ", and this machine cannot use RDMA"};
}

Findings check_worker(const Control& control, size_t worker, const Address& address,
                      const CallOptions& access, const Machine& machine) {
  const Json offer = ask(control, calls::kProbe, {worker}, after(access.timeout));
  if (offer.contains("closed"))
    return {{"tcp", Finding::kMissing, offer["closed"],
             "Run doctor again once a trainer has connected"}};
  const std::string key = offer.at("key");
  const std::string port = offer.at("port");
  const std::string own_host = offer.at("host");
  const Finding shm = run_check(
      "shm", Finding::kMissing,
      "It needs one host, network namespace and user. A rank and a worker without that use tcp",
      [&] {
        require_same_user(Socket::dial_local(offer.at("socket"), key, after(access.timeout)));
        return "the engine is on this host";
      });
  const Finding tcp = run_check(
      "tcp", shm.verdict == Finding::kWorks ? Finding::kMissing : Finding::kFails,
      own_host.empty() ? "Fix the engine's data port (--data-port, data_port= or "
                         "WEIGHTSYNC_DATA_PORT), and open or "
                         "forward it under the same number"
                       : "Fix the port with data_port= and open it, or give that worker another "
                         "address as data_host=",
      [&] {
        const Socket socket = Socket::dial_tcp(own_host.empty() ? address.host : own_host, port,
                                               key, after(access.timeout), address.host);
        if (ask(control, calls::kProbe, {worker, key}, after(access.timeout)).at("arrived") != true)
          throw Error(cat("port ", port, " leads to something else than the engine"));
        return cat("its data port, ", port, ", is reached");
      });
  Findings found{shm, tcp, check_nccl(offer, machine), check_rdma_of_engine(offer, machine)};
  for (Finding& each : found) {
    if (worker > 0)
      each.text = cat("worker ", worker, own_host.empty() ? "" : " at ", own_host, ": ", each.text);
  }
  return found;
}

// Checks every worker, and returns the worst finding of each check.
Findings check_data_paths(const Control& control, size_t workers, const Address& address,
                          const CallOptions& access, const Machine& machine) {
  constexpr size_t kMostAtOnce = 32;
  std::vector<Findings> all(workers);
  const auto check = [&](size_t i) { all[i] = check_worker(control, i, address, access, machine); };
  const std::vector<std::exception_ptr> failures = in_parallel(workers, check, kMostAtOnce);
  if (failures.at(0)) std::rethrow_exception(failures[0]);
  for (size_t i = 1; i < workers; ++i) {
    if (failures[i])
      return {{"tcp", Finding::kFails, cat("worker ", i, " does not answer worker 0")}};
  }
  Findings worst = all.at(0);
  for (size_t i = 0; i < worst.size(); ++i) {
    for (const Findings& of_worker : all) {
      if (of_worker.at(i).verdict > worst[i].verdict) worst[i] = of_worker[i];
    }
    if (workers > 1 && worst[i].verdict == Finding::kWorks)
      worst[i].text += cat(", for all ", workers, " workers");
  }
  return worst;
}

}  // namespace

Findings check_engine(const Address& address, const CallOptions& access, const Machine& machine) {
  const Control control = inspection_control(address, access.token);
  Findings found;
  try {
    try {
      const Json status = ask(control, calls::kStatus, {}, after(access.timeout));
      found = {{"control", Finding::kWorks, cat("a receiver, of protocol ", kProtocolVersion)},
               check_token(address, access),
               check_state(status)};
      std::ranges::move(check_data_paths(control, status.at("workers"), address, access, machine),
                        std::back_inserter(found));
    } catch (const IsStock& stock) {
      found = check_stock_engine({address, access.token}, stock.identity());
    }
  } catch (const Unreachable& error) {
    found.push_back({"control", Finding::kFails, error.what(),
                     "An engine listens on loopback alone, unless it is given --host or listen="});
  } catch (const std::exception& error) {
    found.push_back({"control", Finding::kFails, error.what()});
  }
  return found;
}

}  // namespace weightsync::cli
