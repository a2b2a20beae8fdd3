// gRPC requests that are looked at before protobuf parses them. Left to itself, gRPC answers bytes
// that are no message with an empty status, and protobuf makes 90 bytes of each empty entry's two.
#pragma once

#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

#include "absl/status/status.h"

namespace lockstep {

template <typename Message>
struct Received {
  absl::Status status;  // why the bytes were refused, which leaves `message` of no use
  Message message;
};

// Empties `bytes`. It refuses a list with so many entries that they would not be worth parsing.
absl::Status ParseRequest(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

}  // namespace lockstep

template <typename Message>
class grpc::SerializationTraits<lockstep::Received<Message>> {
 public:
  // It never fails, so that the handler runs and can give the reason.
  static Status Deserialize(ByteBuffer* bytes, lockstep::Received<Message>* received) {
    received->status = lockstep::ParseRequest(*bytes, received->message);
    return Status::OK;
  }
};
