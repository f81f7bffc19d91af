#include "sync/model/conversions.h"

#include "sync/base/json.h"

namespace weightsync {
namespace {

bool stays_in_bounds(const Move& move) {
  int64_t slack = element_count(move.shape) - 1 - move.origin;
  if (move.origin < 0 || slack < 0 || move.strides.size() != move.box.extents.size()) return false;
  for (size_t d = 0; d < move.strides.size(); ++d) {
    const int64_t steps = move.box.extents[d] - 1;
    if (steps < 0 || (steps > 0 && (move.strides[d] < 1 || move.strides[d] > slack / steps)))
      return false;
    slack -= steps * move.strides[d];
  }
  return true;
}

// Returns true if no two elements of the box map to one position, because each stride exceeds the
// span of all smaller strides.
bool has_no_overlap(const Move& move) {
  std::multimap<int64_t, int64_t> steps;
  for (size_t d = 0; d < move.strides.size(); ++d) {
    if (move.box.extents[d] > 1) steps.emplace(move.strides[d], move.box.extents[d] - 1);
  }
  int64_t reach = 0;
  for (const auto& [stride, count] : steps) {
    if (stride <= reach) return false;
    reach += stride * count;
  }
  return true;
}

Conversions::Rearranged rearranged_from(const std::string& name, const Json& json) {
  Conversions::Rearranged rearranged{shape_from(json.at("shape"))};
  for (const Json& row : json.at("moves")) {
    const Move& move = rearranged.moves.emplace_back(
        Move{row.at(0), shape_from(row.at(1)), {row.at(2), row.at(3)}, row.at(4), row.at(5)});
    if (rearranged.shape.empty() || !fits(move.box, rearranged.shape) || !stays_in_bounds(move) ||
        !has_no_overlap(move))
      throw Error(cat("a part of ", name, " does not fit ", move.name));
  }
  return rearranged;
}

}  // namespace

Json conversions_json(const SharedConversions& conversions) {
  if (!conversions) return nullptr;
  Json rearranged = Json::object();
  for (const auto& [from, entry] : conversions->rearranged) {
    Json moves = Json::array();
    for (const auto& [name, shape, box, origin, strides] : entry.moves)
      moves.push_back(Json::array({name, shape, box.offsets, box.extents, origin, strides}));
    rearranged[from] = {{"shape", entry.shape}, {"moves", std::move(moves)}};
  }
  Json in_fp32 = Json::object();
  for (const auto& [dtype, names] : conversions->in_fp32) in_fp32[name_of(dtype)] = names;
  return {{"holder", conversions->holder == Conversions::kDict ? "dict" : "module"},
          {"renamed", conversions->renamed},
          {"rearranged", std::move(rearranged)},
          {"linears", conversions->linears},
          {"in_fp32", std::move(in_fp32)},
          {"adapters", conversions->adapters},
          {"wrappers", conversions->wrappers}};
}

SharedConversions conversions_from(const Json& json) {
  if (json.is_null()) return nullptr;
  const auto conversions = std::make_shared<Conversions>();
  conversions->holder = json.at("holder") == "dict" ? Conversions::kDict : Conversions::kModule;
  json.at("renamed").get_to(conversions->renamed);
  for (const auto& [name, entry] : json.at("rearranged").items())
    conversions->rearranged[name] = rearranged_from(name, entry);
  json.at("linears").get_to(conversions->linears);
  const Json in_fp32 = json.value("in_fp32", Json::object());
  for (const auto& [dtype, names] : in_fp32.items())
    names.get_to(conversions->in_fp32[dtype_from(dtype)]);
  conversions->adapters = json.value("adapters", std::set<std::string>());
  json.at("wrappers").get_to(conversions->wrappers);
  conversions->hash = Hasher().add(dump_json(json)).hex();
  return conversions;
}

}  // namespace weightsync
