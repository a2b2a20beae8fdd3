#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>

#include "kernels/cuda/gpu.h"

namespace lockstep::cuda {

struct GemmChoices;
class KernelProfile;

struct Workspace {
  static constexpr int kCounters = 1 << 16;

  // Device memory that an op may use within a kernel, or between its own kernels.
  uint32_t* counters = nullptr;  // zeros between kernels
  void* data = nullptr;
  size_t bytes = 0;
  // For attention's plan, which lasts through a step.
  void* plan = nullptr;
  size_t plan_bytes = 0;
};

// Where ops launch their kernels. The GPU and the workspace must outlive it.
class Stream {
 public:
  Stream(Gpu& gpu, const Workspace& workspace) : gpu_(gpu), workspace_(workspace) {}

  Gpu& gpu() const { return gpu_; }
  const Workspace& workspace() const { return workspace_; }

  // What tiles are chosen for.
  int multiprocessors() const { return assume_one_ ? 1 : gpu_.Info().multiprocessors; }
  void AssumeOneMultiprocessor(bool assume) { assume_one_ = assume; }

  // Whether GEMMs may take a tile that NeedsWgmma. Requires KernelsHaveWgmma.
  bool has_wgmma() const { return has_wgmma_; }
  void SetWgmma(bool has_wgmma) { has_wgmma_ = has_wgmma; }

  // Whether a kernel may start before the one ahead of it has ended. Requires KernelsCanOverlap.
  bool overlaps() const { return overlaps_; }
  void SetOverlap(bool overlaps) { overlaps_ = overlaps; }
  bool StartsEarly(const LaunchShape& shape) const { return overlaps_ && !shape.spreads; }

  // What the tuner chose, which must outlive the stream. Null leaves every GEMM its default tile.
  const GemmChoices* gemm_choices() const { return gemm_choices_; }
  void SetGemmChoices(const GemmChoices* choices) { gemm_choices_ = choices; }

  // It times every launch, and must outlive the stream. May be null.
  KernelProfile* profile() const { return profile_; }
  void SetProfile(KernelProfile* profile) { profile_ = profile; }

  // An empty grid launches nothing, which is how every op comes to accept zero rows.
  template <typename Params>
  void Launch(const char* name, void (*kernel)(Params), const LaunchShape& shape,
              const Params& params) {
    constexpr size_t kBytes = sizeof(Params);  // NOLINT(bugprone-sizeof-expression)
    Launch({name, reinterpret_cast<void (*)()>(kernel), static_cast<const void*>(&params), kBytes,
            Invoke<Params>, StartsEarly(shape)},
           shape);
  }

  // Calls `launch`, which queues a library's kernel, so that a profile sees it too.
  void Queue(const char* name, const std::function<void()>& launch);

 private:
  template <typename Params>
  static void Invoke(void (*kernel)(), const void* params) {
    reinterpret_cast<void (*)(Params)>(kernel)(*static_cast<const Params*>(params));
  }

  void Launch(const KernelCall& call, const LaunchShape& shape);

  Gpu& gpu_;
  Workspace workspace_;
  bool assume_one_ = false;
  bool has_wgmma_ = false;
  bool overlaps_ = false;
  const GemmChoices* gemm_choices_ = nullptr;
  KernelProfile* profile_ = nullptr;
  std::set<void (*)()> allowed_;  // the kernels that may have more than kDefaultSharedBytes
};

}  // namespace lockstep::cuda
