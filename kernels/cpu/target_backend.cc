// Presents one target's kernels as a Backend.

#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/backend.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd.h"
#include "kernels/host_device.h"

namespace lockstep::cpu::LS_TARGET {
namespace {

namespace target = LS_TARGET;

// It owns the threads and the scratch memory, which the other parts share.
struct CpuDevice final : HostDevice {
  CpuDevice(const CpuOptions& options, std::string description)
      : HostDevice(std::move(description)), context(options.arithmetic, options.threads) {
    context.dot.model = options.dot_model;
  }

  std::string Description() const override {
    if (context.dot.least_rows == kNeverDot) return HostDevice::Description();
    return absl::StrCat(HostDevice::Description(), ", bf16 dot products from ",
                        context.dot.least_rows, " rows");
  }
  bool HasBf16Dot() const override {
    return context.arithmetic == Arithmetic::kFma && (context.dot.model != nullptr || CpuHasDot());
  }
  void UseBf16Dot(DotUse use) override {
    context.dot.least_rows = use == DotUse::kNever || !HasBf16Dot() ? kNeverDot
                             : use == DotUse::kAlways               ? 1
                                                      : MeasureLeastDotRows(context.dot.model);
  }

  Context context;
};

class TargetOps final : public Ops {
 public:
  explicit TargetOps(Context& context) : context_(context) {}

#define LS_FORWARD(Name) \
  void Name(const Name##Args& args) override { target::Name(context_, args); }
  LS_FOR_EACH_CPU_OP(LS_FORWARD)
#undef LS_FORWARD

 private:
  Context& context_;
};

class TargetPacker final : public WeightPacker {
 public:
  explicit TargetPacker(Context& context) : context_(context) {}

  int64_t PackedSize(int rows, int cols) const override { return target::PackedSize(rows, cols); }
  void WriteWeight(const Weight& weight, int group, int first_row, const Matrix& host) override {
    target::WriteWeight(context_, weight, group, first_row, host);
  }
  int64_t QuantizedSize(int rows, int cols, Quantization quantization) const override {
    return target::QuantizedSize(rows, cols, quantization);
  }
  void WriteCodes(const Weight& weight, int group, int first_row, int rows,
                  const uint8_t* codes) override {
    target::WriteCodes(context_, weight, group, first_row, rows, codes);
  }
  void WriteScales(const Weight& weight, int group, const float* scales) override {
    target::WriteScales(context_, weight, group, scales);
  }

 private:
  Context& context_;
};

}  // namespace

std::unique_ptr<Backend> MakeBackend(const CpuOptions& options, std::string description) {
  auto device = std::make_unique<CpuDevice>(options, std::move(description));
  Context& context = device->context;
  return std::make_unique<Backend>(Backend::Parts{std::move(device),
                                                  std::make_unique<TargetOps>(context),
                                                  std::make_unique<TargetPacker>(context)});
}

}  // namespace lockstep::cpu::LS_TARGET
