// SGLang's weight update over a torch process group, as slime and Miles send it.
//
// One update is many buckets, and SGLang serves and relabels its weights after each. Here they are
// the parts of one of Control's transactions, a session, which has one of two forms:
//
// - Miles announces it with /begin_weight_update, and /end_weight_update commits it.
// - slime only pauses. Its first bucket begins the session, and /continue_generation commits it.
//   Anyone may call that route at any time, so such a commit demands every tensor.
//
// Each session has its own id, so a commit can never land on another's tensors.

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "base/status.h"
#include "server/http/broadcast_call.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace {

using Session = BucketedUpdate::Session;

Json Succeeded(const char* message) { return {{"success", true}, {"message", message}}; }

std::string ReadGroupName(const Fields& body) {
  auto name = body.Get<std::string>("group_name", "weight_update_group");
  if (name.empty()) body.Refuse("group_name", "it is empty");
  return name;
}

void ReadSelector(const Fields& body) {
  const auto selector = body.Get<std::string>("selector", "all");
  if (selector != "all" && selector != "target") {
    body.Refuse("selector", "expected all or target; an MTP head is updated with its model");
  }
}

Controller::State StateOf(const Call& call) { return call.api().lifecycle.controller().state(); }

bool IsOpen(const Call& call, const Session& session) {
  return !session.ended && StateOf(call).open_update == session.id;
}

std::string NewSessionId(BucketedUpdate& updates) ABSL_EXCLUSIVE_LOCKS_REQUIRED(updates.mutex) {
  return absl::StrCat("sglang-", ++updates.sessions);
}

// Runs `then` once Control has opened the new session's transaction.
void Begin(Call& call, BucketedUpdate& updates, Session session, Call::Step then)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(updates.mutex) {
  v1::BeginUpdateRequest request;
  request.set_update_id(session.id);
  updates.last = std::move(session);
  const auto begun = [&updates, id = request.update_id(), then = std::move(then)](auto&) {
    MutexLock lock(updates.mutex);
    updates.last.begun |= updates.last.id == id;
    lock.Unlock();
    return then();
  };
  call.Ask<v1::BeginUpdateResponse>("Control/BeginUpdate", request, begun);
}

// A trainer that starts over gives another version, or sends a tensor again. Two pipeline stages
// may each send one, as they do the embedding of a model with MTP layers.
bool Continues(const Session& session, const std::string& version, const std::string& group,
               const std::vector<ListedTensor>& tensors) {
  const auto repeats = [&](const ListedTensor& each) {
    return session.names.contains({group, each.name});
  };
  return !session.ended && (session.announced ||
                            (session.version == version && std::ranges::none_of(tensors, repeats)));
}

// Runs `then` once the session's weights are served.
void Commit(Call& call, const Session& session, Call::Step then) {
  v1::CommitUpdateRequest request;
  request.set_update_id(session.id);
  request.set_weight_version(session.version);
  if (session.announced) {  // As in SGLang, a tensor that no bucket names keeps its value.
    request.set_partial(true);
    request.set_parts(session.parts);
  }
  const auto committed = [&call, id = session.id, then = std::move(then)](auto&) {
    BucketedUpdate& updates = call.api().bucketed;
    MutexLock lock(updates.mutex);
    updates.last.ended |= updates.last.id == id;
    lock.Unlock();
    return then();
  };
  call.Ask<v1::UpdateWeightsResponse>("Control/CommitUpdate", request, committed);
}

}  // namespace

absl::Status InitUpdateGroup(Call& call) {
  const Fields& body = call.body();
  v1::JoinBroadcastRequest request;
  *request.mutable_torch_store() = ReadStoreAddress(body);
  request.set_rank_offset(body.Require<int32_t>("rank_offset"));
  request.set_world_size(body.Require<int32_t>("world_size"));
  request.set_group_name(ReadGroupName(body));
  body.Only("backend", "nccl");
  LS_RETURN_IF_ERROR(RefuseAloud(call, body.status()));
  // Trainers form their groups between updates, so an unfinished session is a dead trainer's.
  call.Ask<v1::JoinBroadcastResponse>("Control/JoinBroadcast", request, [&call](auto&) {
    BucketedUpdate& updates = call.api().bucketed;
    const MutexLock lock(updates.mutex);
    updates.last.ended = true;
    return call.Reply(Succeeded("joined"));
  });
  return absl::OkStatus();
}

absl::Status DestroyUpdateGroup(Call& call) {
  v1::LeaveBroadcastRequest request;
  request.set_group_name(ReadGroupName(call.body()));
  return call.Forward("Control/LeaveBroadcast", request, Succeeded("left"));
}

