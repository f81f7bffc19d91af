#include "server_side/receiver.h"

#include "server_side/coordinator/rendezvous.h"
#include "sync/collective/deferred_error.h"
#include "sync/net/socket.h"

namespace weightsync {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Region, offsets, extents)

}  // namespace weightsync

namespace weightsync::server_side {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SlotRegions, tensors, regions)

namespace {

constexpr int kMostWorkers = 256;
// How long a pin waits for a swap that shows no sign of life.
constexpr double kPinSeconds = 600;

Workers checked_workers(const ReceiverOptions& options, const ServerOptions& server_options) {
  Workers workers = options.workers;
  if (workers.count < 1 || workers.count > kMostWorkers)
    throw Error(cat("an engine has 1 to ", kMostWorkers, " workers, not ", workers.count));
  if (workers.rank < 0 || workers.rank >= workers.count)
    throw Error(cat("there is no rank ", workers.rank, " among ", workers.count, " workers"));
  require_seconds("the workers' timeout", workers.timeout);
  if (workers.name.empty())
    workers.name = server_options.group ? "the process group" : workers.address;
  if (workers.count == 1 || !workers.name.empty()) return workers;
  if (!server_options.listens || Address::parse(options.listen).port == 0)
    throw Error("workers that listen on no fixed port need a name to find each other by");
  workers.name = Address::parse(options.listen).url();
  return workers;
}

std::optional<int> data_port_of(const ReceiverOptions& options, bool listens) {
  const int highest = 65536 - options.workers.count;
  if (options.data_port < 0 || options.data_port > highest)
    throw Error(cat("data_port must be from 0 to ", highest, ", not ", options.data_port));
  if (options.data_port != 0) return options.data_port + options.workers.rank;
  return listens ? std::optional(0) : std::nullopt;
}

std::string checked_data_host(const std::string& host) {
  const bool is_ipv6 = host.find(':') != std::string::npos && is_numeric_host(host);
  if (host.empty() || (is_ipv6 && !is_wildcard(host))) return host;
  if (is_wildcard(host) || failure_of([&] { Address::parse(cat("http://", host, ":1")); }))
    throw Error(cat("data_host must be a host's name or address, with no port, not '", host, "'"));
  return host;
}

// Unless `listen` is a wildcard, it is an address of worker 0's host, which no other host can bind.
std::string host_for_data_port(const ListenPolicy& policy, const std::string& own_address,
                               const std::string& data_host) {
  if (data_host.empty()) return policy.numeric_host();
  return policy.host_to_bind(data_host, own_address.empty() ? policy.numeric_host() : own_address);
}

std::shared_ptr<const Store> store_to_follow(const ReceiverOptions& options,
                                             const ServerOptions& server_options) {
  if (server_options.store_objects)
    return std::make_shared<const Store>(server_options.store_objects);
  if (options.follow.empty()) return nullptr;
  StoreAccess access = server_options.store_access;
  access.location = options.follow;
  const auto store = std::make_shared<const Store>(objects_at(access));
  StoreFollower::require_readable(*store);
  return store;
}

void require_same_options(const std::vector<Json>& workers) {
  const Json& first = workers.front().at("options");
  for (size_t rank = 1; rank < workers.size(); ++rank) {
    for (const auto& [name, value] : workers[rank].at("options").items()) {
      if (value == first.at(name)) continue;
      throw Error(cat("worker ", rank, " has ", name, "=", dump_json(value), ", but worker 0 ",
                      dump_json(first[name])));
    }
  }
}

}  // namespace

