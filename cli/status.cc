// `weightsync status`: shows what each engine serves, once or as a live table.
#include <unistd.h>

#include <charconv>
#include <iomanip>
#include <iostream>
#include <set>

#include "cli/stores.h"
#include "sync/base/in_parallel.h"
#include "sync/engines/engine_control.h"
#include "trainer_side/gathered/stock/server.h"

namespace weightsync::cli {
namespace {

constexpr std::chrono::seconds kRefresh(1);

std::string age_of(const Json& update) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  return cat(std::fixed, std::setprecision(1), now.count() - update.at("time").get<double>(),
             " s ago");
}

// Describes how an engine lags behind the store or the folder that it follows. Returns "" if it
// follows none, or serves the newest version.
std::string lag_of(const Json& status) {
  const Json follow = status.value("follow", Json());
  if (follow.is_null() || follow.at("behind") == false) return "";
  const int64_t versions = follow.value("versions_behind", 0);
  return cat(versions == 0 ? "" : cat(versions, versions == 1 ? " version " : " versions "),
             "behind ",
             follow.at("awaited_step").is_null() || versions > 0
                 ? ""
                 : cat("step ", follow["awaited_step"], " of "),
             follow.at(follow.contains("store") ? "store" : "folder").get<std::string>(), ": ",
             follow.at("error").is_null() ? "loading it" : follow["error"].get<std::string>());
}

// A stock engine knows only the label that its last sender gave it.
Json stock_status(const EngineApi& http, const EngineIdentity& identity, Deadline deadline) {
  namespace stock = trainer_side::stock;
  const auto [label, is_paused] = identity.kind == EngineIdentity::kSglang
                                      ? stock::sglang_state(http, deadline)
                                      : stock::vllm_state(http, deadline);
  int64_t step = 0;
  const auto parsed = std::from_chars(label.data(), label.data() + label.size(), step);
  const bool is_step = parsed.ec == std::errc() && parsed.ptr == label.data() + label.size();
  const char* state = is_paused ? "paused" : "serving";
  return {{"state", label == stock::kIncomplete ? "incomplete" : state},
          {"stock", cat(identity.name(), " ", identity.release)},
          {"label", label},
          {"version", is_step ? Json(step) : Json()}};
}

std::string describe_stock(const Json& status) {
  const std::string state = status.at("state");
  return cat(state == "incomplete" ? "paused for an update that has not ended" : state, ", ",
             status.at("version").is_null() ? cat("weight version ", status.at("label"))
                                            : cat("step ", status["version"]),
             ". It is a stock ", status.at("stock").get<std::string>(),
             ", so its digest, its last update and its trainer are unknown");
}

std::string describe(const Json& status) {
  if (status.contains("error")) return cat("unreachable: ", status["error"].get<std::string>());
  if (status.contains("stock")) return describe_stock(status);
  std::ostringstream line;
  line << status.at("state").get<std::string>() << ", ";
  if (status.contains("relay")) line << "a relay with ";
  if (status.at("version").is_null()) {
    line << (status.contains("relay") ? "no version" : "the weights that it started with");
  } else {
    line << "step " << status["version"];
  }
  if (const Json& update = status.at("last_update"); !update.is_null()) {
    const std::string transport = update.at("transport");
    line << ", updated " << age_of(update) << (transport == "rollback" ? " by a " : " over ")
         << transport;
  }
  if (!status.at("staged").is_null())
    line << ", step " << status["staged"].at("version") << " is staged but not committed";
  if (status.at("ready") == false) line << ", not ready";
  if (status.at("trainer_connected") == true) line << ", a trainer is connected";
  const std::string lag = lag_of(status);
  if (!lag.empty()) {
    line << ", " << lag;
  } else if (const Json follow = status.value("follow", Json()); follow.contains("store")) {
    line << ", following " << follow["store"].get<std::string>()
         << (follow.at("is_empty") == true ? ", which has no version yet" : "");
  }
  if (const Json& error = status.at("last_error");
      !error.is_null() && !lag.ends_with(error.get<std::string>()))
    line << ". Last error: " << error.get<std::string>();
  return line.str();
}

Json status_of(const Address& address, const CallOptions& access) {
  const Deadline deadline = after(access.timeout);
  try {
    return ask(inspection_control(address, access.token), calls::kStatus, {}, deadline);
  } catch (const IsStock& stock) {
    return stock_status({address, access.token}, stock.identity(), deadline);
  }
}

Json statuses_of(const std::vector<Address>& addresses, const CallOptions& access) {
  Json all(addresses.size(), Json());
  in_parallel(addresses.size(), [&](size_t i) {
    try {
      all[i] = status_of(addresses[i], access);
      describe(all[i]);  // throws if a field is missing, so later code can rely on the fields
    } catch (const std::exception& error) {
      all[i] = {{"state", "unreachable"}, {"error", error.what()}};
    }
    all[i]["url"] = addresses[i].url();
  });
  return all;
}

// Versions are compared by digest, because step numbers can repeat.
void print_differences(const Json& all) {
  std::set<Json> contents;
  for (const Json& status : all) {
    if (status.contains("digest") && !status.contains("relay")) contents.insert(status["digest"]);
  }
  if (contents.size() > 1)
    std::cout << "The engines serve " << contents.size() << " different versions.\n";
}

std::vector<std::string> row_of(const Json& status) {
  const auto text = [&](const char* pointer) -> std::string {
    const Json::json_pointer at(pointer);
    if (!status.contains(at) || status[at].is_null()) return "-";
    return status[at].is_string() ? status[at].get<std::string>() : dump_json(status[at]);
  };
  const Json update = status.value("last_update", Json());
  std::string state = text("/state");
  if (state == "serving" && !lag_of(status).empty()) state = "behind";
  if (state == "serving" && status.value("ready", Json()) == false) state = "waiting";
  std::string error = text(status.contains("error") ? "/error" : "/last_error");
  if (error == "-") error = text("/follow/error");
  const char* trainer = status.value("trainer_connected", Json()) == true ? "yes" : "no";
  return {text("/url"),
          state,
          text("/version"),
          text("/digest").substr(0, 8),
          text("/staged/version"),
          update.is_null() ? "-" : age_of(update),
          text("/last_update/transport"),
          status.contains("stock") ? "-" : trainer,
          error.substr(0, 60)};
}

void print_table(const Json& all) {
  std::vector<std::vector<std::string>> rows{
      {"ENGINE", "STATE", "STEP", "CONTENT", "STAGED", "UPDATED", "OVER", "TRAINER", "ERROR"}};
  for (const Json& status : all) rows.push_back(row_of(status));
  std::vector<size_t> widths(rows.front().size());
  for (std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = printable(row[i]);
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  for (const std::vector<std::string>& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i)
      std::cout << row[i] << std::string(widths[i] + 2 - row[i].size(), ' ');
    std::cout << row.back() << '\n';
  }
  print_differences(all);
}

// Runs until a signal ends the program or stdout is closed.
int watch(const std::vector<Address>& addresses, bool as_json, const CallOptions& access) {
  while (std::cout) {
    const Clock::time_point next = Clock::now() + kRefresh;
    const Json all = statuses_of(addresses, access);
    if (as_json) {
      std::cout << dump_json(all) << '\n';
    } else {
      std::cout << (isatty(STDOUT_FILENO) != 0 ? "\x1b[H\x1b[2J" : "\n");
      print_table(all);
    }
    std::cout.flush();
    std::this_thread::sleep_until(next);
  }
  return 0;
}

}  // namespace

