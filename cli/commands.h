// The commands that need no PyTorch. Each prints its result and returns the exit status, or throws.
#pragma once

#include <string>
#include <vector>

namespace weightsync::cli {

struct PushArguments {
  std::string folder;
  std::vector<std::string> urls;
  std::string transport = "auto";
  double timeout = 60;
  bool force = false;
};
int push(const PushArguments& arguments);

int status(const std::vector<std::string>& urls, bool as_json, double timeout);

/// Of one or two folders or URLs.
int verify(const std::vector<std::string>& subjects, double timeout);

/// `text` with the control characters that would act on a terminal spelt out.
std::string printable(std::string_view text);

}  // namespace weightsync::cli