Receiver::Receiver(const std::function<EngineModel()>& declare, const ReceiverOptions& options,
                   const ServerOptions& server_options)
    : rank_(options.workers.rank),
      swap_timeout_(options.swap_timeout),
      is_manual_(options.manual_commit),
      gate_(std::make_shared<Gate>(is_manual_)) {
  if (is_manual_) manual_pin_ = await_pin(Gate::kOutermost);
  std::optional<ListenPolicy> listen_policy;
  Coordinator::Options coordinator_options{.swap_timeout = swap_timeout_,
                                           .waits_for_version = options.wait_for_version,
                                           .relay = server_options.relay};
  const Workers workers = checked_workers(options, server_options);
  std::exception_ptr refusal;
  attempt(refusal, [&] {
    if (swap_timeout_) require_seconds("swap_timeout", *swap_timeout_);
    if (server_options.listens) listen_policy.emplace(options);
    store_ = store_to_follow(options, server_options);
  });
  if (store_ && rank_ == 0) {
    follower_ = std::make_shared<StoreFollower>(store_, server_options.store_access.timeout);
    coordinator_options.follow_status = [follower = follower_] { return follower->status(); };
  }
  Rendezvous rendezvous(workers, server_options.group.get(),
                        listen_policy ? &*listen_policy : nullptr, refusal);
  url_ = rendezvous.exchange(
      [&] {
        EngineModel declared = declare();
        declared.hooks.on_commit = options.on_commit;
        coordinator_options.rules = declared.rules;
        coordinator_options.config = declared.config;
        Json introduction =
            start_worker(declared, options, listen_policy, rendezvous.own_address());
        introduction["locality"] = server_options.locality;
        return introduction;
      },
      [&](const std::vector<Json>& introductions) {
        start_coordinator(introductions, coordinator_options,
                          listen_policy ? listen_policy->certificate() : nullptr);
        if (listen_policy)
          server_ =
              std::make_unique<HttpServer>(*coordinator_, *listen_policy, server_options.routes);
        return Json(server_ ? server_->address().url() : "");
      });
  if (!server_options.relay.amend_status) start_following({});
}

void Receiver::start_following(std::vector<Json> engines) {
  if (follower_) follower_->start(coordinator_, model_bytes_, std::move(engines));
}

Json Receiver::start_worker(const EngineModel& declared, const ReceiverOptions& options,
                            const std::optional<ListenPolicy>& listen_policy,
                            const std::string& own_address) {
  const SwapMode swap = options.swap.value_or(declared.swap);
  if (store_ && swap == SwapMode::kInPlace) {
    throw Error(
        "with the swap mode in_place, a damaged object in the store would overwrite the weights. "
        "Follow the store with another swap mode, or through a relay");
  }
  const bool is_remote = !own_address.empty();
  const std::string data_host =
      options.data_host.empty() ? own_address : checked_data_host(options.data_host);
  worker_ = std::make_shared<Worker>(
      declared, gate_,
      Worker::Options{
          .swap = swap,
          .is_alone = options.workers.count == 1,
          .listen_host = listen_policy ? host_for_data_port(*listen_policy, own_address, data_host)
                         : options.data_port != 0 ? "127.0.0.1"
                                                  : "",
          .data_host = data_host,
          .data_port = data_port_of(options, listen_policy.has_value()),
          .certificate = listen_policy ? listen_policy->certificate() : nullptr,
          .store = store_});
  Json info{{"slots", declared.slot_regions},
            {"options",
             {{"protocol", kProtocolVersion},
              {"listen", listen_policy ? Json(listen_policy->address().url()) : Json()},
              {"swap", name_of(swap)},
              {"loader", worker_->has_loader()},
              {"follow", store_ != nullptr},
              {"manual_commit", is_manual_}}}};
  if (rank_ == 0) return info;
  const std::string key = random_key();
  ReceiverOptions for_coordinator{.listen = Address{is_remote ? own_address : "127.0.0.1"}.url(),
                                  .token = key};
  if (is_remote) {
    for_coordinator.certificate = options.certificate;
    for_coordinator.private_key = options.private_key;
  }
  server_ = std::make_unique<HttpServer>(*worker_, ListenPolicy(for_coordinator), nullptr);
  info["host"] = own_address;
  info["port"] = server_->address().port;
  info["key"] = key;
  return info;
}

void Receiver::start_coordinator(const std::vector<Json>& workers, Coordinator::Options options,
                                 const std::shared_ptr<const Certificate>& certificate) {
  require_same_options(workers);
  std::vector<SlotRegions> slot_regions;
  std::vector<WorkerGroup::Other> others;
  for (const Json& worker : workers) {
    slot_regions.push_back(worker.at("slots"));
    options.localities.push_back(worker.at("locality"));
    if (slot_regions.size() == 1) continue;
    const std::string host = worker.at("host");
    const Address address =
        host.empty() ? Address{"127.0.0.1", worker.at("port")}
                     : Address{host, worker.at("port"), certificate != nullptr, certificate};
    others.push_back(
        {http_control(address, Token::from(worker.at("key").get<std::string>())), host});
  }
  auto [tensors, layout] = lay_out(slot_regions);
  if (tensors.empty() && !worker_->has_loader()) throw Error("the engine's model has no tensors");
  model_bytes_ = total_bytes(tensors);
  options.declared = std::make_shared<EngineLayout>(std::move(tensors), std::move(layout));
  WorkerGroup group(worker_, std::move(others));
  group.require_reachable();
  coordinator_ = std::make_shared<Coordinator>(std::move(group), std::move(options));
  coordinator_for_callers_ = coordinator_;
}

