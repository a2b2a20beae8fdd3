#include "kernels/check/rig.h"

#include <algorithm>

namespace lockstep::check {
namespace {

constexpr uint8_t kPoison = 0xff;  // NaN in both types, and -1 as an integer
constexpr int kRowPadding = 16;
constexpr size_t kGuardBytes = 256;

std::vector<uint8_t> Render(const Matrix& shape, int first_row, const Values& values) {
  std::vector<uint8_t> bytes(shape.rows * shape.stride * SizeOf(shape.dtype), kPoison);
  Matrix host = shape;
  host.data = bytes.data();
  for (int row = 0; row < host.rows; ++row) {
    for (int col = 0; col < host.cols; ++col) host.Set(row, col, values(first_row + row, col));
  }
  return bytes;
}

bool IsPoison(const void* data, size_t bytes) {
  const auto* first = static_cast<const uint8_t*>(data);
  return std::all_of(first, first + bytes, [](uint8_t byte) { return byte == kPoison; });
}

}  // namespace

uint64_t Hash(uint64_t seed, int row, int col) {
  uint64_t x = seed * 0x9e3779b97f4a7c15 + (static_cast<uint64_t>(row) << 32) + col;
  for (int round = 0; round < 3; ++round) x = (x ^ (x >> 31)) * 0xd1342543de82ef95;
  return x ^ (x >> 29);
}

Values Noise(uint64_t seed, float scale, Flavor flavor) {
  return [=](int row, int col) {
    const uint64_t bits = Hash(seed, row, col);
    if (flavor == Flavor::kTied) {
      constexpr float kFew[] = {-1, -0.5f, -0.0f, 0, 0.5f, 1};
      return kFew[bits % std::size(kFew)] * scale;
    }
    if (flavor == Flavor::kExtreme && row % 3 == 1 && bits % 8 == 0) {
      const float odd[] = {-kInfinity, 0, -0.0f, 1e-39f, -1e-41f, 100, -100, 3e38f, kInfinity, NAN};
      // Early rows get the milder values only, or every row would end up as NaN.
      return odd[(bits >> 8) % std::min<size_t>(row, std::size(odd))];
    }
    const auto uniform = [&](int shift) { return ((bits >> shift) & 0x1fffff) * 0x1p-20 - 1; };
    return static_cast<float>((uniform(0) + uniform(21) + uniform(42)) * 1.0000137 * scale);
  };
}

absl::StatusOr<Outputs> Rig::Run(Backend& backend, const std::function<void(Rig&)>& body) {
  Rig rig(backend);
  try {
    body(rig);
  } catch (const absl::BadStatusOrAccess& no_memory) {
    return no_memory.status();
  }
  return rig.Finish();
}

void* Rig::Place(const void* host, size_t bytes) {
  std::vector<uint8_t> staged(bytes + kGuardBytes, kPoison);
  if (host != nullptr) std::memcpy(staged.data(), host, bytes);
  // Throws, for Run to catch: a case allocates among its op's arguments, and the op must not start.
  Buffer buffer = backend_.device().Allocate(staged.size()).value();
  backend_.device().Upload(buffer.get(), staged.data(), staged.size());
  placed_.push_back({std::move(buffer), bytes});
  return placed_.back().buffer.get();
}

template <typename T>
std::vector<T> Rig::Fetch(const void* device, size_t count) {
  std::vector<T> host(count);
  backend_.device().Download(host.data(), device, count * sizeof(T));
  status_.Update(backend_.device().Synchronize());
  return host;
}

Matrix Rig::Input(RowRange rows, int cols, DType dtype, const Values& values) {
  Matrix matrix{nullptr, dtype, rows.count, cols, cols + kRowPadding};
  const std::vector<uint8_t> bytes = Render(matrix, rows.first, values);
  matrix.data = Place(bytes.data(), bytes.size());
  return matrix;
}

Matrix Rig::Output(int rows, int cols, DType dtype) {
  const int64_t stride = cols + kRowPadding;
  return {Place(nullptr, rows * stride * SizeOf(dtype)), dtype, rows, cols, stride};
}

Weight Rig::MakeWeight(Weight shape, const Values& values) {
  Matrix all = Matrix::Dense(nullptr, shape.dtype, shape.groups * shape.rows, shape.cols);
  std::vector<uint8_t> bytes = Render(all, 0, values);
  all.data = bytes.data();
  if (!shape.packed) {
    shape.group_stride = int64_t{shape.rows} * shape.cols;
    shape.data = Place(bytes.data(), bytes.size());
    return shape;
  }
  shape.group_stride = backend_.packer().PackedSize(shape.rows, shape.cols);
  shape.data = Place(nullptr, shape.groups * shape.group_stride * SizeOf(shape.dtype));
  const int cut = shape.rows / 3;
  for (int group = 0; group < shape.groups; ++group) {
    const Matrix host = all.Rows(group * shape.rows, shape.rows);
    backend_.packer().WriteWeight(shape, group, cut, host.Rows(cut, shape.rows - cut));
    backend_.packer().WriteWeight(shape, group, 0, host.Rows(0, cut));
  }
  return shape;
}

void Rig::Collect(const Matrix& matrix) {
  const size_t size = SizeOf(matrix.dtype);
  std::vector<uint8_t> bytes = Fetch<uint8_t>(matrix.data, matrix.rows * matrix.stride * size);
  Matrix host = matrix;
  host.data = bytes.data();
  std::vector<float>& output = outputs_.emplace_back();
  for (int row = 0; row < host.rows; ++row) {
    for (int col = 0; col < host.cols; ++col) output.push_back(host.Get(row, col));
    if (!IsPoison(host.Address(row, host.cols), kRowPadding * size)) {
      status_.Update(absl::InternalError("wrote past the end of a row"));
    }
  }
}

void Rig::Collect(const float* array, int count) { outputs_.push_back(Fetch<float>(array, count)); }

void Rig::Collect(const int32_t* array, int count) {
  const std::vector<int32_t> host = Fetch<int32_t>(array, count);
  outputs_.emplace_back(host.begin(), host.end());
}

void Rig::Collect(const uint32_t* words, int count) {
  const std::vector<uint16_t> halves = Fetch<uint16_t>(words, 2 * count);
  outputs_.emplace_back(halves.begin(), halves.end());
}

absl::StatusOr<Outputs> Rig::Finish() {
  for (const auto& [buffer, bytes] : placed_) {
    const auto guard = Fetch<uint8_t>(static_cast<char*>(buffer.get()) + bytes, kGuardBytes);
    if (!IsPoison(guard.data(), guard.size())) {
      status_.Update(absl::InternalError("wrote past the end of a buffer"));
    }
  }
  if (!status_.ok()) return status_;
  return std::move(outputs_);
}

}  // namespace lockstep::check
