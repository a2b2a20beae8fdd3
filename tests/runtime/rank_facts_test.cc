#include "server/cluster/rank_facts.h"

#include <gtest/gtest.h>

#include <array>
#include <future>

#include "kernels/reference/reference.h"
#include "runtime/spec/read_spec.h"
#include "tests/runtime/dummy_model.h"

namespace lockstep {
namespace {

// One direction of a link, with room for all that ranks say in comparing themselves.
using Mailbox = std::array<std::promise<std::string>, 16>;

class ThreadLink final : public Link {
 public:
  ThreadLink(Mailbox& out, Mailbox& in) : out_(out), in_(in) {}

  void Send(const std::string& bytes) override { out_.at(sent_++).set_value(bytes); }
  absl::StatusOr<std::string> Receive() override { return in_.at(received_++).get_future().get(); }

 private:
  Mailbox& out_;
  Mailbox& in_;
  int sent_ = 0;
  int received_ = 0;
};

// What two ranks that are alike in everything make of each other.
std::array<absl::Status, 2> CompareTwins(Arithmetic arithmetic) {
  std::array<Mailbox, 2> mail;
  const auto compare = [&](int rank) {
    Group group(
        {{.ep = 2, .rank = rank}, {std::make_shared<ThreadLink>(mail[1 - rank], mail[rank])}});
    const ModelFiles files{ParseModelSpec(Config::Parse(kTinyConfig, "tiny").value()).value()};
    return CompareRanks(group, {}, files, ReferenceBackend(Arithmetic::kFma), arithmetic);
  };
  std::future<absl::Status> second = std::async(std::launch::async, compare, 1);
  return {compare(0), second.get()};
}

TEST(CompareRanks, TakesTwoKnownArithmeticsAsEqualButNotTwoUnknownOnes) {
  for (const absl::Status& status : CompareTwins(Arithmetic::kHopper)) {
    EXPECT_EQ(status, absl::OkStatus());
  }
  for (const absl::Status& status : CompareTwins(Arithmetic::kUnknown)) {
    EXPECT_NE(status.ToString().find("arithmetic is unknown"), std::string::npos) << status;
  }
}

}  // namespace
}  // namespace lockstep
