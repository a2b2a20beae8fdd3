// The JSON routes, by the file that has them.
#pragma once

#include <span>

#include "server/http/call.h"

namespace lockstep::http {

absl::Status SglangGenerate(Call& call);
std::span<const Route> SglangRoutes();

namespace vllm {
absl::Status Completions(Call& call);
absl::Status GenerateTokens(Call& call);
}  // namespace vllm
std::span<const Route> VllmRoutes();
// The body may name no model but this one.
absl::Status CheckModel(const Call& call);
absl::Status ResetPrefixCache(Call& call);
absl::Status Wake(Call& call, const std::vector<std::string>& tags, const Json& reply);

// chat/
absl::Status ChatCompletions(Call& call);
absl::Status Tokenize(Call& call);

// weight_transfer.cc
absl::Status InitTransfer(Call& call);
absl::Status ShutDownTransfer(Call& call);
absl::Status StartTransfer(Call& call);
// For each admitted request before it is read, so that the finish notices a part that was not.
void CountTransferPart(Api& api, const Request& request);
absl::Status TransferPart(Call& call);
absl::Status FinishTransfer(Call& call);

// sglang_updates.cc
absl::Status InitUpdateGroup(Call& call);
absl::Status DestroyUpdateGroup(Call& call);
absl::Status BeginBucketedUpdate(Call& call);
absl::Status UpdateFromDistributed(Call& call);
absl::Status EndBucketedUpdate(Call& call);
// Gives the version that the end of an open update will publish. False if none is open.
bool NameBucketedUpdate(Call& call, const std::string& version);
absl::Status ContinueGeneration(Call& call);

}  // namespace lockstep::http