absl::Status BeginBucketedUpdate(Call& call) {
  ReadSelector(call.body());
  LS_RETURN_IF_ERROR(call.body().status());
  BucketedUpdate& updates = call.api().bucketed;
  const MutexLock lock(updates.mutex);
  Begin(call, updates, {.id = NewSessionId(updates), .announced = true},
        [&call] { return call.Reply(Succeeded("begun")); });
  return absl::OkStatus();
}

absl::Status UpdateFromDistributed(Call& call) {
  const Fields& body = call.body();
  auto tensors = ReadTensors(body, "dtypes");
  if (tensors && tensors->empty()) body.Refuse("names", "it is empty");
  v1::Manifest manifest;
  const std::string group = ReadGroupName(body);
  manifest.mutable_broadcast()->set_group_name(group);
  if (const auto format = body.Get<std::string>("load_format"); format == "flattened_bucket") {
    manifest.mutable_broadcast()->set_packed_bytes(std::numeric_limits<int64_t>::max());
  } else if (format) {
    body.Refuse("load_format", "expected flattened_bucket, or nothing");
  }
  const auto version = body.Get<std::string>("weight_version", "");
  ReadSelector(body);
  const bool aborts = body.Get("abort_all_requests", false);
  body.Ignore({"flush_cache", "torch_empty_cache"});  // The commit always flushes.
  const absl::Status verdict = body.status();
  if (!tensors || tensors->empty()) return RefuseAndLeave(call, group, verdict);
  if (aborts && verdict.ok()) call.engine().AbortAll();

  BucketedUpdate& updates = call.api().bucketed;
  const MutexLock lock(updates.mutex);
  const bool continues = Continues(updates.last, version, group, *tensors);
  if (!continues && std::ranges::count(StateOf(call).pause_holders, "") == 0) {
    const absl::Status outside = Invalid(
        "a bucket needs /begin_weight_update or /pause_generation first, so that no step runs on "
        "partly updated weights");
    ReceiveBroadcast(call, std::move(manifest), *tensors, outside, nullptr);
    return absl::OkStatus();
  }

  Session fresh{.id = continues ? "" : NewSessionId(updates)};
  Session& session = continues ? updates.last : fresh;
  if (!version.empty()) session.version = version;
  if (!session.announced) {
    for (const ListedTensor& tensor : *tensors) session.names.emplace(group, tensor.name);
  }
  manifest.set_update_id(session.id);
  auto receive = [&call, manifest, tensors = *std::move(tensors), verdict] {
    ReceiveBroadcast(call, manifest, tensors, verdict, Succeeded("received"));
    return absl::OkStatus();
  };
  if (continues) return receive();
  Begin(call, updates, std::move(fresh), std::move(receive));
  return absl::OkStatus();
}

absl::Status EndBucketedUpdate(Call& call) {
  LS_RETURN_IF_ERROR(call.body().status());
  BucketedUpdate& updates = call.api().bucketed;
  const MutexLock lock(updates.mutex);
  if (!updates.last.announced) {
    return absl::FailedPreconditionError("no update is open; call /begin_weight_update first");
  }
  // A session that has been committed is committed again, to no effect.
  if (updates.last.ended && StateOf(call).open_update == updates.last.id) {
    return absl::FailedPreconditionError("a group was formed during the update; begin it again");
  }
  Commit(call, updates.last, [&call] { return call.Reply(Succeeded("ended")); });
  return absl::OkStatus();
}

bool NameBucketedUpdate(Call& call, const std::string& version) {
  BucketedUpdate& updates = call.api().bucketed;
  const MutexLock lock(updates.mutex);
  if (!updates.last.announced || !IsOpen(call, updates.last)) return false;
  updates.last.version = version;
  return true;
}

absl::Status ContinueGeneration(Call& call) {
  call.body().Ignore({"torch_empty_cache"});
  v1::ResumeRequest request;
  request.set_holder(call.body().Get<std::string>("holder", ""));
  LS_RETURN_IF_ERROR(call.body().status());
  // Control refuses this while the weights are partly updated.
  const auto resume = [&call, request] {
    return call.Forward("Control/Resume", request, {{"status", "ok"}, {"message", "resumed"}});
  };
  if (!request.holder().empty()) return resume();

  BucketedUpdate& updates = call.api().bucketed;
  const MutexLock lock(updates.mutex);
  Session& session = updates.last;
  // A session that is still beginning goes on, and its transaction holds the engine by itself.
  if (session.begun && !IsOpen(call, session)) session.ended = true;
  if (session.ended || session.announced || !session.begun) return resume();
  Commit(call, session, resume);
  return absl::OkStatus();
}

}  // namespace lockstep::http