Control Receiver::control() const {
  return [weak = coordinator_for_callers_, rank = rank_](const std::string& call, const Json& body,
                                                         Deadline /*deadline*/) {
    if (rank != 0) {
      throw Error(Error::kEngine, cat("it is worker ", rank,
                                      " of its engine. Publish to its URL, or to worker 0 alone"));
    }
    const std::shared_ptr<Coordinator> coordinator = weak.lock();
    if (!coordinator) throw Error(Error::kEngine, "the receiver was closed");
    return coordinator->control(call, body);
  };
}

std::shared_ptr<Coordinator> Receiver::own_coordinator() const {
  if (std::shared_ptr<Coordinator> coordinator = coordinator_for_callers_.lock())
    return coordinator;
  throw Error(Error::kEngine, "the receiver was closed");
}

int64_t Receiver::rollback() {
  if (gate_->is_in_hook()) throw Error("on_commit cannot roll back the commit that it is part of");
  if (rank_ != 0) throw Error(cat("worker 0 rolls all workers back, and this is worker ", rank_));
  try {
    return own_coordinator()
        ->control("rollback", {{"timeout", swap_timeout_.value_or(kDefaultDrainSeconds) + 60}})
        .at("version");
  } catch (const Error& error) {
    throw restated(error, "cannot roll back: ", Error::kEngine);
  }
}

void Receiver::release() {
  if (gate_->is_in_hook()) throw Error("on_commit cannot release what the commit is using");
  if (const std::shared_ptr<Coordinator> coordinator = coordinator_for_callers_.lock())
    coordinator->control("release", Json::object());
}

void Receiver::refuse_manual() const {
  if (is_manual_)
    throw Error("with manual_commit there are no pins: the weights change only within commit()");
}

std::unique_ptr<Pin> Receiver::pin(Gate::Nesting nesting, Deadline deadline) {
  refuse_manual();
  return gate_->pin(nesting, deadline);
}

std::unique_ptr<Pin> Receiver::pin() {
  refuse_manual();
  std::unique_ptr<Pin> pin = await_pin(Gate::kByThread);
  pin->require_valid_weights();
  return pin;
}

std::unique_ptr<Pin> Receiver::await_pin(Gate::Nesting nesting) {
  for (Deadline deadline = after(kPinSeconds); Clock::now() < deadline; check_interrupt()) {
    if (auto pin = gate_->pin_unchecked(nesting, next_check(std::min(deadline, after(1)))))
      return pin;
    if (has_live_swap()) deadline = after(kPinSeconds);
  }
  throw Error(Error::kEngine, cat("a swap has kept the weights for over ", kPinSeconds, " s"));
}

void Receiver::require_manual(const char* call) const {
  if (!is_manual_)
    throw Error(cat(call, " needs the option manual_commit; without it, pin the weights"));
}

bool Receiver::staged() const {
  require_manual("staged");
  const Gate::State gate = gate_->state();
  return gate.swap_waits || !gate.fault.empty();
}

bool Receiver::commit() {
  require_manual("commit");
  if (gate_->is_in_hook())
    throw Error("commit waits for on_commit, which therefore cannot call it");
  const std::lock_guard lock(commit_mutex_);
  const auto id_of = [](const std::unique_ptr<Pin>& pin) {
    return pin && pin->version() ? pin->version()->id() : "";
  };
  const std::string before = id_of(manual_pin_);
  manual_pin_.reset();
  manual_pin_ = await_pin(Gate::kOutermost);
  manual_pin_->require_valid_weights();
  return id_of(manual_pin_) != before;
}

void Receiver::close() {
  if (gate_->is_in_hook())
    throw Error("close waits for the commit, so on_commit must leave it to another thread");
  shut_down();
}

void Receiver::shut_down() {
  const std::lock_guard lock(close_mutex_);
  const auto close_coordinator = [&] {
    if (coordinator_) coordinator_->close();
  };
  follower_ ? follower_->stop(close_coordinator) : close_coordinator();
  if (worker_) worker_->close();
  server_.reset();
  coordinator_.reset();
  worker_.reset();
  follower_.reset();
  store_.reset();
}

}  // namespace weightsync::server_side
