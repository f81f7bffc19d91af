#include <future>
#include <iomanip>
#include <iostream>

#include "cli/commands.h"
#include "sync/engine_control.h"

namespace weightsync::cli {
namespace {

std::string describe(const Json& status) {
  std::ostringstream line;
  line << std::fixed << std::setprecision(1) << status.at("state").get<std::string>() << ", ";
  if (status.at("version").is_null()) {
    line << "the weights that it started with";
  } else {
    line << "step " << status["version"];
  }
  if (const Json& update = status.at("last_update"); !update.is_null()) {
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    line << ", updated " << now.count() - update.at("time").get<double>() << " s ago over "
         << update.at("transport").get<std::string>();
  }
  if (status.at("trainer_connected") == true) line << ", a trainer is connected";
  if (!status.at("last_error").is_null())
    line << ". Last error: " << status["last_error"].get<std::string>();
  return line.str();
}

// The engine's status, and the same as a line of text.
std::pair<Json, std::string> ask(const Address& address, const Access& access) {
  try {
    const Json status = engine_control(address, access.token)("", nullptr, after(access.timeout));
    return {status, describe(status)};
  } catch (const std::exception& error) {
    return {{{"state", "unreachable"}, {"error", error.what()}},
            cat("unreachable: ", error.what())};
  }
}

}  // namespace

int status(const std::vector<std::string>& urls, bool as_json, const Access& access) {
  std::vector<std::future<std::pair<Json, std::string>>> answers;
  answers.reserve(urls.size());
  for (const std::string& url : urls)
    answers.push_back(std::async(std::launch::async, ask, Address::parse(url), access));
  Json all = Json::array();
  bool well = true;
  for (size_t i = 0; i < urls.size(); ++i) {
    auto [status, line] = answers[i].get();
    const std::string url = Address::parse(urls[i]).url();
    status["url"] = url;
    well = well && status["state"] != "unreachable" && status["state"] != "broken";
    all.push_back(status);
    if (!as_json) std::cout << printable(cat(url, "  ", line)) << '\n';
  }
  if (as_json) std::cout << dump_json(all, 2) << '\n';
  return well ? 0 : 1;
}

}  // namespace weightsync::cli
