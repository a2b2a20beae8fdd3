#include "server/grpc/received.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <map>

#include "base/status.h"

namespace lockstep {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormat;
using google::protobuf::internal::WireFormatLite;

// Over a whole request, for each field. Lists of 32-bit numbers need no limit: they take at most
// four times their bytes.
constexpr int64_t kMostMessages = 1 << 18;  // The largest models have half as many tensors.
constexpr int64_t kMostWideNumbers = 8 * kMostMessages;
constexpr int64_t kMostStrings = 4096;
constexpr int64_t kMostUnknownFields = 4096;

absl::Status NotAMessage(const Descriptor& type) {
  return Invalid("the request is not a %s in protobuf's encoding, with its strings in UTF-8",
                 type.full_name());
}

// Counts the entries of lists on the wire, and keeps none.
class EntryCounter {
 public:
  EntryCounter(google::protobuf::io::ZeroCopyInputStream& bytes, const Descriptor& request)
      : input_(&bytes), request_(request) {}

  absl::Status Walk(const Descriptor& type) {
    while (const uint32_t tag = input_.ReadTag()) {
      const WireFormatLite::WireType wire = WireFormatLite::GetTagWireType(tag);
      if (wire == WireFormatLite::WIRETYPE_START_GROUP) return NotAMessage(request_);
      const bool delimited = wire == WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
      const FieldDescriptor* field = type.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
      const bool packed = field != nullptr && field->is_packable() && delimited;
      if (field != nullptr && !packed && wire != WireFormat::WireTypeForFieldType(field->type())) {
        field = nullptr;  // Protobuf keeps it as an unknown one.
      }
      if (!packed) LS_RETURN_IF_ERROR(Count(field));
      if (field != nullptr && (field->message_type() != nullptr || (packed && IsWide(*field)))) {
        LS_RETURN_IF_ERROR(Enter(*field));
      } else if (!WireFormatLite::SkipField(&input_, tag)) {
        return NotAMessage(request_);
      }
    }
    return input_.ConsumedEntireMessage() ? absl::OkStatus() : NotAMessage(request_);
  }

 private:
  static bool IsWide(const FieldDescriptor& field) {
    return field.type() == FieldDescriptor::TYPE_INT64 ||
           field.type() == FieldDescriptor::TYPE_UINT64;
  }

  // A message, or packed numbers. No request's type contains itself, so this ends.
  absl::Status Enter(const FieldDescriptor& field) {
    int length = 0;
    if (!input_.ReadVarintSizeAsInt(&length)) return NotAMessage(request_);
    const auto outer = input_.PushLimit(length);
    if (field.message_type() != nullptr) LS_RETURN_IF_ERROR(Walk(*field.message_type()));
    for (uint64_t number = 0; input_.BytesUntilLimit() > 0;) {
      if (!input_.ReadVarint64(&number)) return NotAMessage(request_);
      LS_RETURN_IF_ERROR(Count(&field));
    }
    input_.PopLimit(outer);
    return absl::OkStatus();
  }

  // Null stands for all unknown fields.
  absl::Status Count(const FieldDescriptor* field) {
    if (field == nullptr) {
      if (++counts_[field] <= kMostUnknownFields) return absl::OkStatus();
      return Invalid("the request has over %d fields that a %s does not have", kMostUnknownFields,
                     request_.full_name());
    }
    if (!field->is_repeated() || (field->is_packable() && !IsWide(*field))) return absl::OkStatus();
    const int64_t most = field->is_packable()               ? kMostWideNumbers
                         : field->message_type() != nullptr ? kMostMessages
                                                            : kMostStrings;
    if (++counts_[field] <= most) return absl::OkStatus();
    return Invalid("%s has over %d entries, and no request may have so many", field->name(), most);
  }

  google::protobuf::io::CodedInputStream input_;
  const Descriptor& request_;
  std::map<const FieldDescriptor*, int64_t> counts_;
};

absl::Status CountAndParse(grpc::ByteBuffer& bytes, google::protobuf::Message& message) {
  if (!bytes.Valid()) return Invalid("the call has no request message");
  const Descriptor& type = *message.GetDescriptor();
  // A shorter request cannot pass a limit, as each entry takes a byte or more.
  if (std::cmp_greater(bytes.Length(), std::min(kMostStrings, kMostUnknownFields))) {
    grpc::ProtoBufferReader reader(&bytes);
    LS_RETURN_IF_ERROR(EntryCounter(reader, type).Walk(type));
  }
  grpc::ProtoBufferReader reader(&bytes);
  return message.ParseFromZeroCopyStream(&reader) ? absl::OkStatus() : NotAMessage(type);
}

}  // namespace

absl::Status ParseRequest(grpc::ByteBuffer& bytes, google::protobuf::Message& message) {
  absl::Status status = CountAndParse(bytes, message);
  bytes.Clear();
  return status;
}

}  // namespace lockstep