int status(const StatusArguments& arguments, const CallOptions& access) {
  if (std::ranges::any_of(arguments.urls, names_a_store)) {
    if (arguments.urls.size() > 1 || arguments.watches)
      throw Error("a store is shown alone, with no engine and no --watch");
    return show_store(arguments.urls.front(), access, arguments.as_json);
  }
  std::vector<Address> addresses(arguments.urls.size());
  std::ranges::transform(arguments.urls, addresses.begin(), Address::parse);
  if (arguments.watches) return watch(addresses, arguments.as_json, access);
  const Json all = statuses_of(addresses, access);
  if (arguments.as_json) {
    std::cout << dump_json(all, 2) << '\n';
  } else {
    for (const Json& status : all)
      std::cout << printable(cat(status["url"].get<std::string>(), "  ", describe(status))) << '\n';
    print_differences(all);
  }
  const auto is_unhealthy = [&](const Json& status) {
    return status["state"] == "unreachable" || status["state"] == "broken" ||
           status["state"] == "incomplete" ||
           (status.contains("follow") && !status["follow"]["error"].is_null()) ||
           (arguments.needs_version && status["version"].is_null());
  };
  return std::any_of(all.begin(), all.end(), is_unhealthy) ? 1 : 0;
}

}  // namespace weightsync::cli
