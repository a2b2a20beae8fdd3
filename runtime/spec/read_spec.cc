#include "runtime/spec/read_spec.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/check.h"
#include "base/status.h"
#include "runtime/spec/family.h"

namespace lockstep {

// The build writes family_list.inc, with LS_FAMILY(NAME) for each file in families/.
#define LS_FAMILY(name)        \
  namespace families::name {   \
  extern const Family kFamily; \
  }
#include "family_list.inc"
#undef LS_FAMILY

namespace {

struct NamedFamily {
  std::string_view name;
  const Family* family;
};

#define LS_FAMILY(name) {#name, &families::name::kFamily},
constexpr NamedFamily kFamilies[] = {
#include "family_list.inc"  // NOLINT(readability-duplicate-include)
};
#undef LS_FAMILY

constexpr std::string_view kTextOnly = "_text";

// Null for a model that is not served.
const NamedFamily* FamilyOf(std::string_view model_type) {
  const bool text_only = model_type.ends_with(kTextOnly);
  if (text_only) model_type.remove_suffix(kTextOnly.size());
  const auto* found = std::ranges::find(kFamilies, model_type, &NamedFamily::name);
  if (found == std::end(kFamilies)) return nullptr;
  return !text_only || found->family->multimodal_architecture != nullptr ? found : nullptr;
}

void CheckArchitecture(const Config& json, const std::string& model_type, const Family& family) {
  const std::vector<std::string> given = json.Texts("architectures");
  const auto is_served = [&](const std::string& name) {
    return name == family.architecture ||
           (family.multimodal_architecture != nullptr && name == family.multimodal_architecture);
  };
  if (!given.empty() && std::ranges::none_of(given, is_served)) {
    json.Refuse("architectures", absl::StrCat(model_type, " is served as ", family.architecture));
  }
}

void CheckMoe(const Config& json, const ModelSpec& spec, const Moe& moe) {
  if (moe.experts > kMaxExperts) {
    json.Refuse(moe.experts_key, absl::StrCat("the limit is ", kMaxExperts, " a layer"));
  }
  if (moe.rule.top_k > moe.experts) {
    json.Refuse("num_experts_per_tok", absl::StrCat("there are only ", moe.experts, " experts"));
  }
  if (spec.quantization.experts.encoding == Encoding::kE2m1 &&
      (spec.hidden_size % kMxBlock != 0 || moe.width % kMxBlock != 0)) {
    json.Refuse(spec.names.transposed_experts ? "quantization_config" : "expert_dtype",
                absl::StrCat("MXFP4 needs hidden_size and ", moe.width_key, " to be multiples of ",
                             kMxBlock));
  }
}

// About a sublayer's parameters over hidden_size. In a double, absurd sizes cannot wrap around to
// plausible ones.
double ParametersPerChannel(const Gqa& gqa) { return 4.0 * gqa.heads * gqa.head_dim; }
double ParametersPerChannel(const Mla& mla) {
  return 4.0 * mla.heads * (mla.qk_head_dim() + mla.v_head_dim);
}
double ParametersPerChannel(const CompressedAttention& mixer) {
  return 4.0 * mixer.heads * mixer.head_dim;
}
double ParametersPerChannel(const GatedDeltaNet& net) {
  return 2.0 * net.key_heads * net.key_dim + 3.0 * net.value_heads * net.value_dim;
}
double ParametersPerChannel(const Mlp& mlp) { return 3.0 * mlp.width; }
double ParametersPerChannel(const Moe& moe) {
  return 3.0 * moe.shared_width + 3.0 * moe.experts * moe.width;
}

void CheckLimits(const Config& json, const ModelSpec& spec) {
  if (spec.vocab_size > kMaxVocabulary) {
    json.Refuse("vocab_size", absl::StrCat("the limit is ", kMaxVocabulary));
  }
  const RoutesShape routes = spec.routes();
  const auto per_channel = [](const auto& part) { return ParametersPerChannel(part); };
  double parameters = 0;
  for (const LayerSpec& layer : spec.layers) {
    parameters += (std::visit(per_channel, layer.mixer) + std::visit(per_channel, layer.ffn)) *
                  spec.hidden_size;
    if (const Moe* moe = layer.Find<Moe>()) {
      LS_CHECK(moe->experts == routes.experts && moe->rule.top_k == routes.top_k);
      CheckMoe(json, spec, *moe);
    }
  }
  if (parameters > 1e13 || static_cast<double>(routes.experts) * spec.num_layers() > 1e6) {
    json.Refuse("num_hidden_layers",
                "with these sizes the model passes the limit of 10^13 parameters or 10^6 experts");
  }
}

absl::Status AddEosTokens(const Config& json, ModelSpec& spec) {
  for (const int32_t id : json.Counts("eos_token_id")) {
    // An id beyond the vocabulary is never sampled. Small test models often keep one.
    if (id < spec.vocab_size && std::ranges::count(spec.eos_token_ids, id) == 0) {
      spec.eos_token_ids.push_back(id);
    }
  }
  return json.status();
}

}  // namespace

bool HasFamily(std::string_view model_type) { return FamilyOf(model_type) != nullptr; }

std::string ModelTypes() {
  const auto append = [](std::string* out, const NamedFamily& one) { out->append(one.name); };
  return absl::StrJoin(kFamilies, ", ", append);
}

absl::StatusOr<ModelSpec> ParseModelSpec(const Config& json) {
  const std::string model_type = json.Text("model_type");
  const NamedFamily* found = FamilyOf(model_type);
  if (found == nullptr) {
    json.Refuse("model_type", "the supported ones are " + ModelTypes());
    return json.status();
  }
  const Family& family = *found->family;
  CheckArchitecture(json, model_type, family);
  const bool multimodal = family.multimodal_architecture != nullptr && model_type == found->name;
  const Config text = multimodal ? json.Section("text_config") : json;
  const std::string activation = text.Text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    text.Refuse("hidden_act", "only \"silu\" is supported");
  }
  LS_RETURN_IF_ERROR(json.status());
  ModelSpec spec = family.read(text);
  spec.model_type = found->name;
  spec.architecture = family.architecture;
  if (multimodal) spec.tied_embeddings = json.Flag("tie_word_embeddings", spec.tied_embeddings);
  spec.quantization = ReadQuantizationConfig(json.Has("quantization_config") ? json : text,
                                             spec.names.transposed_experts);
  const std::string mtp_key =
      text.Spelling({"num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"});
  if (text.Has(mtp_key)) spec.mtp_layers = text.Count(mtp_key, 0);
  LS_RETURN_IF_ERROR(json.status());
  CheckLimits(text, spec);
  LS_RETURN_IF_ERROR(AddEosTokens(text, spec));
  LS_RETURN_IF_ERROR(AddEosTokens(json, spec));
  return spec;
}

absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& folder) {
  LS_ASSIGN_OR_RETURN(const Config json, Config::Read(folder / "config.json"));
  LS_ASSIGN_OR_RETURN(ModelSpec spec, ParseModelSpec(json));
  // A broken link is an error, or samples would silently run past the tokens that end them.
  if (const auto path = folder / "generation_config.json"; exists(symlink_status(path))) {
    LS_ASSIGN_OR_RETURN(const Config generation, Config::Read(path));
    LS_RETURN_IF_ERROR(AddEosTokens(generation, spec));
  }
  return spec;
}

RegisteredClass TokenizerClassOf(const std::string& model_type) {
  const NamedFamily* found = FamilyOf(model_type);
  return found != nullptr ? found->family->tokenizer : RegisteredClass();
}

}  // namespace lockstep
