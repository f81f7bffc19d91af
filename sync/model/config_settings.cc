#include "sync/model/config_settings.h"

#include <map>
#include <regex>
#include <span>

namespace weightsync {
namespace {

// The settings that never affect the logits. Any other setting is compared, so a difference in a
// new setting is refused rather than overlooked.
constexpr const char* kInertEverywhere =
    // Descriptions of the model, and what the tensors' shapes show.
    "_.*|architectures|auto_map|.*_version|name_or_path|custom_pipelines|task_specific_params|"
    "finetuning_task|tokenizer_class|transformers\\.js_config|transformers_weights|unsloth_.*|"
    "is_encoder_decoder|id2label|label2id|num_labels|problem_type|vocab_size|"
    // Dtypes, quantisation and tying.
    ".*dtype|use_bfloat16|bf16|fp16|fp32|.*_in_fp32|reorder_and_upcast_attn|quantization_config|"
    "compression_config|tie_.*|"
    // Which kernels run, and what a forward pass returns.
    ".*_implementation|use_flash_att.*|use_.*kernels?|use_.*mambapy|use_associative_scan|"
    "chunk_size_feed_forward|pretraining_tp|ep_size|base_model_.*_plan|gradient_checkpointing|"
    "torchscript|tf_legacy_loss|use_cache|return_dict|num_logits_to_keep|"
    "output_(attentions|hidden_states|router_logits|past)|"
    // Training and initialisation.
    ".*dropout.*|.*pdrop|.*layerdrop|.*drop_path.*|.*drop_rate|.*jitter.*|.*initializer.*|"
    "init_std|.*loss_(coef|coefficient|weight|alpha|factor)|seq_aux|ignore_index|"
    // Draft layers, which only speculative decoding runs.
    "num_nextn_predict_layers|(num_)?mtp.*|"
    // Length limits. A limit that scales RoPE is copied into the RoPE parameters, and compared
    // there.
    "(original_)?max_position_embeddings|n_positions|n_ctx|max_seq_len(gth)?|max_sequence_length|"
    "model_max_length|"
    // Defaults of generation.
    "(bos|eos|pad|sep|unk|decoder_start|forced_bos|forced_eos)_token_id|prefix|(max|min)_length|"
    "do_sample|early_stopping|num_beams|num_beam_groups|temperature|top_p|typical_p|"
    "(diversity|repetition|length|exponential_decay_length)_penalty|.*no_repeat_ngram_size|"
    "bad_words_ids|num_return_sequences|output_scores|return_dict_in_generate|"
    "remove_invalid_values|(begin_)?suppress_tokens";

// A regex for the model type, and a regex for the setting's name.
using SettingRule = std::pair<const char*, const char*>;

// Exceptions to kInertEverywhere: these settings do affect these models.
constexpr std::array<SettingRule, 3> kInertExceptions{{
    // These count their positions from the padding token's id.
    {".*roberta.*|altclip_text_model|bridgetower_text_model|camembert|clap_text_model|"
     "data2vec-text|esm|fsmt|ibert|kosmos_2.*text_model|layoutlmv3|lilt|longformer|luke|m2m_100|"
     "markuplm|mpnet|nllb-moe|prophetnet|seamless_m4t.*|speech_to_text|speecht5|trocr|xglm|xmod",
     "pad_token_id"},
    {"phimoe", "router_jitter_noise"},
    {"dory", "initializer_range"},
}};

// Settings that a config may have, and that transformers' forward pass does not read. Other engines
// may read them.
constexpr std::array<SettingRule, 6> kUnreadByTransformers{{
    {"gpt2", "summary_.*"},
    {"gpt_oss", "hidden_act"},
    {"gemma3_text", "attn_logit_softcapping"},
    {".*", "hidden_size|intermediate_size"},  // any effect of these shows in the tensors' shapes
    {"deepseek_v3", "qk_head_dim|num_key_value_heads"},
    {"llama|mistral|mixtral|qwen[23](_moe)?|gemma2?|gemma3_text|deepseek_v3|olmo2",
     "partial_rotary_factor"},
}};

// The length is limited because std::regex uses stack space for each character.
bool matches_name(const std::string& name, const std::regex& pattern) {
  constexpr size_t kLongestName = 100;
  return name.size() <= kLongestName && std::regex_match(name, pattern);
}

bool has_rule_for(std::span<const SettingRule> rules, const std::string& setting,
                  const std::string& model_type) {
  return std::ranges::any_of(rules, [&](const SettingRule& rule) {
    return matches_name(setting, std::regex(rule.second)) &&
           matches_name(model_type, std::regex(rule.first));
  });
}

// Removes the setting, and returns its value, or null.
Json take_setting(Json& settings, const std::string& name) {
  Json value = settings.value(name, Json());
  settings.erase(name);
  return value;
}

void normalise_one_rope(Json& rope) {
  if (const Json type = take_setting(rope, "type"); !rope.contains("rope_type"))
    rope["rope_type"] = type;
  Json& type = rope["rope_type"];
  if (type.is_null() || type == "mrope" || type == "axial") type = "default";
  if (type == "su") type = "longrope";
  const Json implied{{"beta_fast", 32}, {"beta_slow", 1}, {"truncate", true}};
  for (auto at = rope.begin(); at != rope.end();) {
    const bool is_implied = at->is_null() || implied.value(at.key(), Json()) == *at;
    at = is_implied ? rope.erase(at) : std::next(at);
  }
}

// If each layer type has its own RoPE parameters, those of full attention move to the top level,
// where transformers 4 has them.
void normalise_rope(Json& settings) {
  const bool is_mentioned = settings.contains("rope_scaling");
  const Json scaling = take_setting(settings, "rope_scaling");
  Json rope = take_setting(settings, kRope);
  if (scaling.is_object() && !scaling.empty()) rope = scaling;
  if (!rope.is_object()) rope = Json::object();
  for (const auto& item : rope.items()) {
    if (item.key().ends_with("_attention") && item.value().is_null())
      item.value() = {{"rope_type", "none"}};
  }
  if (const Json full = take_setting(rope, "full_attention"); full.is_object()) rope.update(full);

  const auto move_in = [&](const char* from, const char* to) {
    const Json value = take_setting(settings, from);
    if (!value.is_null()) rope.emplace(to, value);
  };
  for (const char* name : {"rotary_emb_base", "rope_theta", "global_rope_theta"})
    move_in(name, "rope_theta");
  for (const char* name : {"rotary_pct", "partial_rotary_factor"})
    move_in(name, "partial_rotary_factor");
  for (const char* name : {"rope_local_base_freq", "local_rope_theta"}) {
    const Json theta = take_setting(settings, name);
    if (!theta.is_null()) rope.emplace("sliding_attention", Json{{"rope_theta", theta}});
  }
  if (rope.empty() && !is_mentioned) return;

  for (Json& nested : rope) {
    if (nested.is_object()) normalise_one_rope(nested);
  }
  const auto is_top_level_value = [](const Json& value) {
    return !value.is_object() && !value.is_null();
  };
  if (rope.empty() || std::any_of(rope.begin(), rope.end(), is_top_level_value))
    normalise_one_rope(rope);
  settings[kRope] = std::move(rope);
}

void normalise_value(Json& value) {
  static const std::map<std::string, std::string> kSynonyms{
      {"swish", "silu"},
      {"gelu_new", "gelu_pytorch_tanh"},
      {"gelu_fast", "gelu_pytorch_tanh"},
      {"gelu_python", "gelu"},
      {"mamba", "linear_attention"},
      {"attention", "full_attention"},
      {"deepseek_sparse_attention", "indexed_attention"},
      {"qwen_sparse_attention", "indexed_attention"},
      {"minimax_m3_sparse", "indexed_attention"}};
  const auto synonym = value.is_string() ? kSynonyms.find(value) : kSynonyms.end();
  if (synonym != kSynonyms.end()) value = synonym->second;
  if (value.contains("__float__")) value = Json(value["__float__"]);
}

void add_lengths_to_rope(Json& rope, const Json& settings) {
  if (!rope.is_object()) return;
  for (Json& nested : rope) add_lengths_to_rope(nested, settings);
  const Json type = rope.value("rope_type", Json());
  const Json max_positions = settings.value("max_position_embeddings", Json());
  constexpr const char* kOriginal = "original_max_position_embeddings";
  const bool extends = type == "yarn" || type == "longrope";
  if (type == "dynamic" || (extends && !rope.contains("factor")))
    rope["max_position_embeddings"] = max_positions;
  if (!extends && type != "llama3") {
    rope.erase(kOriginal);
  } else if (settings.contains(kOriginal)) {
    rope[kOriginal] = settings[kOriginal];
  } else {
    rope.emplace(kOriginal, max_positions);
  }
}

void reset_unused_window(Json& settings) {
  const Json layers = settings.value("layer_types", Json());
  const auto is_full = [](const Json& type) { return type == "full_attention"; };
  const bool is_off = settings.value("use_sliding_window", Json()) == false;
  if (is_off || (layers.is_array() && std::all_of(layers.begin(), layers.end(), is_full)))
    settings["sliding_window"] = nullptr;
  settings.erase("use_sliding_window");
  if (layers.is_array() || is_off) settings.erase("max_window_layers");
  if (layers.is_array()) settings.erase("sliding_window_pattern");
}

void reset_unused_rope(Json& rope, const Json& layers) {
  if (!rope.contains("sliding_attention") || !layers.is_array()) return;
  const auto has = [&](const char* type) {
    return std::find(layers.begin(), layers.end(), type) != layers.end();
  };
  if (!has("sliding_attention")) {
    rope.erase("sliding_attention");
  } else if (!has("full_attention")) {
    rope = {{"sliding_attention", rope["sliding_attention"]}};
  }
}

}  // namespace

void normalise_spelling(Json& settings) {
  normalise_rope(settings);
  for (Json& value : settings) {
    normalise_value(value);
    if (value.is_array()) std::for_each(value.begin(), value.end(), normalise_value);
  }
}

bool is_inert(const std::string& setting, const std::string& model_type) {
  static const std::regex kEverywhere(kInertEverywhere);
  return matches_name(setting, kEverywhere) && !has_rule_for(kInertExceptions, setting, model_type);
}

bool is_unread_by_transformers(const std::string& setting, const std::string& model_type) {
  return has_rule_for(kUnreadByTransformers, setting, model_type);
}

std::string architecture_of(const std::string& model_type) {
  static const std::map<std::string, std::string> kAlike{
      {"mistral", "llama"}, {"ministral", "llama"}, {"kimik2", "deepseekv3"}};
  std::string name;
  for (const unsigned char c : model_type) {
    if (std::isalnum(c) != 0) name += static_cast<char>(std::tolower(c));
  }
  for (const std::string_view end : {"model", "text"}) {
    if (name.ends_with(end)) name.resize(name.size() - end.size());
  }
  return kAlike.contains(name) ? kAlike.at(name) : name;
}

void reset_unused(Json& settings) {
  reset_unused_window(settings);
  if (settings.contains(kRope)) {
    reset_unused_rope(settings[kRope], settings.value("layer_types", Json()));
    add_lengths_to_rope(settings[kRope], settings);
  }
  // A model that declares no head_dim uses hidden_size / num_attention_heads.
  const Json width = settings.value("hidden_size", Json());
  const Json heads = settings.value("num_attention_heads", Json());
  if (width.is_number() && heads.is_number() && settings.value("head_dim", Json()).is_null() &&
      heads != 0) {
    const double quotient = width.get<double>() / heads.get<double>();
    settings["head_dim"] = static_cast<int64_t>(std::clamp(quotient, -1e18, 1e18));
  }
}

}  // namespace weightsync
