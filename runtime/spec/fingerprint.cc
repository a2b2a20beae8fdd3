#include "runtime/spec/fingerprint.h"

#include <span>

#include "base/hash.h"
#include "runtime/spec/numerics.h"

namespace lockstep {

std::string NumericsFingerprint(const ModelSpec& spec, const RoundingPlan& rounding) {
  const std::string numerics = DescribeNumerics(spec, rounding);
  Hasher hasher;
  hasher.Add(std::as_bytes(std::span(numerics)));
  return HexDigest(hasher.Digest());
}

}  // namespace lockstep
