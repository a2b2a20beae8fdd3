#include "runtime/spec/mtp.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace lockstep {
namespace {

// With DSA it must choose its own keys, since no other layer runs beside the head.
bool SuitsTheHead(const LayerSpec& layer) {
  if (const Gqa* gqa = layer.Find<Gqa>()) return gqa->window == 0;
  const Mla* mla = layer.Find<Mla>();
  return mla != nullptr && (mla->top_k == 0 || mla->indexer);
}

}  // namespace

absl::Status RefuseMtp(const std::string& why) {
  return Invalid(R"(--speculative-config: use "ngram" in place of "mtp", since %s)", why);
}

// config.json does not describe the head's layer. It has the sizes of the model's own.
absl::Status AddMtpHead(ModelSpec& spec) {
  if (spec.names.mtp == MtpLayout::kNone) {
    return RefuseMtp(absl::StrCat("no MTP head is served for ", spec.model_type));
  }
  if (spec.mtp_layers == 0) return RefuseMtp("config.json gives the model 0 MTP layers");
  const auto attention = std::ranges::find_if(spec.layers, SuitsTheHead);
  if (attention == spec.layers.end()) {
    return RefuseMtp("config.json has no layer of full attention for the head to be like");
  }
  LayerSpec layer = *attention;
  if (const Moe* moe = spec.First<Moe>()) layer.ffn = *moe;
  spec.mtp = {std::move(layer)};
  return absl::OkStatus();
}

MtpNames MtpNamesOf(const ModelSpec& spec) {
  if (spec.names.mtp == MtpLayout::kModule) {
    return {.prefix = "mtp.",
            .layer = "mtp.layers.0.",
            .embedding_norm = "mtp.pre_fc_norm_embedding",
            .hidden_norm = "mtp.pre_fc_norm_hidden",
            .projection = "mtp.fc",
            .final_norm = "mtp.norm"};
  }
  const std::string prefix = absl::StrCat("model.layers.", spec.num_layers(), ".");
  return {.prefix = prefix,
          .layer = prefix,
          .embedding_norm = prefix + "enorm",
          .hidden_norm = prefix + "hnorm",
          .projection = prefix + "eh_proj",
          .final_norm = prefix + "shared_head.norm",
          .repeated = {prefix + "embed_tokens", prefix + "shared_head.head"}};
}

}  // namespace lockstep
