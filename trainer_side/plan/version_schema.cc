#include "trainer_side/plan/version_schema.h"

#include "sync/base/error.h"
#include "trainer_side/plan/fp8_scales.h"
#include "trainer_side/plan/precision.h"

namespace weightsync::trainer_side {
namespace {

template <typename Map>
const Map::mapped_type* find_in(const Map& map, const std::string& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

// Builds a schema from the model's tensors, which are added in order. It records a boundary
// wherever no rearranged tensor is still waiting for a part.
class Builder {
 public:
  Builder(const SharedConversions& conversions, const Scales& scales)
      : conversions_(conversions ? *conversions : none_), scales_(scales) {
    schema_.conversions = conversions;
  }

  void add(const TensorInfo& source) {
    if (open_ == 0) schema_.boundaries.push_back({schema_.uses.size(), schema_.manifest.size()});
    schema_.uses.emplace_back();
    TensorInfo whole = source;
    whole.names.clear();
    for (const std::string& name : source.names) {
      if (const auto* rearranged = find_in(conversions_.rearranged, name)) {
        add_moves(name, source, *rearranged);
      } else {
        const std::string* renamed = find_in(conversions_.renamed, name);
        whole.names.push_back(renamed != nullptr ? *renamed : name);
      }
    }
    if (!whole.names.empty()) schema_.uses.back().push_back({add_target(std::move(whole))});
  }

  VersionSchema finish() {
    for (const auto& [name, target] : targets_) {
      if (target.missing != 0) throw misfit(name, "is made of tensors of which some are missing");
    }
    check_names(schema_.manifest);
    schema_.boundaries.push_back({schema_.uses.size(), schema_.manifest.size()});
    return std::move(schema_);
  }

 private:
  struct Target {
    size_t index = 0;
    int64_t missing = 0;  // elements
  };

  static Error misfit(const std::string& name, const std::string& how) {
    return {Error::kMismatch, cat(name, " ", how)};
  }

  size_t add_target(TensorInfo info) {
    const size_t index = schema_.manifest.size();
    const std::optional<TensorInfo> scales = scales_for(info, scales_);
    schema_.blocks.push_back(scales ? blocks_of(info, *scales) : Blocks());
    if (scales) info.dtype = DType::kF8E4M3;
    schema_.manifest.push_back(std::move(info));
    if (!scales) return index;
    schema_.blocks.emplace_back();
    schema_.manifest.push_back(*scales);
    return index;
  }

  void add_moves(const std::string& name, const TensorInfo& source,
                 const Conversions::Rearranged& rearranged) {
    if (source.shape != rearranged.shape)
      throw misfit(name,
                   cat("is ", to_string(source.shape), ", not ", to_string(rearranged.shape)));
    for (const Move& move : rearranged.moves) {
      const auto [found, is_new] = targets_.try_emplace(move.name);
      auto& [index, missing] = found->second;
      if (is_new) {
        index = add_target({{move.name}, move.shape, source.dtype, source.role, source.is_kept});
        missing = element_count(move.shape);
        ++open_;
      }
      TensorInfo& target = schema_.manifest[index];
      const bool converts =
          is_castable(source.dtype) && (is_castable(target.dtype) || schema_.has_scales(index));
      missing -= element_count(move.box.extents);
      if (target.shape != move.shape || missing < 0 || (target.dtype != source.dtype && !converts))
        throw misfit(name, cat("does not fit the other parts of ", move.name));
      if (converts && !schema_.has_scales(index) && target.dtype != source.dtype)
        target.dtype = DType::kF32;
      target.is_kept = target.is_kept && source.is_kept;
      if (schema_.has_scales(index)) schema_.manifest[index + 1].is_kept = target.is_kept;
      if (missing == 0) --open_;
      schema_.uses.back().push_back({index, &move});
    }
  }

  const Conversions none_;
  const Conversions& conversions_;
  const Scales& scales_;
  VersionSchema schema_;
  std::map<std::string, Target> targets_;  // the tensors that moves write
  int64_t open_ = 0;                       // targets that still lack a part
};

VersionSchema build(const Model& model, const SharedConversions& conversions,
                    const Scales& scales) {
  Builder builder(conversions, scales);
  for (const ModelTensor& tensor : model.tensors) builder.add(tensor.info);
  return builder.finish();
}

// Uses the engine's FP8 scales if it has any, and otherwise those that the dtype option asks for.
VersionSchema build(const Model& model, const SharedConversions& conversions,
                    const Manifest& engine, const Encoding& encoding) {
  VersionSchema plain = build(model, conversions, {});
  Scales scales = scales_among(engine, plain.manifest);
  if (scales.empty() && encoding.dtype == DType::kF8E4M3)
    scales = scales_of_linears(plain.manifest, model.conversions, encoding.per_channel);
  return scales.empty() ? plain : build(model, conversions, scales);
}

SharedSchema with_hash(VersionSchema schema) {
  Hasher hasher;
  hasher.add(manifest_hash(schema.manifest))
      .add(schema.conversions ? schema.conversions->hash : "");
  schema.hash = hasher.hex();
  return std::make_shared<const VersionSchema>(std::move(schema));
}

std::optional<DType> cast_of(const Encoding& encoding) {
  return encoding.dtype == DType::kF8E4M3 ? std::nullopt : encoding.dtype;
}

std::set<size_t> in_fp32_under(const Encoding& encoding, const Model& model,
                               const VersionSchema& schema) {
  std::set<size_t> kept = kept_in_fp32(model, schema, cast_of(encoding));
  for (size_t i = 0; i < schema.manifest.size(); ++i) {
    if (encoding.in_fp32.contains(schema.manifest[i].name())) kept.insert(i);
  }
  return kept;
}

// Whether the model has a name that only the checkpoint layout has.
bool is_converted_already(const Model& model, const Conversions& conversions) {
  const auto names = positions_of(model.manifest());
  const auto tells = [&](const std::string& stored) {
    return names.contains(stored) && !conversions.renamed.contains(stored) &&
           !conversions.rearranged.contains(stored);
  };
  for (const auto& [name, rearranged] : conversions.rearranged) {
    if (std::ranges::any_of(rearranged.moves, tells, &Move::name)) return true;
  }
  return std::ranges::any_of(conversions.renamed,
                             [&](const auto& pair) { return tells(pair.second); });
}

std::optional<VersionSchema> schema_if_fitting(const Model& model,
                                               const SharedConversions& conversions,
                                               std::span<PlannedEngine* const> engines,
                                               const Encoding& encoding) {
  try {
    VersionSchema schema = build(model, conversions, engines.front()->tensors, encoding);
    match_engines(schema.manifest, model.conversions, engines);
    return schema;
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool is_dict(const SharedConversions& side) {
  return side && side->holder == Conversions::kDict;
}

// Returns the schema that the first engine may take instead of the model's own, if it fits.
std::optional<VersionSchema> other_schema(const Model& model,
                                          std::span<PlannedEngine* const> engines,
                                          const Encoding& encoding) {
  const SharedConversions& theirs = engines.front()->conversions;
  if (is_dict(theirs)) return schema_if_fitting(model, nullptr, engines, encoding);
  if (!theirs || is_converted_already(model, *theirs)) return std::nullopt;
  return schema_if_fitting(model, theirs, engines, encoding);
}

// Throws if a dict fits the engine both as it is and converted. A dict does not say whether it has
// the in-memory or the checkpoint layout, and the two may have the same names and shapes.
void refuse_ambiguity(const Model& model, std::span<PlannedEngine* const> engines, size_t index,
                      const Encoding& encoding) {
  const auto alone = engines.subspan(index, 1);
  if (!is_dict(model.conversions) && !is_dict(alone.front()->conversions)) return;
  const std::optional<VersionSchema> own =
      schema_if_fitting(model, model.conversions, alone, encoding);
  const std::optional<VersionSchema> other = other_schema(model, alone, encoding);
  if (!own || !other) return;
  for (const VersionSchema* schema : {&*own, &*other}) {
    for (const std::vector<VersionSchema::Use>& uses : schema->uses) {
      if (uses.empty() || uses.front().move == nullptr) continue;
      throw EngineMismatch(
          index, {Error::kMismatch,
                  cat(uses.front().move->name,
                      " has one layout in memory and another in a "
                      "checkpoint, and a dict does not tell which it has. Pass the module")});
    }
  }
}

}  // namespace

std::string Encoding::text() const {
  return cat(dtype ? name_of(*dtype) : "None", per_channel ? " per channel" : "");
}

void Encoding::check() const {
  if (dtype && !is_castable(*dtype) && dtype != DType::kF8E4M3)
    throw Error(cat("dtype must be F32, BF16 or F16, or F8_E4M3, not ", name_of(*dtype)));
}

SharedSchema own_schema(const Model& model, const Encoding& encoding) {
  return schema_for(model, {}, encoding);
}

SharedSchema schema_for(const Model& model, std::span<PlannedEngine* const> engines,
                        const Encoding& encoding) {
  for (PlannedEngine* engine : engines) engine->offer({});
  for (size_t i = 0; i < engines.size(); ++i) refuse_ambiguity(model, engines, i, encoding);
  VersionSchema schema = build(model, model.conversions,
                               engines.empty() ? Manifest() : engines.front()->tensors, encoding);
  try {
    match_engines(schema.manifest, model.conversions, engines);
  } catch (const EngineMismatch&) {
    std::optional<VersionSchema> other = other_schema(model, engines, encoding);
    if (!other) throw;
    schema = std::move(*other);
  }
  require_same_configs(model.config, engines);
  schema.config = model.config;
  schema.manifest = choose_dtypes(schema.manifest, engines, cast_of(encoding),
                                  in_fp32_under(encoding, model, schema));
  for (PlannedEngine* engine : engines) engine->offer(schema.manifest);  // in their final dtypes
  return with_hash(std::move(schema));
}

SharedSchema stored_schema(const Model& model, const SharedSchema& sent, const Encoding& encoding,
                           bool keeps_fp8) {
  const bool is_module = model.conversions && model.conversions->holder == Conversions::kModule;
  const SharedConversions& conversions = is_module ? model.conversions : sent->conversions;
  const auto hash_of = [](const SharedConversions& each) { return each ? each->hash : ""; };
  if (keeps_fp8 && !encoding.dtype && hash_of(conversions) == hash_of(sent->conversions))
    return sent;

  VersionSchema schema = build(model, conversions, {}, encoding);
  const std::optional<DType> commonest = commonest_dtype_in(*sent);
  const std::set<size_t> wide = kept_in_fp32(model, schema, commonest);
  for (size_t i = 0; i < schema.uses.size(); ++i) {
    for (const VersionSchema::Use& use : schema.uses[i]) {
      if (sent->uses[i].empty()) continue;
      TensorInfo& stored = schema.manifest[use.target];
      const size_t target = sent->uses[i].front().target;
      const TensorInfo& as_sent = sent->manifest[target];
      stored.role = as_sent.role;
      if (!is_castable(stored.dtype) || (stored.dtype == DType::kF32 && wide.contains(use.target)))
        continue;
      stored.dtype = sent->has_scales(target) ? commonest.value_or(stored.dtype) : as_sent.dtype;
    }
  }
  schema.manifest =
      choose_dtypes(schema.manifest, {}, cast_of(encoding), in_fp32_under(encoding, model, schema));
  const SharedSchema stored = with_hash(std::move(schema));
  return stored->hash == sent->hash ? sent : stored;
}

}  // namespace weightsync::trainer_side
