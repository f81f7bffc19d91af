#include <iomanip>
#include <iostream>
#include <regex>

#include "cli/source.h"
#include "sync/engine_control.h"

namespace weightsync::cli {

bool is_url(const std::string& subject) {
  return !std::filesystem::exists(subject) &&
         std::regex_search(subject, std::regex("://|:[0-9]+(/v1)?/?$"));
}

int push(const PushArguments& arguments, const Access& access) {
  const Source source = is_url(arguments.source)
                            ? source_at(Address::parse(arguments.source), access)
                            : source_in(arguments.source);
  const Address first = Address::parse(arguments.urls.front());
  Json slots;
  try {
    slots = await_slots(engine_control(first, access.token), after(access.timeout));
  } catch (const std::exception& error) {
    throw restated(error, cat("cannot push to ", first.url(), ": "));
  }
  const Report report = push_to(source, slots,
                                {.urls = arguments.urls,
                                 .transport = arguments.transport,
                                 .token = access.token,
                                 .timeout = access.timeout,
                                 .connect_timeout = access.timeout,
                                 .force = arguments.force,
                                 .rolls_back = arguments.rolls_back});
  for (const EngineReport& engine : report.engines) {
    std::cout << engine.name << " serves step " << report.step << std::fixed << std::setprecision(1)
              << " (" << static_cast<double>(engine.bytes_sent) / 1e6 << " MB over "
              << engine.transport << " in " << std::setprecision(2) << report.serving_seconds
              << " s)\n";
  }
  return 0;
}

}  // namespace weightsync::cli
