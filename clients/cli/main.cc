#include <CLI/CLI.hpp>
#include <cstdio>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/environment.h"
#include "base/status.h"
#include "clients/cli/commands.h"
#include "clients/cli/convert.h"

namespace lockstep::cli {
namespace {

// Decimal only: CLI11 would read 010 as octal, and wrap a negative seed around.
template <typename T>
T Parse(const std::string& flag, absl::string_view text) {
  T value{};
  bool parsed = false;
  if constexpr (std::is_floating_point_v<T>) {
    parsed = absl::SimpleAtof(text, &value);
  } else {
    parsed = absl::SimpleAtoi(text, &value);
  }
  if (parsed) return value;
  throw CLI::ValidationError(flag, Quoted(std::string(text)) + " is not a number that it can take");
}

// An option that sets a field of `message` only if it is given.
template <typename Message, typename T>
void AddField(CLI::App& command, const std::string& flag, Message& message, void (Message::*set)(T),
              const std::string& help) {
  const auto take = [=, &message](const std::string& text) {
    (message.*set)(Parse<T>(flag, text));
  };
  command.add_option_function<std::string>(flag, take, help)
      ->type_name(std::is_integral_v<T> ? "N" : "X");
}

// Takes "1,2,3", "1 2 3" or "[1, 2, 3]".
CLI::Option* AddIds(CLI::App& command, const std::string& flag, std::vector<int32_t>& ids,
                    const std::string& help) {
  const auto take = [=, &ids](const std::string& text) {
    for (const absl::string_view id :
         absl::StrSplit(text, absl::ByAnyChar("[], \t\r\n"), absl::SkipEmpty())) {
      ids.push_back(Parse<int32_t>(flag, id));
    }
  };
  return command.add_option_function<std::string>(flag, take, help)->type_name("1,2,3");
}

void AddInput(CLI::App& command, Input& input) {
  CLI::Option* text =
      command.add_option("text,--prompt", input.text, "Text, which is taken as it is");
  AddIds(command, "--token-ids,--prompt-token-ids", input.token_ids, "Tokens in place of text")
      ->excludes(text);
}

void AddDistribution(CLI::App& command, v1::SamplingParams& sampling) {
  using P = v1::SamplingParams;
  AddField(command, "--temperature", sampling, &P::set_temperature, "0 is greedy (1)");
  AddField(command, "--top-k", sampling, &P::set_top_k, "Keep this many tokens (0: all)");
  AddField(command, "--top-p", sampling, &P::set_top_p, "Keep this share of the probability (1)");
  AddField(command, "--min-p", sampling, &P::set_min_p,
           "Drop tokens under this share of the best (0)");
  AddField(command, "--repetition-penalty", sampling, &P::set_repetition_penalty, "1 is off");
  AddField(command, "--presence-penalty", sampling, &P::set_presence_penalty,
           "Subtracted for each token in the output (0)");
  AddField(command, "--frequency-penalty", sampling, &P::set_frequency_penalty,
           "The same, times the token's count (0)");
}

void AddSampling(CLI::App& command, v1::SamplingParams& sampling) {
  using P = v1::SamplingParams;
  AddField(command, "--max-tokens", sampling, &P::set_max_tokens, "The most tokens in a sample");
  AddDistribution(command, sampling);
  AddField(command, "--seed", sampling, &P::set_seed, "The first sample's seed (a fresh one)");
  AddField(command, "-n,--samples", sampling, &P::set_n, "Samples of each prompt");
}

template <typename T>
CLI::Option* AddNumber(CLI::App& command, const std::string& flag, T& target, T lowest, T highest,
                       const std::string& help) {
  const auto take = [=, &target](const std::string& text) {
    target = Parse<T>(flag, text);
    if (target >= lowest && target <= highest) return;
    throw CLI::ValidationError(flag, absl::StrCat("expected ", lowest, " to ", highest));
  };
  return command
      .add_option_function<std::string>(flag, take, absl::StrCat(help, " (", target, ")"))
      ->type_name(std::is_integral_v<T> ? "N" : "X");
}

void AddWorkload(CLI::App& command, Workload& load) {
  constexpr int kMost = 1 << 24;
  AddNumber(command, "--groups", load.groups, 1, kMost, "Prompts");
  AddNumber(command, "-n,--samples", load.group_size, 1, kMost, "Samples of each prompt");
  AddNumber(command, "--prompt-tokens", load.prompt_tokens, 1, kMost, "Tokens in a prompt");
  AddNumber(command, "--shared-tokens", load.shared_tokens, 0, kMost,
            "How many of those all prompts share");
  CLI::Option* prompts =
      command
          .add_option("--prompts", load.prompts_file,
                      "Texts in place of random tokens: one a line, or JSON Lines in a .jsonl")
          ->type_name("FILE")
          ->check([](const std::string& path) { return path.empty() ? "the path is empty" : ""; })
          ->excludes("--prompt-tokens", "--shared-tokens");
  command.add_flag("--chat", load.chat, "Each text is a user's message, for the chat template")
      ->needs(prompts);
  command
      .add_flag_callback(
          "--ignore-eos", [&load] { load.sampling.set_ignore_eos(true); },
          "Samples of those texts go on past end-of-sequence, as those of random tokens do")
      ->needs(prompts);
  AddNumber(command, "--output-tokens", load.output_tokens, 1, kMost, "The median output length");
  AddNumber(command, "--spread", load.spread, 0.0f, 4.0f,
            "The sigma of the log-normal output lengths; 0 makes them equal");
  AddNumber(command, "--concurrency", load.concurrency, 1, kMost, "Samples in flight");
  command.add_flag("--use-n", load.use_n, "Send a group as one request, with one length");
  AddDistribution(command, load.sampling);
  AddField(command, "--seed", load.sampling, &v1::SamplingParams::set_seed,
           "Decides the prompts, lengths and samples (a fresh one)");
}

// `command` must have its input already.
CLI::Option* AddChat(CLI::App& command, ChatInput& chat) {
  CLI::Option* flag =
      command.add_flag("--chat")
          ->description("The text is a user's message, for the model's chat template")
          ->disable_flag_override()
          ->excludes("--token-ids");
  command.add_option("--system", chat.system, "A system message before it")
      ->type_name("TEXT")
      ->needs(flag);
  command.add_option("--chat-template-kwargs", chat.template_kwargs, "Variables of the template")
      ->type_name("JSON")
      ->needs(flag);
  return flag;
}

void AddEndpoint(CLI::App& app, Endpoint& endpoint) {
  app.add_option("--server", endpoint.address, "The daemon (127.0.0.1:50051)")
      ->type_name("HOST:PORT")
      ->envname("LOCKSTEP_SERVER");
  app.add_flag("--tls", endpoint.tls, "Use TLS, and trust the system's roots");
  app.add_option("--tls-ca-file", endpoint.tls_ca_file, "Use TLS, and trust these roots")
      ->type_name("PEM")
      ->envname("LOCKSTEP_TLS_CA_FILE");
  app.add_option("--api-key-file", endpoint.api_key_file, "Holds the daemon's bearer token")
      ->type_name("FILE")
      ->envname("LOCKSTEP_API_KEY_FILE");
  app.add_option("--wait", endpoint.wait_seconds, "Wait this long for the daemon to start")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e6));
}

