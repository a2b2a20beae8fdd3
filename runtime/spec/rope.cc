// The operations are those of transformers, in fp32 and in its order. pow, sin and cos are taken in
// fp64 from fp32 arguments and rounded, so that the C library's last bit does not show.

#include "runtime/spec/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;
constexpr const char* kOriginal = "original_max_position_embeddings";

// Reads a value that the frequencies depend on, and notes it for numerics_fingerprint.
double Parameter(const Config& rope, const char* key, std::optional<double> fallback,
                 RopeSpec& spec) {
  return spec.parameters.emplace_back(key, rope.Positive(key, fallback)).second;
}

// base^(2i/d) for each pair of channels.
std::vector<float> Periods(double base, int dim) {
  std::vector<float> periods(dim / 2);
  for (int i = 0; i < dim / 2; ++i) {
    const float exponent = static_cast<float>(2 * i) / static_cast<float>(dim);
    periods[i] = static_cast<float>(std::pow(double{static_cast<float>(base)}, double{exponent}));
  }
  return periods;
}

double Mscale(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

double YarnTableFactor(const Config& rope, double factor) {
  if (rope.Has("attention_factor")) return rope.Positive("attention_factor");
  if (rope.Has("mscale") && rope.Has("mscale_all_dim")) {
    return Mscale(factor, rope.Positive("mscale")) /
           Mscale(factor, rope.Positive("mscale_all_dim"));
  }
  return Mscale(factor, 1);
}

// Channels that turn often within the original context keep their frequency, those that turn less
// than once are slowed by `factor`, and a ramp joins the two.
void ApplyYarn(const Config& rope, double base, int original, int max_positions, RopeSpec& spec) {
  const int dim = spec.rotary_dim();
  spec.parameters.emplace_back(kOriginal, original);
  const double factor =
      Parameter(rope, "factor", static_cast<double>(max_positions) / original, spec);
  const auto channel = [&](double turns) {
    return dim * std::log(original / (turns * kTwoPi)) / (2 * std::log(base));
  };
  double low = channel(Parameter(rope, "beta_fast", 32, spec));
  double high = channel(Parameter(rope, "beta_slow", 1, spec));
  const bool truncate = rope.Flag("truncate", true);
  spec.parameters.emplace_back("truncate", truncate);
  if (truncate) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, dim - 1.0);
  if (low == high) high += 0.001;

  const std::vector<float> periods = Periods(base, dim);
  for (int i = 0; i < dim / 2; ++i) {
    const float ramp =
        (static_cast<float>(i) - static_cast<float>(low)) / static_cast<float>(high - low);
    const float kept = 1 - std::clamp(ramp, 0.0f, 1.0f);
    const float slowed = 1 / (static_cast<float>(factor) * periods[i]);
    spec.inverse_frequencies[i] = slowed * (1 - kept) + spec.inverse_frequencies[i] * kept;
  }
  spec.table_factor = static_cast<float>(YarnTableFactor(rope, factor));
  if (rope.Has("mscale_all_dim")) {
    spec.score_factor = std::pow(Mscale(factor, rope.Positive("mscale_all_dim")), 2);
  }
  spec.extended_positions =
      static_cast<int>(std::min<double>(original * factor, Config::kLargestSize));
}

void ApplyLlama3(const Config& rope, int original, RopeSpec& spec) {
  spec.parameters.emplace_back(kOriginal, original);
  const auto factor = static_cast<float>(Parameter(rope, "factor", {}, spec));
  const double low = Parameter(rope, "low_freq_factor", {}, spec);
  const double high = Parameter(rope, "high_freq_factor", {}, spec);
  if (high <= low) rope.Refuse("high_freq_factor", "it must exceed low_freq_factor");
  for (float& frequency : spec.inverse_frequencies) {
    // torch divides a scalar by a tensor as a reciprocal and a multiplication.
    const float wavelength = 1 / frequency * static_cast<float>(kTwoPi);
    if (wavelength > static_cast<float>(original / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(original / high)) {
      const float turns = 1 / wavelength * static_cast<float>(original);
      const float smooth = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - smooth) * frequency / factor + smooth * frequency;
    }
  }
}

}  // namespace

