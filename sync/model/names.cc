#include "sync/model/names.h"

#include <algorithm>
#include <set>

#include "sync/base/error.h"

namespace weightsync {
namespace {

using Segments = std::vector<std::string>;

Segments split(const std::string& key) {
  Segments segments(1);
  for (const char c : key) {
    if (c == '.') {
      segments.emplace_back();
    } else {
      segments.back() += c;
    }
  }
  return segments;
}

std::string join(Segments::const_iterator begin, Segments::const_iterator end) {
  std::string name;
  for (auto at = begin; at != end; ++at) name += (at == begin ? "" : ".") + *at;
  return name;
}

bool strip_common(std::vector<Segments>& all, const Segments& prefix) {
  const auto leads = [&](const Segments& segments) {
    return segments.size() > prefix.size() &&
           std::equal(prefix.begin(), prefix.end(), segments.begin());
  };
  if (all.empty() || !std::ranges::all_of(all, leads)) return false;
  for (Segments& segments : all)
    segments.erase(segments.begin(), segments.begin() + std::ssize(prefix));
  return true;
}

bool is_wrapper(const std::string& segment) {
  return segment == "_fsdp_wrapped_module" || segment == "_checkpoint_wrapped_module" ||
         segment == "_orig_mod";
}

// A PEFT layer holds only its base layer and its factors. So a `base_layer` that has a sibling is
// the user's own module, and keeps its name.
void strip_base_layers(std::vector<Segments>& all) {
  std::set<std::string> with_siblings;
  for (const Segments& segments : all) {
    for (auto at = segments.begin(); at != segments.end(); ++at) {
      if (*at != "base_layer") with_siblings.insert(join(segments.begin(), at));
    }
  }
  for (Segments& segments : all) {
    for (auto at = std::ssize(segments) - 2; at >= 0; --at) {
      const auto segment = segments.begin() + at;
      if (*segment == "base_layer" && !with_siblings.contains(join(segments.begin(), segment)))
        segments.erase(segment);
    }
  }
}

bool is_factor(const std::string& segment) {
  return segment == "lora_A" || segment == "lora_B" || segment == "lora_embedding_A" ||
         segment == "lora_embedding_B";
}

}  // namespace

std::vector<std::string> clean_names(const std::vector<std::string>& keys,
                                     std::string_view remedy) {
  std::vector<Segments> all;
  for (const std::string& key : keys) {
    std::erase_if(all.emplace_back(split(key)), is_wrapper);
    if (std::ranges::any_of(all.back(), is_factor)) {
      throw Error(cat(key, " is a LoRA factor, and a name does not tell its scale. ", remedy));
    }
  }
  while (strip_common(all, {"module"}) || strip_common(all, {"base_model", "model"})) {
  }
  strip_base_layers(all);

  std::set<std::string> replaced;
  for (Segments& segments : all) {
    const auto at = std::ranges::find(segments, "modules_to_save");
    if (segments.end() - at < 3) continue;
    replaced.insert(join(segments.begin(), at));
    segments.erase(at, at + 2);
  }
  std::vector<std::string> names;
  for (const Segments& segments : all) {
    const auto at = std::ranges::find(segments, "original_module");
    const bool stale = at != segments.end() && replaced.contains(join(segments.begin(), at));
    names.push_back(stale ? "" : join(segments.begin(), segments.end()));
  }
  return names;
}

}  // namespace weightsync
