// `weightsync push`: makes a folder's or another engine's weights the served version.
#include <iomanip>
#include <iostream>
#include <regex>

#include "cli/downloads.h"
#include "cli/source.h"
#include "sync/base/progress.h"
#include "sync/engines/engine_control.h"
#include "sync/model/load_rules.h"

namespace weightsync::cli {

bool is_engine_address(const std::string& subject) {
  return !std::filesystem::exists(subject) && !is_storage_url(subject) &&
         std::regex_search(subject, std::regex("://|:[0-9]+(/v1)?/?$"));
}

Json push(const PushArguments& arguments, const CallOptions& access) {
  if (is_engine_address(arguments.source))
    return push(source_at(Address::parse(arguments.source), access), arguments, access);
  const LocalCheckpoint local(arguments.source, access, LocalCheckpoint::kExport);
  return push(local.with_url_in_errors([&] { return source_in(local.path()); }), arguments, access);
}

Json push(const Source& source, const PushArguments& arguments, const CallOptions& access) {
  const Progress progress(cat("Pushing step ", source.step));
  const Address first = Address::parse(arguments.urls.front());
  SlotsAnswer slots;
  try {
    slots = await_slots(engine_control(first, access.token), after(access.timeout));
  } catch (const IsStock&) {
    slots = {};  // a stock engine's loader takes the folder's names unchanged
  } catch (const std::exception& error) {
    throw restated(error, cat("cannot push to ", first.url(), ": "));
  }
  const Report report = push_to(source, slots, arguments.ignored,
                                {.urls = arguments.urls,
                                 .transport = arguments.transport,
                                 .fan_out = arguments.fan_out,
                                 .token = access.token,
                                 .timeout = access.timeout,
                                 .connect_timeout = access.timeout,
                                 .drain_timeout = arguments.drain_timeout,
                                 .force = arguments.force,
                                 .rollback = arguments.rollback,
                                 .before_commit = arguments.before_commit});
  Json served = Json::array();
  for (const EngineReport& engine : report.engines) {
    served.push_back({{"url", engine.name},
                      {"version", report.step},
                      {"transport", engine.transport},
                      {"bytes_sent", engine.bytes_sent},
                      {"source", engine.source.empty() ? Json() : Json(engine.source)},
                      {"seconds", report.serving_seconds}});
  }
  return served;
}

void print_served(const Json& engines, bool as_json) {
  if (as_json) {
    std::cout << dump_json(engines, 2) << '\n';
    return;
  }
  for (const Json& engine : engines) {
    std::cout << engine["url"].get<std::string>() << " serves step " << engine["version"];
    if (engine["transport"].is_null()) {
      std::cout << " (no transfer)\n";
      continue;
    }
    std::cout << std::fixed << std::setprecision(1) << " (";
    if (engine["source"].is_null()) {
      std::cout << engine["bytes_sent"].get<double>() / 1e6 << " MB";
    } else {
      std::cout << "from " << engine["source"].get<std::string>();
    }
    std::cout << " over " << engine["transport"].get<std::string>() << " in "
              << std::setprecision(2) << engine["seconds"].get<double>() << " s)\n";
  }
}

}  // namespace weightsync::cli