RopeSpec ReadRope(const Config& json, int head_dim, int max_positions,
                  std::optional<double> default_fraction, double default_base) {
  const Config old = json.Section("rope_scaling");
  const Config rope = old.empty() ? json.Section("rope_parameters") : old;
  const auto holder = [&](const char* key) -> const Config& { return rope.Has(key) ? rope : json; };

  // transformers would drop that base for the default, which nobody who added rope_scaling by hand
  // meant.
  if (!holder("rope_theta").Has("rope_theta") &&
      json.Section("rope_parameters").Has("rope_theta")) {
    json.Refuse("rope_scaling", "it replaces rope_parameters and its rope_theta: merge the two");
  }
  for (const Config* place : {&rope, &json}) {
    if (place->IsNull("rope_theta") && !holder("rope_theta").Has("rope_theta")) {
      place->Refuse("rope_theta",
                    absl::StrCat("give the base, or leave the key out for ", default_base));
    }
  }
  const double base = holder("rope_theta").Positive("rope_theta", default_base);
  if (base <= 1) holder("rope_theta").Refuse("rope_theta", "it must exceed 1");

  constexpr const char* kFraction = "partial_rotary_factor";
  const double fraction = holder(kFraction).Positive(kFraction, default_fraction.value_or(1));
  if (fraction > 1 || (fraction < 1 && !default_fraction)) {
    holder(kFraction).Refuse(kFraction, default_fraction ? "it must not exceed 1"
                                                         : "this family rotates the whole head");
    return {};
  }
  return ReadRopeScaling(json, old.empty() ? "rope_parameters" : "rope_scaling", rope, base,
                         static_cast<int>(head_dim * fraction), max_positions);
}

RopeSpec ReadRopeScaling(const Config& json, const std::string& key, const Config& rope,
                         double base, int dim, int max_positions,
                         std::optional<double> table_factor) {
  if (dim == 0 || dim % 2 != 0) {
    json.Refuse("head_dim", "RoPE needs a positive, even number of rotated channels");
  }

  RopeSpec spec{.inverse_frequencies = Periods(base, dim), .parameters = {{"rope_theta", base}}};
  for (float& period : spec.inverse_frequencies) period = 1 / period;

  const int original = (json.Has(kOriginal) ? json : rope).Size(kOriginal, max_positions);
  const std::string type_key = rope.Spelling({"rope_type", "type"});
  const std::string& type = spec.type = rope.Text(type_key, "default");
  if (!rope.Has(type_key) && rope.Has("factor")) {
    rope.Refuse("factor", "it needs a rope_type to say how it scales");
  } else if (type == "yarn") {
    ApplyYarn(rope, base, original, max_positions, spec);
    if (table_factor && !rope.Has("attention_factor")) spec.table_factor = *table_factor;
  } else if (type == "llama3") {
    ApplyLlama3(rope, original, spec);
  } else if (type != "default") {
    rope.Refuse(type_key, "the supported ones are default, yarn, llama3");
  }
  const auto overflows = [](float step) { return !std::isfinite(step * Config::kLargestSize); };
  if (std::ranges::any_of(spec.inverse_frequencies, overflows) ||
      !std::isnormal(spec.table_factor)) {
    json.Refuse(key, "it takes RoPE beyond fp32");
  }
  return spec;
}

void FillRopeTable(const RopeSpec& spec, int first, std::span<float> rows) {
  const size_t half = spec.inverse_frequencies.size();
  for (int position = first; !rows.empty(); ++position, rows = rows.subspan(2 * half)) {
    for (size_t i = 0; i < half; ++i) {
      const double angle = static_cast<float>(position) * spec.inverse_frequencies[i];
      rows[i] = static_cast<float>(std::cos(angle)) * spec.table_factor;
      rows[half + i] = static_cast<float>(std::sin(angle)) * spec.table_factor;
    }
  }
}

}  // namespace lockstep
