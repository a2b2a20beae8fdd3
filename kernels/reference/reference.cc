#include "kernels/reference/reference.h"

namespace lockstep {

void ReferencePacker::WriteWeight(const Weight& weight, int group, int first_row,
                                  const Matrix& host) {
  const Matrix to = weight.Group(group).Rows(first_row, host.rows);
  ReferenceOps(Arithmetic::kFma).CopyRows({.count = host.rows, .from = host, .to = to});
}

ReferenceBackend::ReferenceBackend(Arithmetic arithmetic)
    : Backend({std::make_unique<HostDevice>(absl::StrCat("reference<", NameOf(arithmetic), ">")),
               std::make_unique<ReferenceOps>(arithmetic), std::make_unique<ReferencePacker>()}) {}

}  // namespace lockstep