// It takes none of the other daemon's options, so that a key goes only where it was meant to.
CLI::Option* AddReplay(CLI::App& command, Endpoint& endpoint) {
  CLI::Option* replay =
      command
          .add_option("--replay", endpoint.address,
                      "Score on this daemon: a CPU one, started with the server's --arithmetic")
          ->type_name("HOST:PORT");
  command.add_flag("--replay-tls", endpoint.tls, "As --tls, for the replay")->needs(replay);
  command
      .add_option("--replay-tls-ca-file", endpoint.tls_ca_file, "As --tls-ca-file, for the replay")
      ->type_name("PEM")
      ->needs(replay);
  command
      .add_option("--replay-api-key-file", endpoint.api_key_file,
                  "As --api-key-file, for the replay")
      ->type_name("FILE")
      ->needs(replay);
  return replay;
}

// A misspelt one could send the key without TLS. The daemon's may stand in the same environment.
absl::Status CheckEndpointVariables() {
  return CheckVariables({"LOCKSTEP_SERVER", "LOCKSTEP_TLS_CA_FILE", "LOCKSTEP_API_KEY_FILE",
                         "LOCKSTEP_ADMIN_KEY_FILE", "LOCKSTEP_ALLOW_CONTROL_WITHOUT_ADMIN_KEY",
                         "LOCKSTEP_TLS_CERT_FILE", "LOCKSTEP_TLS_KEY_FILE", "LOCKSTEP_SSL_CERTFILE",
                         "LOCKSTEP_SSL_KEYFILE"})
      .status();
}

