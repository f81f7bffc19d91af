// `weightsync doctor`: runs the checks in checkup.h, and prints their findings.
#include <iomanip>
#include <iostream>

#include "cli/checkup.h"
#include "sync/base/in_parallel.h"
#include "sync/base/json.h"
#include "sync/base/progress.h"

namespace weightsync::cli {

int doctor(const std::vector<std::string>& urls, const CallOptions& access, bool as_json) {
  constexpr std::array kVerdicts{"works", "missing", "fails"};  // in the order of the enum
  std::vector<Address> addresses(urls.size());
  std::ranges::transform(urls, addresses.begin(), Address::parse);
  std::vector<std::vector<Finding>> all(1 + urls.size());
  {
    const Progress progress("Checking");
    const Machine machine = check_machine();
    all[0] = machine.findings;
    in_parallel(urls.size(),
                [&](size_t i) { all[1 + i] = check_engine(addresses[i], access, machine); });
  }
  Json listed = Json::array();
  std::ostringstream shown;
  bool ok = true;
  for (size_t i = 0; i < all.size(); ++i) {
    const std::string subject = i == 0 ? "this machine" : addresses[i - 1].url();
    shown << (i == 0 ? "" : "\n") << subject << '\n' << std::left;
    for (const auto& [check, verdict, text, fix] : all[i]) {
      ok = ok && verdict != Finding::kFails;
      listed.push_back({{"subject", subject},
                        {"check", check},
                        {"verdict", kVerdicts[verdict]},
                        {"text", text},
                        {"fix", fix}});
      shown << "  " << std::setw(9) << kVerdicts[verdict] << std::setw(15) << check
            << printable(text) << '\n';
      if (!fix.empty()) shown << std::string(26, ' ') << fix << ".\n";
    }
  }
  std::cout << (as_json ? dump_json(listed, 2) + "\n" : shown.str());
  return ok ? 0 : 1;
}

}  // namespace weightsync::cli
