// Keeps account of weight updates: which transaction is open, and which tensors hold values that no
// update has committed. Weights are written in place, so nothing can be rolled back. A tensor that
// a failed update has written is owed until another update sends it again. Single-threaded.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/weights/weight_identity.h"

namespace lockstep {

class UpdateLedger {
 public:
  using Slots = std::span<const int>;  // indices into the tensor table

  // `names` has one entry for each of the first slots. Any later slots are an MTP head's. No result
  // depends on those, so they are never missing or owed, and it keeps no account of them.
  UpdateLedger(std::vector<std::string> names, std::shared_ptr<const WeightIdentity> loaded);

  // The id of the open transaction.
  const std::optional<std::string>& open() const { return open_; }
  // What was last committed, or null if a tensor is owed.
  std::shared_ptr<const WeightIdentity> weights() const;
  // Whether a transaction has written tensors that are still uncommitted.
  bool partly_updated() const { return partly_updated_; }

  // The name that a client gave what was last committed, or else empty.
  std::string given_name() const;

  // Requires that no transaction is open.
  void Begin(std::string id);
  // Says how the transaction ended, unless it is open.
  absl::Status CheckOpen(const std::string& id) const;
  // What its commit gave, if that was the last transaction to end and the weights are still those.
  std::optional<WeightIdentity> CommittedBy(const std::string& id) const;
  // These four require an open transaction.
  void AddPart(Slots slots);
  int parts() const { return parts_; }
  // Unless `partial`, the parts must have covered every slot.
  absl::Status CheckCommit(bool partial) const;
  void Commit(WeightIdentity weights);

  // Ends the open transaction, if there is one, and owes what it has written.
  void Fail(const absl::Status& why);

  // Whether the weights are whole, and were committed with that hash.
  absl::Status CheckBase(const std::string& hash) const;
  // An update of a single call. One with every tensor is always admitted. `may_add` lets it bring
  // other tensors under the version that is being served.
  absl::Status AdmitLone(Slots slots, const std::string& version, bool may_add) const;
  // Requires that no transaction is open.
  void CommitLone(Slots slots, WeightIdentity weights);

  // These slots may hold anything.
  void Owe(Slots slots);
  // Every slot has been dropped. Requires that no transaction is open.
  void Discard();
  // Requires whole weights.
  void Relabel(std::string version);

 private:
  enum class State : uint8_t { kCommitted, kWritten, kOwed };

  std::vector<int> Counted(Slots slots) const;
  void Publish(WeightIdentity weights);

  const std::vector<std::string> names_;
  std::vector<State> states_;  // by slot, as is the next
  std::vector<bool> latest_;   // whether the last update that was committed wrote it
  std::shared_ptr<const WeightIdentity> committed_;
  bool partly_updated_ = false;

  std::optional<std::string> open_;
  int parts_ = 0;
  std::optional<std::string> ended_;  // the last transaction that did
  absl::StatusOr<WeightIdentity> outcome_;
};

}  // namespace lockstep