void AddConversion(CLI::App& command, ConvertOptions& options) {
  command.add_option("SRC", options.source, "A safetensors folder")->required();
  command.add_option("DST", options.destination, "A new or empty folder")->required();
  command.add_option("--aoa-config", options.config, "AOA statements, as JSON or as text")
      ->type_name("FILE")
      ->required();
  command.add_flag("--reverse", options.reverse, "Undo what the config does");
  command.add_option("--like", options.like, "For a reverse: a checkpoint with the result's sizes")
      ->type_name("FOLDER");
  command.add_flag("--dry-run", options.dry_run, "List the result's tensors, and write nothing");
  const auto take_degree = [&options](const std::string& text) {
    options.tp_degree = Parse<int>("--aoa-tp-degree", text);
    if (options.tp_degree >= 1 && options.tp_degree <= 1 << 16) return;
    throw CLI::ValidationError("--aoa-tp-degree", "expected 1 to 65536");
  };
  command.add_option_function<std::string>("--aoa-tp-degree", take_degree, "As for lockstepd (1)")
      ->type_name("N");
  AddNumber(command, "--max-shard-mb", options.shard_mb, 1, 1 << 24, "The size of a file");
}

int ExitCode(const absl::Status& status) {
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "lockstep: %s\n", status.message());
  return 1;
}

