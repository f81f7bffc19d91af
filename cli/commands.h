// The commands that need no PyTorch. Each prints its result and returns the exit status, or throws.
#pragma once

#include <string>
#include <vector>

#include "sync/token.h"

namespace weightsync::cli {

/// How to reach engines.
struct Access {
  Token token;
  double timeout = 60;
};

struct PushArguments {
  std::string folder;
  std::vector<std::string> urls;
  std::string transport = "auto";
  bool force = false;
};
int push(const PushArguments& arguments, const Access& access);

int status(const std::vector<std::string>& urls, bool as_json, const Access& access);

/// Of one or two folders or URLs.
int verify(const std::vector<std::string>& subjects, const Access& access);

/// `text` with the control characters that would act on a terminal spelt out.
std::string printable(std::string_view text);

}  // namespace weightsync::cli
