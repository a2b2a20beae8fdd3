#include "runtime/control/update_ledger.h"

#include <algorithm>

#include "base/status.h"
#include "loaders/tensor_problems.h"

namespace lockstep {

UpdateLedger::UpdateLedger(std::vector<std::string> names,
                           std::shared_ptr<const WeightIdentity> loaded)
    : names_(std::move(names)),
      states_(names_.size(), State::kCommitted),
      latest_(names_.size()),
      committed_(std::move(loaded)) {}

std::shared_ptr<const WeightIdentity> UpdateLedger::weights() const {
  return std::ranges::count(states_, State::kOwed) == 0 ? committed_ : nullptr;
}

std::string UpdateLedger::given_name() const {
  const std::string& name = committed_->version;
  return name == committed_->hash || name == WeightIdentity::kLoaded ? "" : name;
}

void UpdateLedger::Begin(std::string id) {
  open_ = std::move(id);
  parts_ = 0;
}

absl::Status UpdateLedger::CheckOpen(const std::string& id) const {
  if (open_ == id) return absl::OkStatus();
  std::string history;
  if (ended_ == id) {
    history = outcome_.ok() ? ", since it has been committed"
                            : absl::StrCat(", since ", outcome_.status().message());
  }
  return absl::FailedPreconditionError(
      absl::StrCat("the update ", Quoted(id), " is not open", history));
}

std::optional<WeightIdentity> UpdateLedger::CommittedBy(const std::string& id) const {
  const bool stands = ended_ == id && open_ != id && outcome_.ok() && weights() != nullptr &&
                      *outcome_ == *committed_;
  return stands ? std::optional(*outcome_) : std::nullopt;
}

void UpdateLedger::AddPart(Slots slots) {
  for (const int slot : Counted(slots)) {
    states_[slot] = State::kWritten;
    partly_updated_ = true;
  }
  ++parts_;
}

absl::Status UpdateLedger::CheckCommit(bool partial) const {
  TensorProblems problems;
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    if (states_[slot] == State::kOwed) {
      problems.Add(names_[slot], "lost to a sleep or an unfinished update; send it again");
    } else if (states_[slot] == State::kCommitted && !partial) {
      problems.Add(names_[slot], "missing");
    }
  }
  const absl::Status found = problems.status();
  return found.ok() ? found : absl::FailedPreconditionError(found.message());
}

void UpdateLedger::Commit(WeightIdentity weights) {
  ended_ = std::exchange(open_, std::nullopt);
  outcome_ = weights;
  Publish(std::move(weights));
}

void UpdateLedger::Fail(const absl::Status& why) {
  if (!open_) return;
  ended_ = std::exchange(open_, std::nullopt);
  outcome_ = why;
  std::ranges::replace(states_, State::kWritten, State::kOwed);
}

absl::Status UpdateLedger::CheckBase(const std::string& hash) const {
  const bool whole = weights() != nullptr;
  if (whole && committed_->hash == hash) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "base_weight_hash is ", Quoted(hash), ", and the weights ",
      whole ? "have the hash " + committed_->hash : "are not whole", "; send every tensor"));
}

absl::Status UpdateLedger::AdmitLone(Slots slots, const std::string& version, bool may_add) const {
  std::vector<bool> sent(states_.size());
  for (const int slot : Counted(slots)) sent[slot] = true;
  if (std::ranges::count(sent, false) == 0) return absl::OkStatus();
  if (open_) {
    return absl::AbortedError(absl::StrCat("the update ", Quoted(*open_),
                                           " is open; only a complete update can take its place"));
  }
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    if (states_[slot] == State::kOwed && !sent[slot]) {
      return absl::FailedPreconditionError(absl::StrCat(
          "a partial update needs whole weights to add to, and ", names_[slot], " is lost"));
    }
  }
  // A repeated call sends the same tensors. Others under the same name are a further part.
  const auto is_latest = [&](int slot) { return latest_[slot]; };
  if (!may_add && version == committed_->version &&
      !std::ranges::all_of(Counted(slots), is_latest)) {
    return absl::FailedPreconditionError(
        absl::StrCat("weight_version ", Quoted(version),
                     " is being served already, without these tensors; send an update's parts "
                     "between BeginUpdate and CommitUpdate"));
  }
  return absl::OkStatus();
}

void UpdateLedger::CommitLone(Slots slots, WeightIdentity weights) {
  for (const int slot : Counted(slots)) states_[slot] = State::kWritten;
  Publish(std::move(weights));
}

void UpdateLedger::Owe(Slots slots) {
  for (const int slot : Counted(slots)) states_[slot] = State::kOwed;
}

void UpdateLedger::Discard() {
  std::ranges::fill(states_, State::kOwed);
  partly_updated_ = false;
}

void UpdateLedger::Relabel(std::string version) {
  committed_ =
      std::make_shared<WeightIdentity>(WeightIdentity{std::move(version), committed_->hash});
}

std::vector<int> UpdateLedger::Counted(Slots slots) const {
  std::vector<int> counted(slots.begin(), slots.end());
  std::erase_if(counted, [&](int slot) { return slot >= std::ssize(names_); });
  return counted;
}

void UpdateLedger::Publish(WeightIdentity weights) {
  for (size_t slot = 0; slot < states_.size(); ++slot) {
    latest_[slot] = std::exchange(states_[slot], State::kCommitted) == State::kWritten;
  }
  committed_ = std::make_shared<WeightIdentity>(std::move(weights));
  partly_updated_ = false;
}

}  // namespace lockstep