int Main(int argc, char** argv) {
  CLI::App app("Talks to a lockstepd, and converts checkpoints.", "lockstep");
  app.set_version_flag("--version", LOCKSTEP_VERSION);
  app.require_subcommand(1)->fallthrough();
  Endpoint endpoint;
  AddEndpoint(app, endpoint);
  bool json = false;
  app.add_flag("--json", json, "Print the result as one line of JSON");
  Input input;
  bool routes = false;

  CLI::App& generate = *app.add_subcommand("generate", "Stream a completion, or print several");
  v1::GenerateRequest request;
  v1::SamplingParams& sampling = *request.mutable_sampling();
  std::vector<std::string> stop;
  std::vector<int32_t> stop_ids;
  AddInput(generate, input);
  ChatInput chat;
  const CLI::Option& as_chat = *AddChat(generate, chat);
  AddSampling(generate, sampling);
  AddField(generate, "--min-tokens", sampling, &v1::SamplingParams::set_min_tokens,
           "Do not stop sooner");
  generate.add_option("--stop", stop, "A string that ends a sample; may be repeated")
      ->allow_extra_args(false);
  AddIds(generate, "--stop-token-ids", stop_ids, "Tokens that end a sample");
  generate.add_flag_callback(
      "--ignore-eos", [&] { sampling.set_ignore_eos(true); }, "Go on past end-of-sequence");
  AddField(generate, "--top-logprobs", request, &v1::GenerateRequest::set_top_logprobs,
           "With --json, include this many of the likeliest tokens");
  std::string mode = "temperature";
  generate.add_option("--logprobs-mode", mode, "What the log-probs describe (temperature)")
      ->check(CLI::IsMember({"temperature", "raw", "processed"}));
  generate.add_flag("--routed-experts", routes, "With --json, include the routes");

  CLI::App& score = *app.add_subcommand("score", "Print the log-prob of each token");
  v1::ScoreRequest scoring;
  AddInput(score, input);
  AddField(score, "--temperature", scoring, &v1::ScoreRequest::set_temperature,
           "As in sampling (1)");
  score.add_flag("--routed-experts", routes, "With --json, include the routes");

  app.add_subcommand("info", "Print the model, its precision and its limits");

  CLI::App& verify = *app.add_subcommand(
      "verify", "Sample a batch, score each sample alone, and count the log-probs that differ");
  v1::SamplingParams checking;
  checking.set_n(4);
  checking.set_max_tokens(32);
  checking.set_ignore_eos(true);
  AddInput(verify, input);
  AddSampling(verify, checking);
  std::optional<Endpoint> replay = Endpoint();
  const CLI::Option& replay_option = *AddReplay(verify, *replay);
  verify.footer(
      "By default: 4 samples of 32 tokens for each of 4 prompts. If any bit differs, it names "
      "the first value that does, and exits with 1.");

  CLI::App& bench = *app.add_subcommand("bench", "Measure throughput and latency under rollouts");
  Workload workload;
  AddWorkload(bench, workload);
  bool compare = false;
  CLI::Option* comparing =
      bench.add_flag("--compare-speculation", compare,
                     "Time the batch without and with speculation, and fail if any bit differs");
  int rounds = 1;
  AddNumber(bench, "--rounds", rounds, 1, 1000, "How often that runs A B B A")->needs(comparing);

  CLI::App& convert = *app.add_subcommand("convert", "Write a checkpoint in another layout");
  ConvertOptions conversion;
  AddConversion(convert, conversion);

  try {
    app.parse(argc, argv);
    if ((generate || score) && input.empty()) throw CLI::RequiredError("text or --token-ids");
  } catch (const CLI::Success& answered) {
    return app.exit(answered);
  } catch (const CLI::ParseError& error) {
    absl::FPrintF(stderr, "lockstep: %s (see --help)\n", error.what());
    return 2;
  }
  sampling.mutable_stop()->Assign(stop.begin(), stop.end());
  sampling.mutable_stop_token_ids()->Assign(stop_ids.begin(), stop_ids.end());
  if (mode == "raw") request.set_logprobs_mode(v1::LOGPROBS_MODE_RAW);
  if (mode == "processed") request.set_logprobs_mode(v1::LOGPROBS_MODE_PROCESSED);
  request.set_return_routed_experts(routes);
  scoring.set_return_routed_experts(routes);
  replay->wait_seconds = endpoint.wait_seconds;
  if (!replay_option) replay.reset();

  const Format format = json ? Format::kJson : Format::kText;
  if (convert) return ExitCode(Convert(conversion, json));
  if (const absl::Status misspelt = CheckEndpointVariables(); !misspelt.ok()) {
    return ExitCode(misspelt);
  }
  const absl::StatusOr<Client> client = Client::Connect(endpoint);
  const absl::Status status = !client.ok() ? client.status()
                              : as_chat  ? GenerateChat(*client, input.text, chat, request, format)
                              : generate ? Generate(*client, input, request, format)
                              : score    ? Score(*client, input, scoring, format)
                              : verify   ? Verify(*client, replay, input, checking, format)
                              : compare  ? CompareSpeculation(*client, workload, rounds, format)
                              : bench    ? Bench(*client, workload, format)
                                         : Info(*client, format);
  return ExitCode(status);
}

}  // namespace
}  // namespace lockstep::cli

int main(int argc, char** argv) { return lockstep::cli::Main(argc, argv); }
