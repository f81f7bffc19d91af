#include "trainer_side/engine_discovery.h"

#include <numeric>

#include "sync/engines/engine_control.h"
#include "trainer_side/gathered/stock/engines.h"

namespace weightsync::trainer_side {
namespace {

// The buckets are large, because each one costs a call to a stock engine.
constexpr FullTensors::BucketLimits kStockBuckets{128 << 20, true};

// Waits for a quorum of the engines. Adds the stock engines to `stock`, and returns their URLs.
std::set<std::string> identify_engines(const std::vector<std::string>& urls, size_t in_process,
                                       const PublisherOptions& options, stock::StockEngines& stock,
                                       Deadline deadline) {
  std::vector<std::optional<EngineIdentity>> identities(urls.size());
  std::vector<QuorumCall> calls(urls.size());
  for (size_t i = 0; i < urls.size(); ++i) {
    calls[i].call = [&, i] {
      try {
        await_slots(engine_control(Address::parse(urls[i]), options.token, options.serve_as),
                    deadline);
      } catch (const IsStock& found) {
        identities[i] = found.identity();
      }
    };
  }
  const size_t listed = urls.size() + in_process;
  const size_t required = options.require.of(listed);
  if (required > listed) throw shortfall({}, listed, required);
  const auto failures = await_quorum(calls, required - std::min(required, in_process));
  std::vector<EngineFailure> absent;
  std::set<std::string> found;
  for (size_t i = 0; i < urls.size(); ++i) {
    try {
      if (failures[i]) std::rethrow_exception(failures[i]);
      if (!identities[i]) continue;
      stock.add({Address::parse(urls[i]), options.token}, *identities[i]);
      found.insert(urls[i]);
    } catch (const std::exception& cause) {
      absent.push_back({urls[i], restated(cause)});
    }
  }
  if (listed - absent.size() < required) throw shortfall(absent, listed, required);
  return found;
}

}  // namespace

EngineList list_engines(SocketGroup& group, const PublisherOptions& options,
                        GatheredDelivery& gathered, Deadline deadline) {
  const bool is_rank_zero = group.rank() == 0;
  const auto stock = std::make_shared<stock::StockEngines>(
      options.transport, options.in_flight, options.checkpoints.folder, options.torch_routes);
  const auto with_engines = [&](const std::function<Json()>& step) {
    return group.broadcast_result([&]() -> Json {
      try {
        return is_rank_zero ? step() : Json();
      } catch (const Error& error) {
        throw restated(error, "cannot publish to ");
      }
    });
  };
  const Json given = group.broadcast_result([&]() -> Json {
    if (!is_rank_zero) return nullptr;
    return {{"urls", distinct_urls(options.list_urls ? options.list_urls() : options.urls)},
            {"can_change", options.list_urls != nullptr}};
  });
  const std::vector<std::string> urls = given["urls"];
  const std::vector<size_t> sinks = group.gather(options.sinks.size());
  const std::vector<size_t> receivers = group.gather(options.receivers.size());
  EngineList list{.others = std::reduce(sinks.begin(), sinks.end()),
                  .can_change = given["can_change"]};
  const size_t in_process = std::reduce(receivers.begin(), receivers.end(), list.others);
  const std::set<std::string> stock_urls = with_engines(
      [&] { return Json(identify_engines(urls, in_process, options, *stock, deadline)); });
  list.others += stock_urls.size();
  for (const std::string& url : urls) {
    if (!stock_urls.contains(url))
      list.engines.push_back(engine_at(url, options.token, is_rank_zero, options.serve_as));
  }
  if (list.can_change || !list.engines.empty()) {
    list.monitor = std::make_shared<HealthMonitor>(
        HealthMonitor::Options{urls, options.list_urls, stock_urls, options.token, options.timeout,
                               nullptr, options.serve_as});
    list.monitor->reuse_controls(list.engines);
  }

  if (!stock_urls.empty()) {
    Encoding encoding = options.encoding;
    const Json theirs = with_engines([&] {
      const std::optional<DType> dtype = encoding.dtype ? std::nullopt : stock->dtype();
      return dtype ? Json(name_of(*dtype)) : Json();
    });
    if (!theirs.is_null()) encoding.dtype = dtype_from(theirs);
    encoding.in_fp32 =
        with_engines([&] { return Json(stock->in_fp32()); }).get<std::set<std::string>>();
    gathered.add(is_rank_zero ? stock : nullptr, encoding, kStockBuckets);
  }
  for (size_t i = 0; i < std::ranges::max(sinks); ++i) {
    gathered.add(i < options.sinks.size() ? options.sinks[i] : nullptr, options.encoding,
                 {options.bucket_bytes});
  }
  if (std::ranges::max(receivers) == 0) return list;
  const std::vector<std::string> hosts = group.host_addresses();
  for (int rank = 0; rank < group.size(); ++rank) {
    for (size_t i = 0; i < receivers[rank]; ++i) {
      list.engines.push_back({cat("receiver ", i, " of rank ", rank), hosts[rank],
                              rank == group.rank() ? options.receivers[i] : nullptr});
    }
  }
  return list;
}

}  // namespace weightsync::trainer_side
