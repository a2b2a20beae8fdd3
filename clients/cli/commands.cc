#include "clients/cli/commands.h"

#include <google/protobuf/util/json_util.h>

#include <cmath>
#include <cstdio>
#include <future>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "loaders/utf8.h"

namespace lockstep::cli {
namespace {

// Floats are printed with enough digits to parse back to the same bits.
absl::Status PrintJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
#if GOOGLE_PROTOBUF_VERSION >= 5026000
  options.always_print_fields_with_no_presence = true;
#else
  options.always_print_primitive_fields = true;
#endif
  std::string json;
  const auto status = google::protobuf::util::MessageToJsonString(message, &json, options);
  if (!status.ok()) return absl::InternalError(status.ToString());
  absl::PrintF("%s\n", json);
  return absl::OkStatus();
}

// Text, or ids from a model that has no tokenizer.
void PrintTokens(const v1::Completion& completion, bool as_text) {
  if (as_text) {
    absl::PrintF("%s", completion.text());
  } else {
    for (const int32_t id : completion.token_ids()) absl::PrintF("%d ", id);
  }
  if (!completion.finish_reason().empty()) absl::PrintF("\n");
  std::fflush(stdout);
}

}  // namespace

absl::Status Info(const Client& client, Format format) {
  LS_ASSIGN_OR_RETURN(const v1::ServerInfo info, client.Info());
  if (format == Format::kJson) return PrintJson(info);

  const auto line = [](const char* label, const auto&... parts) {
    absl::PrintF("%-24s%s\n", label, absl::StrCat(parts...));
  };
  const auto word = [](bool on) { return on ? "on" : "off"; };
  line("model", info.model(), " (", info.model_type(), ")");
  if (info.moe_layers() > 0) {
    line("experts", info.experts_per_token(), " of ", info.num_experts(), " in ", info.moe_layers(),
         " layers");
  }
  if (info.quantized_layers() > 0) {
    line("expert_quantization", info.expert_quantization(), " in ", info.quantized_layers(),
         " layers");
  }
  line("vocab_size", info.vocab_size(), info.has_tokenizer() ? "" : " (no tokenizer)");
  line("has_chat_template", info.has_chat_template() ? "yes" : "no");
  line("eos_token_ids", absl::StrJoin(info.eos_token_ids(), ", "));
  line("device", info.device());
  line("arithmetic", info.arithmetic());
  line("numerics_version", info.numerics_version());
  line("numerics_fingerprint", info.numerics_fingerprint());
  line("numerics", info.numerics());
  line("rl_mode", word(info.rl_mode()));
  line("dtype", info.precision().dtype());
  line("moe_gate_fp32", word(info.precision().moe_gate_fp32()));
  line("rope_fp32", word(info.precision().rope_fp32()));
  line("high_precision_norm", word(info.precision().high_precision_norm()));
  line("lm_head_fp32", word(info.precision().lm_head_fp32()));
  line("weight_version", Quoted(info.weight_version()));
  line("weight_hash", info.weight_hash());
  line("paused", word(info.paused()));
  for (const std::string& holder : info.pause_holders()) line("pause holder", Quoted(holder));
  if (!info.open_update_id().empty()) line("open update", Quoted(info.open_update_id()));
  line("max_model_len", info.max_model_len());
  line("max_num_seqs", info.max_num_seqs());
  line("max_num_batched_tokens", info.max_num_batched_tokens());
  line("KV cache", info.num_kv_blocks(), " blocks of ", info.block_size(), " tokens");
  line("prefix_caching", word(info.prefix_caching()));
  if (const v1::SpeculativeConfig& drafts = info.speculative_config(); drafts.method().empty()) {
    line("speculation", "off");
  } else {
    line("speculation", drafts.method(), ", up to ", drafts.num_speculative_tokens(),
         " draft tokens", drafts.adaptive() ? "" : ", not adaptive");
  }
  line("version", info.version());
  return absl::OkStatus();
}

absl::Status Generate(const Client& client, const Input& prompt, v1::GenerateRequest request,
                      Format format) {
  prompt.Into(request);
  LS_ASSIGN_OR_RETURN(const v1::ServerInfo info, client.Info());
  if (format == Format::kText && request.sampling().n() <= 1) {
    const auto print = [&](const v1::GenerateResponse& delta) {
      for (const v1::Completion& completion : delta.completions()) {
        PrintTokens(completion, info.has_tokenizer());
      }
    };
    const auto done = std::make_shared<std::promise<absl::Status>>();
    client.StartStream(request, print, [done](const absl::Status& end) { done->set_value(end); });
    return done->get_future().get();
  }
  LS_ASSIGN_OR_RETURN(const v1::GenerateResponse response, client.Generate(request));
  if (format == Format::kJson) return PrintJson(response);
  for (const v1::Completion& completion : response.completions()) {
    absl::PrintF("--- sample %d, seed %d, %s\n", completion.index(), completion.seed(),
                 completion.finish_reason());
    PrintTokens(completion, info.has_tokenizer());
  }
  return absl::OkStatus();
}

absl::Status GenerateChat(const Client& client, const std::string& text, const ChatInput& input,
                          const v1::GenerateRequest& request, Format format) {
  for (const std::string& given : {text, input.system.value_or(""), input.template_kwargs}) {
    if (ValidUtf8Length(given) < given.size()) return Invalid("%s is not UTF-8", Quoted(given));
  }
  nlohmann::ordered_json messages;
  if (input.system) messages.push_back({{"role", "system"}, {"content", *input.system}});
  messages.push_back({{"role", "user"}, {"content", text}});
  v1::Chat chat;
  chat.set_messages(messages.dump());
  chat.set_chat_template_kwargs(input.template_kwargs);
  LS_ASSIGN_OR_RETURN(const v1::TokenizeResponse prompt, client.Tokenize(chat));
  const Input ids{.token_ids = {prompt.token_ids().begin(), prompt.token_ids().end()}};
  return Generate(client, ids, request, format);
}

absl::Status Score(const Client& client, const Input& input, v1::ScoreRequest request,
                   Format format) {
  if (input.text.empty()) {
    request.mutable_token_ids()->Assign(input.token_ids.begin(), input.token_ids.end());
  } else {
    LS_ASSIGN_OR_RETURN(const v1::TokenizeResponse tokenized, client.Tokenize(input.text));
    *request.mutable_token_ids() = tokenized.token_ids();
  }
  LS_ASSIGN_OR_RETURN(const v1::ScoreResponse response, client.Score(request));
  if (format == Format::kJson) return PrintJson(response);

  LS_ASSIGN_OR_RETURN(const v1::ServerInfo info, client.Info());
  double total = 0;
  for (int i = 0; i < request.token_ids_size(); ++i) {
    std::string shown;
    if (info.has_tokenizer()) {
      LS_ASSIGN_OR_RETURN(const std::string text, client.TokenText(request.token_ids(i)));
      shown = "  " + Quoted(text);
    }
    const std::string logprob = i == 0 ? "" : absl::StrFormat("%.9g", response.logprobs(i - 1));
    absl::PrintF("%7d %16s%s\n", request.token_ids(i), logprob, shown);
    if (i > 0) total += response.logprobs(i - 1);
  }
  absl::PrintF("total %.6f over %d tokens; perplexity %.4f\n", total, response.logprobs_size(),
               std::exp(-total / std::max(response.logprobs_size(), 1)));
  return absl::OkStatus();
}

}  // namespace lockstep::cli
